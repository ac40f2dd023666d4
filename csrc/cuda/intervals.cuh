// The intervals of a patch.
#pragma once

#include "core/bounds.h"
#include "cuda/patch.cuh"

namespace cpfast::cuda {

// One piece of radii serves a patch whose pieces lie below one another. Zero if there are none.
template <class C, int pieces>
struct Radii {
  Values<C, pieces> below, above;

  CPFAST_DEVICE Radii(const Intervals& intervals, const Patch<C, pieces>& patch)
      : below(load_by_col(intervals.radius_below, patch)),
        above(load_by_col(intervals.radius_above, patch)) {}
};

template <class C>
struct Bounds {
  Values<C> lower, upper;
};

template <class C, bool scaled, int pieces>
CPFAST_DEVICE void extend(Bounds<C>& bounds, const Radii<C, pieces>& radii,
                          const Values<C>& scale) {
  using L = OneLane<C>;
  for_each_entry<C>([&](int i, int j) {
    const Interval<L> interval =
        interval_around<L>(bounds.lower(i, j), bounds.upper(i, j),
                           reach<L, scaled>(radii.below(i % pieces, j), scale(i, j)),
                           reach<L, scaled>(radii.above(i % pieces, j), scale(i, j)));
    bounds.lower(i, j) = interval.lower;
    bounds.upper(i, j) = interval.upper;
  });
}

// `pred` is intervals.pred, which a kernel can fetch ahead.
template <class C, int pieces>
CPFAST_DEVICE Bounds<C> bounds_of(const Intervals& intervals, const Patch<C>& patch,
                                  const Fetched<>& pred, const Radii<C, pieces>& radii) {
  const Fetched<> upper = fetch(intervals.upper, patch);
  const Fetched<> scale = fetch(intervals.scale, patch);
  Bounds<C> bounds;
  bounds.lower = widen<C>(intervals.pred, pred);
  bounds.upper = bounds.lower;
  if (intervals.upper.data) bounds.upper = widen<C>(intervals.upper, upper);
  if (!intervals.radius_above) return bounds;
  if (intervals.scale.data) {
    extend<C, true>(bounds, radii, widen<C>(intervals.scale, scale));
  } else {
    extend<C, false>(bounds, radii, {});
  }
  return bounds;
}

}  // namespace cpfast::cuda
