// A thread that keeps to one column, reads a few of its rows at a time, and searches its table.
#pragma once

#include "core/tables.h"
#include "cuda/entry.cuh"

namespace cpfast::cuda {

constexpr int kColumnRows = 8;

template <class T>
using Rows = Entries<T, kColumnRows>;

// `held` rows of a column from `row` on. It is 0 or less for a thread with none.
struct Stretch {
  int64_t row, col;
  int held;

  template <class C>
  CPFAST_DEVICE Rows<C> read(const Matrix& matrix, C absent) const {
    return load_spaced<C, kColumnRows>(matrix, row * matrix.row_stride + col * matrix.col_stride,
                                       matrix.row_stride, [&](int i) { return i < held; }, absent);
  }

  // Makes truths NaN wherever they are masked or not held.
  template <class C>
  CPFAST_DEVICE void keep_observed(const Matrix& mask, Rows<C>& truth) const {
    const auto keep_only = [&](auto counts) {
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        if (!counts(i)) truth[i] = not_a_number<OneLane<C>>();
      }
    };
    if (mask.data) {
      const Rows<uint8_t> counts = read(mask, uint8_t{1});
      keep_only([&](int i) { return counts[i] != 0; });
    } else if (held < kColumnRows) {
      keep_only([&](int i) { return i < held; });
    }
  }
};

CPFAST_DEVICE int count_of(const Table& table, int64_t col, int64_t cols) {
  if (col >= cols) return 0;
  return static_cast<int>(lesser(greater<int64_t>(__ldg(table.counts + col), 0), table.rows));
}

// Copies the tables of 1 << shift columns from `first_col` on to [rows, 1 << shift].
template <class C>
CPFAST_DEVICE void copy_tables(const Table& table, int64_t first_col, int64_t cols, int shift,
                               C* to) {
  constexpr int kInFlight = 16;
  const int64_t col = first_col + (threadIdx.x & ((1 << shift) - 1));
  const int rows = col < cols ? static_cast<int>(table.rows) : 0, tall = blockDim.x >> shift;
  const C* from = static_cast<const C*>(table.entries) + (threadIdx.x >> shift) * cols + col;
  to += threadIdx.x;
#pragma unroll 1
  for (int left = rows - (threadIdx.x >> shift); left > 0; left -= kInFlight * tall) {
    C entries[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, from += tall * cols) {
      entries[i] = i * tall < left ? __ldg(from) : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, to += blockDim.x) {
      if (i * tall < left) *to = entries[i];
    }
  }
  __syncthreads();
}

// How far into a column of `count` entries, `pitch` bytes apart, the first lies that is above each
// value, or that is not below it unless `inclusive`. The result is in bytes.
template <bool inclusive, class C, int n, class Offset>
CPFAST_DEVICE Entries<Offset, n> search(const C* column, Offset pitch, int count,
                                        const Entries<C, n>& values) {
  Entries<Offset, n> places{};
#pragma unroll 1
  for (int span = count + 1; span > 1; span -= span >> 1) {
    const Offset step = (span >> 1) * pitch;
    const char* const last = reinterpret_cast<const char*>(column) + (step - pitch);
#pragma unroll
    for (int i = 0; i < n; ++i) {
      const C entry = *reinterpret_cast<const C*>(last + places[i]);
      add_if(inclusive ? entry <= values[i] : entry < values[i], places[i], step);
    }
  }
  return places;
}

}  // namespace cpfast::cuda
