// The spectral convolution, with channels in the lanes. Each axis keeps only its modes, at the
// start of its lines in the workspace, so the next axis transforms fewer lines.
#include "cpu/few_modes.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// Some lines of a field along the real axis. Places in the field are counted in floats.
struct Lines {
  int64_t count;
  int64_t first, gap;  // where the first line starts, and how much later each next one does
  int64_t step;        // from one point of a line to the next
  float* spectrum;
  bool apart = false;  // whether they are independent, so that a NaN must stay in its own line
  bool add = false;    // to what the result holds
};

class Convolution {
 public:
  explicit Convolution(const SpectralArgs& args)
      : args_(args),
        width_(args.width),
        vectors_(width_ / kFloats),
        lines_(args.axes[0].size * args.axes[1].size),
        line_size_(args.axes[2].kept * 2 * width_),
        fourier_{Fourier(args.axes[0].size), Fourier(args.axes[1].size),
                 Fourier(args.axes[2].size)},
        few_{FewModes(args.axes[0], fourier_[0], 2 * width_),
             FewModes(args.axes[1], fourier_[1], 2 * width_),
             FewModes(args.axes[2], fourier_[2], width_)} {}

  void run(int64_t begin, int64_t end, int threads) const {
    for (int64_t row = begin; row < end; ++row) {
      real_axis<false>(lines_of(row), threads);
      complex_axis<false>(row, 1, threads);
      complex_axis<false>(row, 0, threads);
    }
    mix(spectrum(begin), end - begin, threads);
    for (int64_t row = begin; row < end; ++row) {
      complex_axis<true>(row, 0, threads);
      complex_axis<true>(row, 1, threads);
      real_axis<true>(lines_of(row), threads);
    }
  }

  // Where only the real axis is transformed, convolves each of the lines by itself.
  void run(const Lines& lines) const {
    real_axis<false>(lines, 1);
    mix(lines.spectrum, lines.count, 1);
    real_axis<true>(lines, 1);
  }

 private:
  float* spectrum(int64_t row) const { return args_.spectrum + row * lines_ * line_size_; }

  Lines lines_of(int64_t row) const {
    const int64_t gap = args_.axes[2].size * width_;
    return {lines_, row * lines_ * gap, gap, width_, spectrum(row)};
  }

  // Calls work(item, line, spare) for each item, with room for two lines along `axis`.
  template <class Work>
  void for_each_line(int axis, int64_t items, int threads, const Work& work) const {
    parallel_for(items, threads, [&](int64_t begin, int64_t end, int) {
      const int64_t size = args_.axes[axis].size;
      const Buffer<Complex> room(2 * size);
      for (int64_t item = begin; item < end; ++item) work(item, room + 0, room + size);
    });
  }

  template <bool inverse>
  void real_products(const Lines& lines, int threads) const {
    const int64_t width = width_, size = args_.axes[2].size, kept = args_.axes[2].kept;
    parallel_for(lines.count, threads, [&](int64_t begin, int64_t end, int) {
      const FewModes::Terms terms(few_[2]);
      for (int64_t line = begin; line < end; ++line) {
        const int64_t field = lines.first + line * lines.gap;
        float* mode = lines.spectrum + line * line_size_;
        const float* const next = (inverse ? args_.result : args_.input) + field + lines.gap;
        const float* const ahead = line + 1 < end ? next : nullptr;
        if (!inverse) few_[2].forward(args_.input + field, lines.step, terms, ahead);
        for (int64_t k = 0; k < kept; ++k, mode += 2 * width) {
          float *const cosine = terms.cosine(k), *const sine = terms.sine(k);
          // A mode stands for its negative too, unless it is its own. Then it has no sine.
          const bool own = k == 0 || 2 * k == size;
          for (int64_t col = 0; col < width; col += kFloats) {
            if (inverse) {
              store(cosine + col, load(mode + col) * (own ? 1.0f : 2.0f));
              store(sine + col, load(mode + width + col) * (own ? 0.0f : 2.0f));
            } else {
              store(mode + col, load(cosine + col));
              store(mode + width + col, load(sine + col));
            }
          }
        }
        if (inverse) few_[2].inverse(terms, args_.result + field, lines.step, ahead, lines.add);
      }
    });
  }

