// One observation's terms in the metrics of a Gaussian forecast.
#pragma once

#include <math.h>

#include "core/lanes.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

constexpr double kHalfLogTwoPi = 0.91893853320467274178;
constexpr double kOneOverRootPi = 0.56418958354775628695;

CPFAST_INLINE bool gaussian_valid(double mean, double std, double truth) {
  using L = OneLane<double>;
  return is_finite<L>(mean) && is_finite<L>(truth) && is_finite<L>(std) && std > 0;
}

// The number of edges below z, by a bisection whose steps do not depend on the data.
CPFAST_INLINE int bin_of(double z, const double* edges, int edge_count) {
  int below = 0;
  for (int span = edge_count + 1; span > 1; span -= span / 2) {
    below += edges[below + span / 2 - 1] < z ? span / 2 : 0;
  }
  return below;
}

// Adds to sums[kGaussianSums]: absolute error, squared error, variance, negative log likelihood,
// CRPS, and the function of (std, |error|) that `table` makes linear in each bin. Returns the bin.
// Without a table, that is all it does.
CPFAST_INLINE int add_gaussian_terms(double mean, double std, double truth, const double* edges,
                                     int edge_count, const double* table, double* sums) {
  constexpr double root_half = 0.70710678118654752440;
  constexpr double root_two_over_pi = 0.79788456080286535588;
  const double error = magnitude<OneLane<double>>(mean - truth);
  const double z = error / std;
  const double exponent = 0.5 * z * z;
  const int bin = bin_of(z, edges, edge_count);
  if (!table) return bin;
  sums[0] += error;
  sums[1] += error * error;
  sums[2] += std * std;
  sums[3] += kHalfLogTwoPi + log(std) + exponent;
  sums[4] +=
      error * erf(z * root_half) + std * (root_two_over_pi * exp(-exponent) - kOneOverRootPi);
  sums[5] += table[2 * bin] * std + table[2 * bin + 1] * error;
  return bin;
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
