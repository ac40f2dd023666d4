// Reads Intervals for one tile of cells, a row at a time.
#pragma once

#include "core/bounds.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

enum class Bounds { given, unscaled, scaled };

template <class C, Bounds kind>
class IntervalReader {
  using L = Simd<C>;

 public:
  // One row of the tile. It is a value, so that its pointers stay in registers across stores.
  struct Row {
    const C* pred;
    const C* upper;
    const C* scale;
    const C* below;
    const C* above;
    const char* next_pred;
    const char* next_scale;

    CPFAST_INLINE Interval<L> operator[](int64_t i) const {
      __builtin_prefetch(next_pred + i * sizeof(C));
      if constexpr (kind == Bounds::given) {
        return {load(pred + i), load(upper + i)};
      } else if constexpr (kind == Bounds::unscaled) {
        return interval_around<L>(load(pred + i), load(upper + i), load(below + i),
                                  load(above + i));
      } else {
        __builtin_prefetch(next_scale + i * sizeof(C));
        const Real<L> factor = load(scale + i);
        const Real<L> down = reach<L, true>(load(below + i), factor);
        const Real<L> up = above == below ? down : reach<L, true>(load(above + i), factor);
        return interval_around<L>(load(pred + i), load(upper + i), down, up);
      }
    }
  };

  IntervalReader(const Intervals& intervals, const Segment& cells)
      : intervals_(intervals), cells_(cells) {
    if constexpr (kind != Bounds::given) {
      prepare(intervals.radius_below, below_.values);
      if (!symmetric()) prepare(intervals.radius_above, above_.values);
    }
  }

  // NaN in the cells that have no radius.
  const C* radius_above() const { return symmetric() ? below_.values : above_.values; }

  Row row(int64_t row) {
    const Segment segment{row, cells_.col, cells_.size};
    const Segment next{lesser(row + 1, intervals_.rows - 1), cells_.col, cells_.size};
    const C* pred = read_values(intervals_.pred, segment, scratch_[0]);
    const C* upper = read_values(intervals_.upper, segment, scratch_[1]);
    return {pred,
            upper ? upper : pred,
            read_values(intervals_.scale, segment, scratch_[2]),
            below_.values,
            radius_above(),
            prefetch_address(intervals_.pred, next),
            prefetch_address(intervals_.scale, next)};
  }

 private:
  bool symmetric() const { return intervals_.radius_below == intervals_.radius_above; }

  // Without a scale, the reach is the same in every row.
  void prepare(const void* radii, C* to) const {
    for (int64_t i = 0; i < cells_.size; i += L::width) {
      const Real<L> radius =
          load_first(static_cast<const C*>(radii) + cells_.col + i, cells_.size - i);
      store(to + i, kind == Bounds::scaled ? radius : reach<L, false>(radius, radius));
    }
  }

  const Intervals& intervals_;
  const Segment cells_;
  Scratch<C> below_, above_, scratch_[3];
};

template <class C, Bounds which>
struct BoundsTag {
  using Scalar = C;
  using Reader = IntervalReader<C, which>;
  static constexpr Bounds kind = which;
};

template <class Visit>
void visit_bounds(const Intervals& intervals, const Visit& visit) {
  visit_compute(intervals.compute, [&](auto zero) {
    using C = decltype(zero);
    if (!intervals.radius_below) return visit(BoundsTag<C, Bounds::given>{});
    if (!intervals.scale.data) return visit(BoundsTag<C, Bounds::unscaled>{});
    visit(BoundsTag<C, Bounds::scaled>{});
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
