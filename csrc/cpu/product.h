// Small matrix products with the columns in SIMD lanes. An entry is summed in the same order
// whichever block it falls in, so results do not depend on the batch or the threads.
#pragma once

#include "cpu/simd.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

using Floats = Vector<float>;
constexpr int kFloats = Simd<float>::width;

// Subtracting zero, unlike adding it, changes no float and so compiles to nothing.
CPFAST_INLINE Floats splat(float x) { return x - Floats{}; }

// The sum of the lanes, by halves.
template <class V>
CPFAST_INLINE float total(V lanes) {
  if constexpr (sizeof lanes == 16) {
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  } else {
    Vector<float, sizeof lanes / 2> halves[2];
    __builtin_memcpy(halves, &lanes, sizeof lanes);
    return total(halves[0] + halves[1]);
  }
}

// `x` with 0 in the lanes from `count` on. Those are padding, which may hold anything.
CPFAST_INLINE Floats first_lanes(Floats x, int64_t count) {
  Vector<int32_t> lanes;
  for (int lane = 0; lane < kFloats; ++lane) lanes[lane] = lane;
  return lanes < static_cast<int32_t>(count) ? x : Floats{};
}

CPFAST_INLINE void prefetch(const float* values, int64_t count) {
  for (int64_t at = 0; at < count; at += 16) __builtin_prefetch(values + at, 0, 2);
}

// result = left * right + bias + addend. All but `left` have rows of `width`.
struct Product {
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t depth;
  int64_t width;        // a multiple of kFloats
  const float* bias;    // one row
  const float* addend;  // may be null, or `result`
  float* result;
  int64_t columns = width;  // the first so many are computed; a multiple of kFloats

  void compute(int64_t rows) const {
    // With a constant stride, one register addresses all of a block's rows.
    if (left_stride == 16) return strips<16>(rows);
    if (left_stride == 32) return strips<32>(rows);
    if (left_stride == 64) return strips<64>(rows);
    left_stride == 128 ? strips<128>(rows) : strips<0>(rows);
  }

 private:
  template <int known_stride>
  __attribute__((noinline)) void strips(int64_t rows) const {
    int64_t row = 0;
    // Twelve sums and three operands fill the registers of AVX2, and AVX-512 has twice as many.
    // It takes eight sums to keep two multiply-add units busy.
    if (columns == kFloats) {
      for (; row + 12 <= rows; row += 12) block<known_stride, 12, 1>(row, 0);
      for (; row + 8 <= rows; row += 8) block<known_stride, 8, 1>(row, 0);
    } else if constexpr (kFloats == 16 && known_stride > 0) {
      for (; row + 12 <= rows; row += 12) strip<known_stride, 12>(row);
    }
    for (; row + 6 <= rows; row += 6) strip<known_stride, 6>(row);
    if (rows - row == 5) strip<known_stride, 5>(row);
    if (rows - row == 4) strip<known_stride, 4>(row);
    if (rows - row == 3) strip<known_stride, 3>(row);
    if (rows - row == 2) strip<known_stride, 2>(row);
    if (rows - row == 1) strip<known_stride, 1>(row);
  }

  template <int known_stride, int rows>
  CPFAST_INLINE void strip(int64_t row) const {
    int64_t col = 0;
    if constexpr (kFloats == 16 && rows == 6) {
      for (; col + 4 * kFloats <= columns; col += 4 * kFloats)
        block<known_stride, rows, 4>(row, col);
    }
    for (; col + 2 * kFloats <= columns; col += 2 * kFloats) block<known_stride, rows, 2>(row, col);
    if (col < columns) block<known_stride, rows, 1>(row, col);
  }

  template <int known_stride, int rows, int vectors>
  CPFAST_INLINE void block(int64_t row, int64_t col) const {
    const int64_t step = width, stride = known_stride ? known_stride : left_stride;
    const int64_t corner = row * step + col;
    Floats sums[rows * vectors];
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) sums[i] = load(bias + col + i % vectors * kFloats);
    if (addend)
      walk<rows, vectors>(addend + corner, step, [&](int i, auto at) { sums[i] += load(at); });
    const float* a = left + row * stride;
    const float* b = right + col;
    for (const float* end = a + depth; a < end; ++a, b += step) {
#pragma GCC unroll 24
      for (int i = 0; i < rows * vectors; ++i) {
        sums[i] = fused(splat(a[i / vectors * stride]), load(b + i % vectors * kFloats), sums[i]);
      }
    }
    walk<rows, vectors>(result + corner, step, [&](int i, auto at) { store(at, sums[i]); });
  }

  template <int rows, int vectors, class Float, class Visit>
  static CPFAST_INLINE void walk(Float* at, int64_t step, const Visit& visit) {
#pragma GCC unroll 24
    for (int i = 0; i < rows * vectors; ++i) {
      visit(i, at + i % vectors * kFloats);
      if (i % vectors == vectors - 1) at += step;
      asm("" : "+r"(at));  // GCC would work out every offset ahead, and spill them.
    }
  }
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
