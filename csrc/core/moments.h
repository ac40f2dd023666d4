// Welford's running mean and variance, which keeps the spread of a field far from zero.
#pragma once

#include "core/lanes.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// `share` is 1 / (the number of values, this one included).
template <class V>
CPFAST_INLINE void fold_moments(V value, double share, V& mean, V& squares) {
  const V deviation = value - mean;
  mean = mean + deviation * share;
  squares = squares + deviation * (value - mean);
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