  // The frequencies k and -k share their terms: the cosine's, plus or minus i times the sine's.
  template <bool inverse>
  void complex_products(int index, float* line, int64_t step, const FewModes::Terms& terms) const {
    const Modes axis = args_.axes[index];
    const int64_t width = width_;
    inverse ? terms.clear() : few_[index].forward(line, step, terms);
    for (int64_t j = 0; j < axis.kept; ++j) {
      const int64_t k = FewModes::frequency((inverse ? axis.to : axis.from) + j, axis.size);
      const float sign = k < 0 ? -1 : 1;
      float *z = line + j * step, *cosine = terms.cosine(greater(k, -k));
      float* sine = terms.sine(greater(k, -k));
      for (const float* end = z + width; z < end;
           z += kFloats, cosine += kFloats, sine += kFloats) {
        if (inverse) {
          const Floats re = load(z), im = load(z + width);
          store(cosine, load(cosine) + re);
          store(cosine + width, load(cosine + width) + im);
          store(sine, load(sine) + sign * im);
          store(sine + width, load(sine + width) - sign * re);
        } else {
          store(z, load(cosine) - sign * load(sine + width));
          store(z + width, load(cosine + width) + sign * load(sine));
        }
      }
    }
    if (inverse) few_[index].inverse(terms, line, step);
  }

  // A vector of channels along one line: its places in the field and in the spectrum.
  struct Strand {
    int64_t field;
    float* modes;
    int64_t channels;  // from its first on
  };

  // Two strands go through one complex transform. An odd one out is paired with itself.
  template <bool inverse>
  void real_axis(const Lines& lines, int threads) const {
    if (few_[2]) return real_products<inverse>(lines, threads);
    const int64_t across = lines.apart ? round_up(vectors_, 2) : vectors_;
    const int64_t count = lines.count * across;
    for_each_line(2, ceil_div(count, 2), threads, [&](int64_t pair, Complex* x, Complex* spare) {
      Strand strands[2];
      for (int i = 0; i < 2; ++i) {
        const int64_t item = lesser(2 * pair + i, count - 1);
        const int64_t line = item / across, col = lesser(item % across, vectors_ - 1) * kFloats;
        strands[i] = {lines.first + line * lines.gap + col,
                      lines.spectrum + line * line_size_ + col, args_.channels - col};
      }
      // The strided passes over a line would wait for memory, so fetch a share of the next.
      const int64_t share = 2 * kFloats * args_.axes[2].size, ahead = pair + (vectors_ + 1) / 2;
      if (lines.step == width_ && ahead < lines.count * vectors_ / 2) {
        prefetch((inverse ? args_.result : args_.input) + lines.first + ahead * share, share);
      }
      if (inverse) {
        to_fields(strands[0], strands[1], lines, x, spare);
      } else {
        to_modes(strands[0], strands[1], lines.step, x, spare);
      }
    });
  }

  // The kept frequencies of the real axis, and their negatives.
  Span both_signs() const {
    const Modes& axis = args_.axes[2];
    return {fourier_[2].wrap(axis.size - axis.kept + 1), lesser(axis.size, 2 * axis.kept - 1)};
  }

  void to_modes(Strand first, Strand second, int64_t step, Complex* x, Complex* spare) const {
    const float *const a = args_.input + first.field, *const b = args_.input + second.field;
    float *of_a = first.modes, *of_b = second.modes;
    const int64_t size = args_.axes[2].size, kept = args_.axes[2].kept, width = width_;
    // A NaN in one strand's padding must not reach the other's channels.
    for (int64_t j = 0; j < size; ++j) {
      x[j] = {first_lanes(load(a + j * step), first.channels),
              first_lanes(load(b + j * step), second.channels)};
    }
    const Complex* y = fourier_[2].transform(x, spare, {0, size}, both_signs());
    for (int64_t k = 0; k < kept; ++k, of_a += 2 * width, of_b += 2 * width) {
      const Complex &plus = y[k], &minus = y[k ? size - k : 0];
      store(of_a, 0.5f * (plus.re + minus.re));
      store(of_a + width, 0.5f * (plus.im - minus.im));
      store(of_b, 0.5f * (plus.im + minus.im));
      store(of_b + width, 0.5f * (minus.re - plus.re));
    }
  }

