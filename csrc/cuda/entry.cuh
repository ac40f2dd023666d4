// Loads of one entry at a time, and the sums of a block. Such loads need no alignment, and they
// coalesce wherever neighbouring threads take neighbouring entries.
#pragma once

#include "cuda/patch.cuh"

namespace cpfast::cuda {

template <class T, int n>
struct Entries {
  T at[n];

  CPFAST_DEVICE T& operator[](int i) { return at[i]; }
  CPFAST_DEVICE T operator[](int i) const { return at[i]; }
};

// The entries first + i * step for which wanted(i), and 0 for the others. If the matrix is absent,
// they are all `absent`. Every load is issued before the first is used.
template <class C, int n, class Wanted>
CPFAST_DEVICE Entries<C, n> load_spaced(const Matrix& matrix, int64_t first, int64_t step,
                                        Wanted wanted, C absent) {
  Entries<C, n> values;
  const auto load = [&](auto zero, auto widen_one) {
    using Stored = decltype(zero);
    const Stored* address = static_cast<const Stored*>(matrix.data) + first;
    Stored stored[n];
#pragma unroll
    for (int i = 0; i < n; ++i, address += step) stored[i] = wanted(i) ? __ldg(address) : zero;
#pragma unroll
    for (int i = 0; i < n; ++i) values[i] = widen_one(stored[i]);
  };
  const auto as_it_is = [](auto value) { return value; };
  if (!matrix.data) {
#pragma unroll
    for (int i = 0; i < n; ++i) values[i] = absent;
  } else if constexpr (sizeof(C) == 1) {
    load(uint8_t{}, as_it_is);
  } else if (matrix.dtype == DType::float32) {
    load(float{}, as_it_is);
  } else if (matrix.dtype == DType::float16) {
    load(uint16_t{}, [](uint16_t bits) { return widen_float16(bits); });
  } else if (sizeof(C) == 4 || matrix.dtype == DType::bfloat16) {
    load(uint16_t{}, [](uint16_t bits) { return from_bfloat16(bits); });
  } else if constexpr (sizeof(C) == 8) {
    load(double{}, as_it_is);
  }
  return values;
}

template <class C>
CPFAST_DEVICE C entry_or(const Matrix& matrix, int64_t offset, C absent) {
  return load_spaced<C, 1>(matrix, offset, 0, [](int) { return true; }, absent)[0];
}

// Adds to a 64-bit count in shared memory, by its two words. A 64-bit atomic there is a loop that
// spins until no other thread gets in between.
CPFAST_DEVICE void add_by_words(unsigned* low, unsigned* high, uint64_t amount) {
  const unsigned small = static_cast<unsigned>(amount);
  const bool carries = atomicAdd(low, small) > ~small;
  atomicAdd(high, static_cast<unsigned>(amount >> 32) + carries);
}

CPFAST_DEVICE uint64_t from_words(unsigned low, unsigned high) {
  return uint64_t{high} << 32 | low;
}

// Combines the values of a block of `threads` in a fixed order. All must call it, and all get the
// result. `results` has a place for each warp, and a second call needs another.
template <int threads, class T, class Combine>
CPFAST_DEVICE T combine_block(T value, T* results, Combine combine) {
  constexpr int warps = threads / kWarp;
  value = combine_lanes(value, kWarp, combine);
  if (threadIdx.x % kWarp == 0) results[threadIdx.x / kWarp] = value;
  __syncthreads();
  return combine_lanes(results[threadIdx.x % warps], warps, combine);
}

}  // namespace cpfast::cuda
