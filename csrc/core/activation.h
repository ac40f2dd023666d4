// Activations on float lanes. Beside what core/lanes.h asks for, L has multiply_add(a, b, c) and
// divide(a, b).
#pragma once

#include "core/lanes.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// Horner's rule on n values in turn, which hides the latency of each one's chain.
template <class L, int n, class... Floats>
CPFAST_INLINE void polynomial(const Real<L>* x, Real<L>* y, float leading, Floats... others) {
  for (int i = 0; i < n; ++i) y[i] = leading - Real<L>{};
  const auto step = [&](float coefficient) {
    for (int i = 0; i < n; ++i) y[i] = L::multiply_add(y[i], x[i], coefficient - Real<L>{});
  };
  (step(others), ...);
}

template <class Float>
CPFAST_INLINE Float relu(Float x) {
  return x < 0 ? Float{} : x;
}

// GELU(x) = max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail.
template <class L, int n>
CPFAST_INLINE void gelu(Real<L>* x) {
  Real<L> size[n], root[n];
  for (int i = 0; i < n; ++i) size[i] = magnitude<L>(x[i]);
  // A minimax fit of Q^(-1/8), weighted by its effect on the result. It rises without end, so the
  // quotient falls to 0. An infinity gives NaN, and so a failed value never looks sound.
  polynomial<L, n>(size, root, 3.35421009e-06f, -2.03772179e-05f, 0.000118066819f, 8.75683618e-05f,
                   0.00112548005f, 0.009315948f, 0.0488703214f, 0.108752027f, 1.09050834f);
  for (int squaring = 0; squaring < 3; ++squaring) {
    for (int i = 0; i < n; ++i) root[i] *= root[i];
  }
  for (int i = 0; i < n; ++i) {
    // As integers the maximum is one instruction.
    const Key<L> positive = greater(bit_cast<Key<L>>(x[i]), Key<L>{});
    x[i] = bit_cast<Real<L>>(positive) - L::divide(size[i], root[i]);
  }
}

constexpr float kLog2E = 1.44269504f;

// Writes 2^t as whole * (1 + t * slope), and leaves in t its distance from the nearest integer.
// It must lie from -126 to 128, where `whole` is infinite.
template <class L, int n>
CPFAST_INLINE void split_power_of_two(Real<L>* t, Real<L>* whole, Real<L>* slope) {
  // A sum with this is rounded to an integer, whose last bits are the exponent of 2^t.
  constexpr float kRounder = 0x1p23f + 127;
  for (int i = 0; i < n; ++i) {
    const Real<L> rounded = t[i] + kRounder;
    whole[i] = bit_cast<Real<L>>((bit_cast<Key<L>>(rounded) & 0xFF) << 23);
    t[i] -= rounded - kRounder;
  }
  polynomial<L, n>(t, slope, 0.000154614478f, 0.00133908668f, 0.00961805694f, 0.0555035695f,
                   0.240226507f, 0.693147182f);
}

// tanh(x) = m / (m + 2), where m = exp(2 x) - 1 is formed so that a small x keeps its digits.
template <class L, int n>
CPFAST_INLINE void hyperbolic_tangent(Real<L>* x) {
  const Real<L> most = 30.0f - Real<L>{};
  Real<L> whole[n], slope[n];
  // With the operands in this order, a NaN passes.
  for (int i = 0; i < n; ++i) x[i] = lesser(most, greater(-most, x[i] * (2 * kLog2E)));
  split_power_of_two<L, n>(x, whole, slope);
  for (int i = 0; i < n; ++i) {
    const Real<L> m = L::multiply_add(whole[i], x[i] * slope[i], whole[i] - 1.0f);
    x[i] = L::divide(m, m + 2.0f);
  }
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
