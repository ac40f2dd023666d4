// Activations and dropout, in place on values that are in the cache.
#pragma once

#include "core/activation.h"
#include "core/masks.h"
#include "cpu/product.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

struct FloatLanes : Simd<float> {
  static CPFAST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fused(a, b, c); }
  static CPFAST_INLINE Floats divide(Floats a, Floats b) { return a / b; }
};

// SiLU(x) = x / (1 + exp(-x)). As in torch, -inf gives NaN.
template <int n>
CPFAST_INLINE void silu(Floats* x) {
  Floats t[n], whole[n], slope[n];
  for (int i = 0; i < n; ++i) t[i] = clamped(x[i] * -kLog2E, splat(-30), splat(128));
  split_power_of_two<FloatLanes, n>(t, whole, slope);
  for (int i = 0; i < n; ++i) x[i] /= fused(whole[i], fused(t[i], slope[i], splat(1)), splat(1));
}

template <Activation activation, int n>
CPFAST_INLINE void activate_vectors(Floats* x) {
  if constexpr (activation == Activation::gelu) gelu<FloatLanes, n>(x);
  if constexpr (activation == Activation::silu) silu<n>(x);
  if constexpr (activation == Activation::tanh) hyperbolic_tangent<FloatLanes, n>(x);
  for (int i = 0; activation == Activation::relu && i < n; ++i) x[i] = relu(x[i]);
}

template <Activation activation>
void activate_run(const float* from, float* to, int64_t count) {
  constexpr int n = 4;
  int64_t at = 0;
  for (; at + n * kFloats <= count; at += n * kFloats) {
    Floats x[n];
    for (int i = 0; i < n; ++i) x[i] = load(from + at + i * kFloats);
    activate_vectors<activation, n>(x);
    for (int i = 0; i < n; ++i) store(to + at + i * kFloats, x[i]);
  }
  for (; at < count; at += kFloats) {
    Floats x = load_first(from + at, count - at);
    activate_vectors<activation, 1>(&x);
    store_first(to + at, x, count - at);
  }
}

// `to` may be `from`.
inline void activate(Activation activation, const float* from, float* to, int64_t count) {
  switch (activation) {
    case Activation::none:
      return activate_run<Activation::none>(from, to, count);
    case Activation::gelu:
      return activate_run<Activation::gelu>(from, to, count);
    case Activation::relu:
      return activate_run<Activation::relu>(from, to, count);
    case Activation::silu:
      return activate_run<Activation::silu>(from, to, count);
    case Activation::tanh:
      return activate_run<Activation::tanh>(from, to, count);
  }
}

// The places first, first + step, ... of a mask.
CPFAST_INLINE Vector<uint32_t> places(int64_t first, int64_t step) {
  Vector<uint32_t> lanes;
  for (int lane = 0; lane < kFloats; ++lane) lanes[lane] = lane;
  return lanes * static_cast<uint32_t>(step) + static_cast<uint32_t>(first);
}

// Masks `count` points from `first` on, of a row that has `points`. `values` is [count, width].
inline void drop(const Mask mask, float* values, int64_t first, int64_t count, int64_t points,
                 int64_t width) {
  for (int64_t col = 0; col < width; col += kFloats) {
    Vector<uint32_t> place = places(col * points + first, points);
    if (col + kFloats <= width) {
      for (float* at = values + col; at < values + count * width; at += width, place += 1) {
        store(at, load(at) * mask.factor<Floats>(place));
      }
      continue;
    }
    for (float* at = values + col; at < values + count * width; at += width, place += 1) {
      store_first(at, load_first(at, width - col) * mask.factor<Floats>(place), width - col);
    }
  }
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
