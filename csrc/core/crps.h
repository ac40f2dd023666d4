// The CRPS of the members pred + scale * entry, for a table of m ascending entries, within limits.
//
// With F the members' distribution function, it is the integral of F^2 from the lower limit to the
// truth, and of (1 - F)^2 from there to the upper limit. We call these the left and the right side.
// Each integrand is a step function. Its integral up to a point, but for a constant, is its height
// there times the distance from the prediction, less the sum of each step's size times its place.
//
// That sum starts at the entry 0 and runs outward. So no term is larger than the distance, and
// entries beyond the limits, however large, cost no precision.
#pragma once

#include "core/lanes.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

template <class L>
struct alignas(sizeof(Real<L>) > 8 ? sizeof(Real<L>) : 2 * sizeof(Real<L>)) Sides {
  Real<L> left, right;

  CPFAST_INLINE Sides operator+(const Sides& other) const {
    return {left + other.left, right + other.right};
  }
};

// The sizes of the two steps at the entry in `row`, counted from 0, times `place`. `share` is 1 /
// m.
template <class L>
CPFAST_INLINE Sides<L> steps_at(Real<L> row, Real<L> count, Real<L> share, Real<L> place) {
  const Real<L> weighed = is_finite<L>(place) ? place * share : Real<L>{};
  return {(2 * row + 1) * share * weighed, (2 * (row - count) + 1) * share * weighed};
}

// The entry whose member would lie at `distance` from the prediction. It is finite, so that an
// infinite entry gives an infinite member at any scale.
template <class L>
CPFAST_INLINE Real<L> entry_at(Real<L> distance, Real<L> scale, bool scaled) {
  const Real<L> zero{}, largest = zero + LimitsOf<L>::largest;
  if (scaled) distance = distance == zero ? zero : distance / scale;
  return lesser(greater(distance, -largest), largest);
}

// The two integrals up to `distance`, which `passed` members do not exceed. `steps` is the sum of
// steps_at from the entry 0 to there, negated if that leads down.
template <class L>
CPFAST_INLINE Sides<L> integrals_to(Real<L> distance, Real<L> scale, Real<L> passed, Real<L> count,
                                    Real<L> share, const Sides<L>& steps) {
  const Real<L> zero{}, below = passed * share, above = (count - passed) * share;
  return {(passed > zero ? below * below * distance : zero) - scale * steps.left,
          (passed < count ? above * above * distance : zero) - scale * steps.right};
}

// `within` is the truth, clamped to the limits. A failed forecast or an overflow gives +inf.
template <class L>
CPFAST_INLINE Real<L> crps_from(Real<L> truth, Real<L> within, Real<L> pred, Real<L> left_at_low,
                                const Sides<L>& at_truth, Real<L> right_at_high) {
  // The last term is NaN if the prediction is not finite. A scale that is not has spoilt the
  // others.
  const Real<L> sum = (at_truth.left - left_at_low) + (right_at_high - at_truth.right) +
                      magnitude<L>(truth - within) + pred * Real<L>{};
  return is_finite<L>(sum) ? greater(sum, Real<L>{}) : infinity<L>();
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
