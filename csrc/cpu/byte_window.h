// A map from each cell's scores to one byte, which never reverses their order.
//
// A few rows show roughly where the wanted ranks lie, and the 256 values are spread over that
// window. A poor window puts many scores in one byte, which costs time but never exactness.
#pragma once

#include "core/network.h"
#include "core/rank.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// From here on, a number's last bits count in whole steps.
template <class C>
constexpr C kByteZero = 1 / Limits<C>::epsilon;

// For a vector of adjacent cells.
template <class C>
struct ByteWindow {
  using L = Simd<C>;
  Real<L> gain;    // positive and finite
  Real<L> offset;  // finite

  // The bits of kByteZero plus the score's byte. NaN gets the lowest.
  CPFAST_INLINE Key<L> place(Real<L> score) const {
    const Real<L> lowest = Real<L>{} + kByteZero<C>;
    return bit_cast<Key<L>>(clamped(fused(score, gain, offset), lowest, lowest + 255));
  }
};

template <class C>
class WindowFinder {
  using L = Simd<C>;
  static constexpr int kPilotRows = 32;

 public:
  WindowFinder(const SelectArgs& args, int64_t widest)
      : source_(args.source), pitch_(widest + 64 / sizeof(C)), keys_(kPilotRows * pitch_) {
    double least = 1, most = 0;  // the shares of the scores that lie above the ranks
    for (int r = 0; r < args.rank_count; ++r) {
      const double rank = lesser(rank_among(args.ranks[r], source_.rows), source_.rows);
      least = lesser(least, 1 - rank / source_.rows);
      most = greater(most, 1 - rank / source_.rows);
    }
    for (int count = 0; count <= kPilotRows; ++count) {
      spans_[count] = {static_cast<int>(__builtin_floor(count * least - margin(count, least))),
                       static_cast<int>(count * most + margin(count, most))};
    }
  }

  // For a tile of at most kSegment cells.
  void find(const Segment& cells, ByteWindow<C>* windows) const {
    const ReadKeys<C> read = key_reader<C>(source_);
    // Spread over all the rows, since later samples may well be harder.
    const auto pilot = [&](int i) {
      return Segment{(2 * i + 1) * source_.rows / (2 * kPilotRows), cells.col, cells.size};
    };
    for (int i = 0; i < kPilotRows; ++i) {
      read(source_, pilot(i), pilot(lesser(i + 1, kPilotRows - 1)), keys_ + i * pitch_);
    }
    for (int64_t cell = 0; cell < cells.size; cell += L::width) {
      *windows++ = window_of(keys_ + cell);
    }
  }

 private:
  // Places in a sorted pilot, from its largest score. They may lie beyond its ends.
  struct Span {
    int top, bottom;
  };

  // Three standard deviations of a rank's place in the pilot.
  static double margin(int count, double share) {
    return 3 * __builtin_sqrt(count * share * (1 - share)) + 2;
  }

  ByteWindow<C> window_of(const KeyOf<C>* keys) const {
    const Real<L> zero{};
    Key<L> sorted[kPilotRows], observed{}, failed{};
    for (int i = 0; i < kPilotRows; ++i) {
      sorted[i] = load(keys + i * pitch_);
      observed -= sorted[i] != missing_key<L>();
      failed -= sorted[i] == bit_cast<Key<L>>(infinity<L>());
    }
    sort_keys<kPilotRows>(sorted);
    Key<L> top, bottom, open_above, open_below;
    for (int lane = 0; lane < L::width; ++lane) {
      const Span span = spans_[observed[lane]];
      const int last = greater<int>(observed[lane] - 1, 0), first = lesser<int>(failed[lane], last);
      top[lane] = sorted[lesser(greater(span.top, first), last)][lane];
      bottom[lane] = sorted[lesser(greater(span.bottom, first), last)][lane];
      open_above[lane] = span.top < first;
      open_below[lane] = span.bottom > last;
    }
    // A rank that may lie beyond the pilot gets as much room again on that side. Equal scores get
    // a byte to themselves.
    const Real<L> high = from_key<L>(top), low = from_key<L>(bottom);
    const Real<L> spread = greater(high - low, magnitude<L>(low) * C{0x1p-14} + C{0x1p-100});
    const Real<L> from = low - (open_below ? spread : zero);
    const Real<L> gain = 253 / (low + spread + (open_above ? spread : zero) - from);
    const Real<L> offset = kByteZero<C> + 1 - from * gain;
    const auto usable = (gain > 0) & is_finite<L>(gain) & is_finite<L>(offset);
    return {usable ? gain : zero + 1, usable ? offset : zero + kByteZero<C>};
  }

  const Source& source_;
  const int64_t pitch_;
  Buffer<KeyOf<C>> keys_;
  Span spans_[kPilotRows + 1];  // by the pilot's observed scores
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
