// What the checks share.
#pragma once

#include <cmath>
#include <cstdio>

#include "cpu/kernels.h"

namespace check {

constexpr int kThreads = 3;

struct Failure {
  const char* what;
};

inline void expect(const char* what, double actual, double expected, double tolerance = 0) {
  const bool same = actual == expected || (std::isnan(actual) && std::isnan(expected));
  if (same || std::abs(actual - expected) < tolerance * (1 + std::abs(expected))) return;
  std::printf("%s is %.17g, not %.17g\n", what, actual, expected);
  throw Failure{what};
}

// Checks dropout, pointwise and spectral on the shapes that `seed` picks.
bool layers_pass(const cpfast::cpu::Kernels& kernels, unsigned seed);

bool threads_pass();

}  // namespace check
