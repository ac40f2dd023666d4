// Fourier transforms to and from the lowest frequencies, as matrix products. They take more
// arithmetic than an FFT, but run at the multiply-add units' full speed.
//
// At the points j, -j, size / 2 - j and size / 2 + j, a cosine or sine has one value but for its
// sign. So those four are summed first, in the four ways that the cosines and sines of even and odd
// frequencies need, which leaves a quarter of the products. An odd size has only the first two.
#pragma once

#include "core/layers.h"
#include "cpu/fourier.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

class FewModes {
 public:
  // One thread's memory. It holds a line's `cosine` and `sine` terms, and is `columns` wide.
  class Terms {
   public:
    explicit Terms(const FewModes& owner)
        : half_(owner.half_),
          columns_(owner.columns_),
          terms_(4 * half_ * columns_),
          folded_(4 * owner.orbits_ * columns_),
          unused_(columns_) {
      fill<float>(unused_, columns_, 0);
    }

    float* cosine(int64_t k) const { return of_kind(k % 2 * 2) + k / 2 * columns_; }
    float* sine(int64_t k) const { return cosine(k) + half_ * columns_; }
    void clear() const { fill<float>(terms_, 4 * half_ * columns_, 0); }

   private:
    friend FewModes;
    float* of_kind(int kind) const { return terms_ + kind * half_ * columns_; }

    const int64_t half_, columns_;
    const Buffer<float> terms_, folded_, unused_;
  };

  // The frequency of an index, from -size / 2 to size / 2.
  static int64_t frequency(int64_t index, int64_t size) {
    return 2 * (index %= size) > size ? index - size : index;
  }

  // A line's entries have `columns` floats. If the axis has too many modes, nothing is set up.
  FewModes(const Modes& axis, const Fourier& fourier, int64_t columns)
      : size_(axis.size),
        count_(frequencies_of(axis)),
        half_(ceil_div(count_, 2)),
        orbits_(size_ / (size_ % 2 ? 2 : 4) + 1),
        columns_(columns),
        forward_(4 * half_ * orbits_),
        inverse_(4 * half_ * orbits_),
        zeros_(columns) {
    fill<float>(zeros_, columns, 0);
    for (int64_t k = 0; k < count_; ++k) {
      for (int64_t j = 0, power = 0; j < orbits_; ++j, power = fourier.wrap(power + k)) {
        const float values[] = {fourier.root(power).re, fourier.root(power).im};
        // Here the four points are two, which the sums count twice.
        const float share = j == 0 || 4 * j == size_ ? 0.5f : 1;
        for (int part = 0; part < 2; ++part) {
          const int kind = k % 2 * 2 + part;
          forward_[table(kind) + k / 2 * orbits_ + j] = share * values[part];
          inverse_[table(kind) + j * half_ + k / 2] = values[part];
        }
      }
    }
  }

  explicit operator bool() const { return count_ > 0; }

  // Sets each term to the sum of the line's entries, which lie `step` apart, times the real or the
  // imaginary part of exp(-2 pi i j k / size). Any `next` line is fetched meanwhile.
  void forward(const float* line, int64_t step, const Terms& terms,
               const float* next = nullptr) const {
    const int64_t columns = columns_, gap = orbits_ * columns;
    for_each_orbit<const float>(line, step, zeros_, next, [&](int64_t j, const float* const* at) {
      const float *const a = at[0], *const b = at[1], *const c = at[2], *const d = at[3];
      float* to = terms.folded_ + j * columns;
      for (int64_t col = 0; col < columns; col += kFloats, to += kFloats) {
        const Floats near = load(a + col) + load(b + col), far = load(d + col) + load(c + col);
        const Floats near_odd = load(a + col) - load(b + col);
        const Floats far_odd = load(d + col) - load(c + col);
        store(to, near + far);
        store(to + gap, near_odd + far_odd);
        store(to + 2 * gap, near - far);
        store(to + 3 * gap, near_odd - far_odd);
      }
    });
    for (int kind = 0; kind < 4; ++kind) {
      Product{forward_ + table(kind),
              orbits_,
              terms.folded_ + kind * gap,
              orbits_,
              columns,
              zeros_,
              nullptr,
              terms.of_kind(kind)}
          .compute(count_of(kind));
    }
  }

