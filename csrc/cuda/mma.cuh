// A warp's product of a 16 x 8 and an 8 x 8 matrix, at float32 accuracy.
//
// With g = lane / 4 and t = lane % 4, a lane holds these entries, as (row, column):
//   left   (g, t)  (g + 8, t)  (g, t + 4)  (g + 8, t + 4)
//   right  (t, g)  (t + 4, g)
//   sum    (g, 2t)  (g, 2t + 1)  (g + 8, 2t)  (g + 8, 2t + 1)
#pragma once

#include "cuda/launch.cuh"

namespace cpfast::cuda {

// A tensor core reads only the top 19 bits of a float. So an entry is such a `value` and a `rest`.
template <int kCount>
struct Fragment {
  float value[kCount], rest[kCount];
};
using Left = Fragment<4>;
using Right = Fragment<2>;

#if __CUDA_ARCH__ >= 800

// To the nearest. Cut off instead, every rest would have its value's sign, and what the products
// lose of the rests would shrink each layer's output.
__device__ __forceinline__ float top_bits(float value) {
  return __uint_as_float((__float_as_uint(value) + 0x1000) & 0xFFFFE000);
}

template <class... Floats>
__device__ __forceinline__ Fragment<sizeof...(Floats)> fragment(Floats... values) {
  return {{top_bits(values)...}, {(values - top_bits(values))...}};
}

__device__ __forceinline__ void add_tf32_product(float* sum, const float* a, const float* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

// The product of the two rests is left out, since it is under 2^-22 of the whole.
__device__ __forceinline__ void add_product(float* sum, const Left& left, const Right& right) {
  add_tf32_product(sum, left.rest, right.value);
  add_tf32_product(sum, left.value, right.rest);
  add_tf32_product(sum, left.value, right.value);
}

#else

template <class... Floats>
__device__ __forceinline__ Fragment<sizeof...(Floats)> fragment(Floats... values) {
  return {{values...}, {}};
}

// Two floats of each lane, which the whole warp reads. A shuffle is slow under the emulator, so
// there they are all fetched at once.
struct Pairs {
#ifdef __CUDACC__
  const float* own;

  __device__ __forceinline__ float at(int lane, int i) const {
    return __shfl_sync(kAllLanes, own[i], lane);
  }
#else
  float all[32][2];

  Pairs(const float* own) {
    uint64_t bits;
    memcpy(&bits, own, sizeof bits);
    memcpy(all, emulator::exchange(kAllLanes, bits, __LINE__), sizeof all);
  }
  float at(int lane, int i) const { return all[lane][i]; }
#endif
};

// Cards before sm_80 have no TF32, and nor has the emulator. Their lanes exchange the entries.
__device__ __forceinline__ void add_product(float* sum, const Left& left, const Right& right) {
  const int row = threadIdx.x % 32 / 4 * 4, column = threadIdx.x % 4 * 8;
  const Pairs lefts[2] = {{left.value}, {left.value + 2}}, rights{right.value};
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const int t = k % 4, half = k / 4;
    const float top = lefts[half].at(row + t, 0), bottom = lefts[half].at(row + t, 1);
    const float even = rights.at(column + t, half), odd = rights.at(column + 4 + t, half);
    sum[0] = fmaf(top, even, sum[0]);
    sum[1] = fmaf(top, odd, sum[1]);
    sum[2] = fmaf(bottom, even, sum[2]);
    sum[3] = fmaf(bottom, odd, sum[3]);
  }
}

#endif

}  // namespace cpfast::cuda
