// Scores as signed integers in the same order. Integer min and max are single instructions on
// every target and have no NaN rules, so all back ends select the same bits.
#pragma once

#include "core/lanes.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// An entry that was not observed. It lies below every score, so it never displaces a large one.
template <class L>
CPFAST_INLINE Key<L> missing_key() {
  return Key<L>{} + (-LimitsOf<L>::key_max - 1);
}

template <class L>
CPFAST_INLINE Key<L> flip_negative(Key<L> bits) {
  constexpr int sign = 8 * sizeof(typename L::Scalar) - 1;
  return bits ^ ((bits >> sign) & LimitsOf<L>::key_max);
}

// For anything but NaN. Adding zero turns -0 into +0, so that equal scores have equal keys.
template <class L>
CPFAST_INLINE Key<L> to_key(Real<L> x) {
  return flip_negative<L>(bit_cast<Key<L>>(x + Real<L>{}));
}

// The missing key becomes NaN.
template <class L>
CPFAST_INLINE Real<L> from_key(Key<L> key) {
  return bit_cast<Real<L>>(flip_negative<L>(key));
}

// The same as to_key, but NaN becomes the missing key.
template <class L>
CPFAST_INLINE Key<L> value_key(Real<L> x) {
  return x == x ? to_key<L>(x) : missing_key<L>();
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