  // The transpose of `forward`. It can `add` to what the line holds.
  void inverse(const Terms& terms, float* line, int64_t step, const float* next = nullptr,
               bool add = false) const {
    const int64_t columns = columns_, gap = orbits_ * columns;
    for (int kind = 0; kind < 4; ++kind) {
      Product{inverse_ + table(kind),
              half_,
              terms.of_kind(kind),
              count_of(kind),
              columns,
              zeros_,
              nullptr,
              terms.folded_ + kind * gap}
          .compute(orbits_);
    }
    for_each_orbit<float>(line, step, terms.unused_, next, [&](int64_t j, float* const* at) {
      float* const entries[] = {at[0], at[1], at[2], at[3]};
      const float* from = terms.folded_ + j * columns;
      for (int64_t col = 0; col < columns; col += kFloats, from += kFloats) {
        const Floats cosines[] = {load(from), load(from + 2 * gap)};
        const Floats sines[] = {load(from + gap), load(from + 3 * gap)};
        const Floats near = cosines[0] + cosines[1], near_odd = sines[0] + sines[1];
        const Floats far = cosines[0] - cosines[1], far_odd = sines[0] - sines[1];
        Floats sums[] = {near + near_odd, near - near_odd, far - far_odd, far + far_odd};
        // Two of the entries may be one, so all are read before any is written.
        for (int i = 0; add && i < 4; ++i) sums[i] += load(entries[i] + col);
        for (int i = 0; i < 4; ++i) store(entries[i] + col, sums[i]);
      }
    });
  }

 private:
  // With more, the FFT of a power of two is quicker. That of another size takes twice as many.
  static constexpr int64_t kMostFrequencies = 22;
  static constexpr int64_t kLongest = 512;  // A longer sum would round more than an FFT does.

  // How many frequencies from 0 on the axis reads or writes, or 0 if an FFT is the better way.
  static int64_t frequencies_of(const Modes& axis) {
    if (axis.size == 1 || axis.size > kLongest) return 0;
    int64_t highest = 0;
    for (int64_t k = 0; k < axis.kept; ++k) {
      const int64_t read = frequency(axis.from + k, axis.size);
      const int64_t written = frequency(axis.to + k, axis.size);
      highest = greater(highest, greater(greater(read, -read), greater(written, -written)));
    }
    const bool power_of_two = (axis.size & (axis.size - 1)) == 0;
    return highest < (power_of_two ? 1 : 2) * kMostFrequencies ? highest + 1 : 0;
  }

  // The kinds of term are the cosines and the sines of even frequencies, and then those of odd
  // ones.
  int64_t table(int kind) const { return kind * half_ * orbits_; }
  int64_t count_of(int kind) const { return kind < 2 ? half_ : count_ / 2; }

  // Calls visit(j, entries) with the entries at j, -j, size / 2 - j and size / 2 + j.
  template <class Float, class Visit>
  CPFAST_INLINE void for_each_orbit(Float* line, int64_t step, Float* absent, const float* next,
                                    const Visit& visit) const {
    Float* const middle = line + size_ / 2 * step;
    for (int64_t j = 0; j < orbits_; ++j) {
      Float* const entries[] = {line + j * step, line + (j ? size_ - j : 0) * step,
                                size_ % 2 ? absent : middle - j * step,
                                size_ % 2 ? absent : middle + j * step};
      // The hardware does not foresee the two runs that go backwards.
      for (int i = 0; next && i < (size_ % 2 ? 2 : 4); ++i) {
        prefetch(next + (entries[i] - line), columns_);
      }
      visit(j, entries);
    }
  }

  const int64_t size_, count_, half_, orbits_, columns_;
  const Buffer<float> forward_, inverse_, zeros_;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
