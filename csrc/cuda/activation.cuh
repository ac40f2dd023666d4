// Activations on a thread's values.
#pragma once

#include <math.h>

#include "core/activation.h"
#include "core/layers.h"

namespace cpfast::cuda {

// These two are good to the last two bits, and call no routine for special values.
CPFAST_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

CPFAST_INLINE float reciprocal_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / sqrtf(x);
#endif
}

struct FloatLane : OneLane<float> {
  static CPFAST_INLINE float divide(float a, float b) { return a * reciprocal(b); }
  static CPFAST_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
};

// One instruction, where exp2f takes four to serve results that are subnormal.
CPFAST_INLINE float power_of_two(float exponent) {
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
#else
  return exp2f(exponent);
#endif
}

// GELU(x) = max(x, 0) - |x| Q(|x|), as in core/activation.h. A GPU has an instruction for powers,
// so it needs fewer with a fit of log2 Q. That falls without end, and an infinity gives NaN.
template <int n>
CPFAST_INLINE void gelu_by_power(float* x) {
  float size[n], exponent[n];
  for (int i = 0; i < n; ++i) size[i] = fabsf(x[i]);
  polynomial<FloatLane, n>(size, exponent, -5e-07f, 3.18205202e-05f, -0.000737164402f,
                           0.00795932021f, -0.053217981f, -0.458917081f, -1.15115297f,
                           -0.99999845f);
  for (int i = 0; i < n; ++i) x[i] = fmaf(-size[i], power_of_two(exponent[i]), fmaxf(x[i], 0));
}

template <int n>
CPFAST_INLINE void activate(Activation activation, float* values) {
  if (activation == Activation::gelu) {
    gelu_by_power<n>(values);
  } else if (activation == Activation::relu) {
    for (int i = 0; i < n; ++i) values[i] = relu(values[i]);
  } else if (activation == Activation::silu) {
    for (int i = 0; i < n; ++i) values[i] *= reciprocal(1 + power_of_two(values[i] * -kLog2E));
  } else if (activation == Activation::tanh) {
    for (int i = 0; i < n; ++i) hyperbolic_tangent<FloatLane, 1>(values + i);
  }
}

}  // namespace cpfast::cuda
