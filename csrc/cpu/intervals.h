// Reads Intervals for one tile of cells.
#pragma once

#include "core/bounds.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// `plain` is `unscaled` around a single prediction.
enum class Bounds { given, plain, unscaled, scaled };

template <class C, Bounds kind>
class IntervalReader {
  using L = Simd<C>;

 public:
  // What a vector of cells has in common in every row: its radii, or without a scale their reach.
  struct Sides {
    Real<L> below;
    Real<L> above;
  };

  // A segment of a row.
  struct Row {
    const C* pred;
    const C* upper;
    const C* scale;

    CPFAST_INLINE Interval<L> at(int64_t i, const Sides& sides, bool symmetric) const {
      if constexpr (kind == Bounds::given) {
        return {load(pred + i), load(upper + i)};
      } else if constexpr (kind == Bounds::plain) {
        return interval_around<L>(load(pred + i), load(pred + i), sides.below, sides.above);
      } else if constexpr (kind == Bounds::unscaled) {
        return interval_around<L>(load(pred + i), load(upper + i), sides.below, sides.above);
      } else {
        const Real<L> down = reach<L, true>(sides.below, load(scale + i));
        const Real<L> up = symmetric ? down : reach<L, true>(sides.above, load(scale + i));
        return interval_around<L>(load(pred + i), load(upper + i), down, up);
      }
    }
  };

  IntervalReader(const Intervals& intervals, int64_t widest)
      : intervals_(intervals), sides_(widest / L::width), scratch_(3 * kBatchRows) {}

  void start_tile(const Segment& cells) {
    first_col_ = cells.col;
    for (int64_t i = 0; i < cells.size; i += L::width) {
      const auto side = [&](const void* radii) {
        if constexpr (kind == Bounds::given) return Real<L>{};
        const Real<L> radius =
            load_first(static_cast<const C*>(radii) + cells.col + i, cells.size - i);
        return kind == Bounds::scaled ? radius : reach<L, false>(radius, radius);
      };
      sides_[i / L::width] = {side(intervals_.radius_below), side(intervals_.radius_above)};
    }
  }

  bool symmetric() const { return intervals_.radius_below == intervals_.radius_above; }

  // From this column of the tile on. `above` is NaN in the cells that have no radius.
  const Sides* sides(int64_t col) const { return sides_ + (col - first_col_) / L::width; }

  // Valid until the same slot, which is less than kBatchRows, is read again.
  Row read(const Segment& segment, int slot) {
    Scratch<C>* scratch = scratch_ + 3 * slot;
    const C* pred = read_values(intervals_.pred, segment, scratch[0]);
    const C* upper = read_values(intervals_.upper, segment, scratch[1]);
    return {pred, upper ? upper : pred, read_values(intervals_.scale, segment, scratch[2])};
  }

 private:
  const Intervals& intervals_;
  int64_t first_col_ = 0;
  Buffer<Sides> sides_;
  Buffer<Scratch<C>> scratch_;
};

template <class C, Bounds kind>
struct BoundsTag {
  using Scalar = C;
  using Reader = IntervalReader<C, kind>;
  static constexpr bool plain = kind == Bounds::plain;
};

template <class Visit>
void visit_bounds(const Intervals& intervals, const Visit& visit) {
  visit_compute(intervals.compute, [&](auto zero) {
    using C = decltype(zero);
    if (!intervals.radius_below) return visit(BoundsTag<C, Bounds::given>{});
    if (intervals.scale.data) return visit(BoundsTag<C, Bounds::scaled>{});
    if (intervals.upper.data) return visit(BoundsTag<C, Bounds::unscaled>{});
    visit(BoundsTag<C, Bounds::plain>{});
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