  void to_fields(Strand first, Strand second, Lines lines, Complex* x, Complex* spare) const {
    const float *of_a = first.modes, *of_b = second.modes;
    float *a = args_.result + first.field, *b = args_.result + second.field;
    const int64_t size = args_.axes[2].size, kept = args_.axes[2].kept, width = width_;
    for (int64_t k = kept; k <= size - kept; ++k) x[k] = Complex{};
    for (int64_t k = 0; k < kept; ++k, of_a += 2 * width, of_b += 2 * width) {
      const Complex p{load(of_a), load(of_a + width)}, q{load(of_b), load(of_b + width)};
      if (k == 0 || 2 * k == size) {
        x[k] = {q.re, p.re};  // A real field has no imaginary part at these frequencies.
      } else {
        x[k] = {q.re + p.im, p.re - q.im};
        x[size - k] = {q.re - p.im, p.re + q.im};
      }
    }
    const Complex* y = fourier_[2].transform(x, spare, both_signs(), {0, size});
    for (int64_t j = 0; j < size; ++j, a += lines.step, b += lines.step) {
      const Complex sums = lines.add ? y[j] + Complex{load(b), load(a)} : y[j];
      store(a, sums.im);
      store(b, sums.re);
    }
  }

  template <bool inverse>
  void complex_axis(int64_t row, int index, int threads) const {
    const Modes axis = args_.axes[index];
    if (axis.size == 1) return;
    const Fourier& fourier = fourier_[index];
    const int64_t plane = args_.axes[1].size * line_size_, step = index ? line_size_ : plane;
    const int64_t planes = index ? args_.axes[0].size : 1;
    const int64_t lines = (index ? 1 : args_.axes[1].kept) * args_.axes[2].kept;
    if (few_[index]) {
      return parallel_for(planes * lines, threads, [&](int64_t begin, int64_t end, int) {
        const FewModes::Terms terms(few_[index]);
        for (int64_t item = begin; item < end; ++item) {
          float* const line = spectrum(row) + item / lines * plane + item % lines * 2 * width_;
          complex_products<inverse>(index, line, step, terms);
        }
      });
    }
    const int64_t across = lines * vectors_;
    const Span given = inverse ? Span{axis.to, axis.kept} : Span{0, axis.size};
    const Span wanted = inverse ? Span{0, axis.size} : Span{axis.from, axis.kept};
    const int64_t re = inverse ? width_ : 0, im = width_ - re;
    for_each_line(index, planes * across, threads,
                  [=, &fourier](int64_t item, Complex* x, Complex* spare) {
                    const int64_t within = item % across;
                    float* line = spectrum(row) + item / across * plane +
                                  within / vectors_ * 2 * width_ + within % vectors_ * kFloats;
                    for (int64_t j = 0; j < given.count; ++j) {
                      x[fourier.wrap(given.first + j)] = {load(line + j * step + re),
                                                          load(line + j * step + im)};
                    }
                    for (int64_t j = given.count; j < axis.size; ++j)
                      x[fourier.wrap(given.first + j)] = Complex{};
                    const Complex* y = fourier.transform(x, spare, given, wanted);
                    for (int64_t j = 0; j < wanted.count; ++j) {
                      const Complex& value = y[fourier.wrap(wanted.first + j)];
                      store(line + j * step + re, value.re);
                      store(line + j * step + im, value.im);
                    }
                  });
  }

  // One real product a mode: each row's real and imaginary parts times those of the weights, which
  // are thus read once for all rows.
  void mix(float* spectra, int64_t rows, int threads) const {
    const int64_t in_plane = args_.axes[1].kept * args_.axes[2].kept, width = width_;
    const int64_t row_size = lines_ * line_size_, matrix = args_.channels * 2 * width;
    parallel_for(args_.axes[0].kept * in_plane, threads, [&](int64_t begin, int64_t end, int) {
      const Buffer<float> parts(rows * 2 * width), products(rows * 4 * width), zeros(2 * width);
      fill<float>(zeros, 2 * width, 0);
      for (int64_t mode = begin; mode < end; ++mode) {
        float* values = spectra + mode / in_plane * args_.axes[1].size * line_size_ +
                        mode % in_plane * 2 * width;
        for (int64_t col = 0; col < 2 * width; col += kFloats) {
          for (int64_t row = 0; row < rows; ++row) {
            store(parts + row * 2 * width + col, load(values + row * row_size + col));
          }
        }
        const float* weights = args_.weights + mode * matrix;
        Product{parts, width, weights, args_.channels, 2 * width, zeros, nullptr, products}.compute(
            2 * rows);
        for (int64_t row = 0; row < rows; ++row) {
          if (mode + 2 < end) {
            prefetch(weights + 2 * matrix + matrix * row / rows, ceil_div(matrix, rows));
          }
          combine(products + row * 4 * width, values + row * row_size, width);
        }
      }
    });
  }

