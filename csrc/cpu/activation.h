// Activations and dropout, in place on values that are in the cache.
#pragma once

#include "core/masks.h"
#include "cpu/product.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// Horner's rule on n vectors in turn, which hides the latency of each one's chain.
template <int n, int terms>
CPFAST_INLINE void polynomial(const float (&coefficients)[terms], const Floats* x, Floats* y) {
  for (int i = 0; i < n; ++i) y[i] = splat(coefficients[0]);
#pragma GCC unroll 8
  for (int term = 1; term < terms; ++term) {
    for (int i = 0; i < n; ++i) y[i] = fused(y[i], x[i], splat(coefficients[term]));
  }
}

CPFAST_INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }

// GELU(x) = max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail.
template <int n>
CPFAST_INLINE void gelu(Floats* x) {
  // Minimax fits: log2 Q on [0, 6], weighted by its effect on the result, and 2^f on [-1/2, 1/2].
  constexpr float kLogTail[] = {6.1198396e-06f, -3.24848999e-05f, -0.00049468268f, 0.00750822656f,
                                -0.0527846313f, -0.459120325f,    -1.15111496f,    -0.999999822f};
  constexpr float kPower[] = {0.00132764946f, 0.0096755493f, 0.0555071328f,
                              0.240221196f,   0.693146967f,  1.00000007f};
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  using Bits = Vector<uint32_t>;
  using Ints = Simd<float>::Key;
  Floats size[n], exponent[n], whole[n], power[n];
  for (int i = 0; i < n; ++i) {
    // As integers the minimum is one instruction. A NaN comes through relu.
    const Ints bits = bit_cast<Ints>(magnitude<Simd<float>>(x[i]));
    size[i] = bit_cast<Floats>(lesser(bits, bit_cast<Ints>(splat(6))));
  }
  polynomial<n>(kLogTail, size, exponent);
  for (int i = 0; i < n; ++i) {
    whole[i] = exponent[i] + kRounder;
    exponent[i] -= whole[i] - kRounder;
  }
  polynomial<n>(kPower, exponent, power);
  for (int i = 0; i < n; ++i) {
    const Bits tail = bit_cast<Bits>(power[i]) + (bit_cast<Bits>(whole[i]) << 23);
    x[i] = fused(-size[i], bit_cast<Floats>(tail), relu(x[i]));
  }
}

// `to` may be `from`.
inline void activate(Activation activation, const float* from, float* to, int64_t count) {
  constexpr int n = 4;
  int64_t at = 0;
  for (; activation == Activation::gelu && at + n * kFloats <= count; at += n * kFloats) {
    Floats x[n];
    for (int i = 0; i < n; ++i) x[i] = load(from + at + i * kFloats);
    gelu<n>(x);
    for (int i = 0; i < n; ++i) store(to + at + i * kFloats, x[i]);
  }
  for (; at < count; at += kFloats) {
    Floats x = load_first(from + at, count - at);
    if (activation == Activation::gelu) gelu<1>(&x);
    store_first(to + at, activation == Activation::relu ? relu(x) : x, count - at);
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
