// Intervals from radii, rounded so that a truth whose computed score is within the radius lies
// within the computed bounds.
//
// Rounding is monotonic and a truth is a representable number, so the final addition cannot
// exclude it. Only the roundings in the score need undoing: its division, by stepping the radius
// up before it is scaled, and its subtraction, by widening the product by one part in 2^23
// (2^52 in double).
#pragma once

#include "core/keys.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// How far a bound lies beyond its prediction; without a scale, the radius alone decides. An
// infinite radius gives -inf, as a marker for interval_around: it alone covers a failed forecast,
// so it must differ from a finite radius whose reach overflows.
template <class L, bool scaled>
CPFAST_INLINE Real<L> reach(Real<L> radius, Real<L> scale) {
  const Real<L> zero{};
  const Real<L> inf = infinity<L>();
  Real<L> distance = radius;
  if constexpr (scaled) {
    const Real<L> stepped = from_key<L>(to_key<L>(radius < inf ? radius : zero) + 1);
    distance = ((radius == radius) & is_finite<L>(scale)) ? stepped * scale : not_a_number<L>();
  }
  const Real<L> lowest = zero - LimitsOf<L>::largest;
  distance = distance < lowest ? lowest : distance;
  return radius == inf ? -inf : distance + magnitude<L>(distance) * LimitsOf<L>::epsilon;
}

template <class L>
struct Interval {
  Real<L> lower;
  Real<L> upper;
};

// A failed forecast has NaN bounds, except on a side where the radius is infinite. A negative
// radius can leave lower above upper, which is the empty set.
template <class L>
CPFAST_INLINE Interval<L> interval_around(Real<L> pred, Real<L> upper, Real<L> reach_below,
                                          Real<L> reach_above) {
  const Real<L> inf = infinity<L>();
  // x - x is 0, or NaN if x is not finite.
  return {reach_below == -inf ? -inf : (pred - reach_below) + (pred - pred),
          reach_above == -inf ? inf : (upper + reach_above) + (upper - upper)};
}

template <class L>
CPFAST_INLINE auto covers(Interval<L> interval, Real<L> truth) {
  return (interval.lower <= truth) & (truth <= interval.upper);
}

template <class L>
CPFAST_INLINE auto has_failed(Interval<L> interval) {
  return (interval.lower != interval.lower) | (interval.upper != interval.upper);
}

// Zero for an empty or failed interval.
template <class L>
CPFAST_INLINE Real<L> interval_width(Interval<L> interval) {
  return greater(interval.upper - interval.lower, Real<L>{});
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