  // From re * re, re * im, im * re and im * im, side by side.
  static CPFAST_INLINE void combine(const float* from, float* to, int64_t width) {
    for (int64_t col = 0; col < width; col += kFloats) {
      store(to + col, load(from + col) - load(from + 3 * width + col));
      store(to + width + col, load(from + width + col) + load(from + 2 * width + col));
    }
  }

  const SpectralArgs args_;
  const int64_t width_;
  const int64_t vectors_;
  const int64_t lines_;      // along the real axis, in a row
  const int64_t line_size_;  // the floats of such a line's modes
  const Fourier fourier_[3];
  const FewModes few_[3];
};

// One summand of a factorised convolution. It takes so few lines at a time that their spectra stay
// in the cache, and enough to repay reading the weights.
class AxisConvolution {
 public:
  AxisConvolution(const SpectralArgs& args, int axis)
      : modes_(args.axes[axis]), width_(args.width), convolution_(along(args, axis)) {
    for (int i = 0; i < axis; ++i) outer_ *= args.axes[i].size, add_ |= args.axes[i].kept > 0;
    for (int i = axis + 1; i < 3; ++i) inner_ *= args.axes[i].size;
  }

  void run(int64_t row, int threads) const {
    if (modes_.kept == 0) return;
    const int64_t step = inner_ * width_, slab = modes_.size * step;
    // Lines that are taken together lie side by side, or on the last axis one after another.
    const int64_t slabs = inner_ > 1 ? outer_ : 1, gap = inner_ > 1 ? width_ : slab;
    const Tiling tiling(outer_ * inner_ / slabs, kLines, 3, 1);
    parallel_for(slabs * tiling.count, threads, [&](int64_t begin, int64_t end, int) {
      const Buffer<float> spectrum(tiling.width * modes_.kept * 2 * width_);
      for (int64_t item = begin; item < end; ++item) {
        const Segment tile = tiling.segment(item / tiling.count, item % tiling.count);
        const int64_t first = (row * outer_ + tile.row) * slab + tile.col * gap;
        convolution_.run({tile.size, first, gap, step, spectrum, true, add_});
      }
    });
  }

 private:
  static constexpr int64_t kLines = 24;

  static SpectralArgs along(SpectralArgs args, int axis) {
    for (int i = 0; i < axis; ++i)
      args.weights += args.axes[i].kept * args.channels * 2 * args.width;
    const Modes none{1, 1, 0, 0};
    args.axes[2] = args.axes[axis].kept > 0 ? args.axes[axis] : none;
    args.axes[0] = args.axes[1] = none;
    return args;
  }

  const Modes modes_;
  const int64_t width_;
  const Convolution convolution_;
  int64_t outer_ = 1, inner_ = 1;  // the points of the earlier axes, and those of the later
  bool add_ = false;
};

void factorised(const SpectralArgs& args, int64_t size, int threads) {
  const AxisConvolution summands[] = {{args, 0}, {args, 1}, {args, 2}};
  parallel_problems(args.rows, size, threads, [&](int64_t begin, int64_t end, int inner) {
    for (int64_t row = begin; row < end; ++row) {
      for (const AxisConvolution& summand : summands) summand.run(row, inner);
    }
  });
}

}  // namespace

void spectral(const SpectralArgs& args, int threads) {
  const int64_t size = args.axes[0].size * args.axes[1].size * args.axes[2].size * args.width;
  if (args.factorised) return factorised(args, size, threads);
  const Convolution convolution(args);
  const int useful = threads_for(args.rows * size, threads);
  // Whole rows need no barrier between the axes, so threads share a row only when rows are few.
  const int inner = threads_for(size, threads);
  if (args.rows < inner) return convolution.run(0, args.rows, inner);
  parallel_for(args.rows, useful,
               [&](int64_t begin, int64_t end, int) { convolution.run(begin, end, 1); });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
