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
    return load_spaced<C, kColumnRows>(
        matrix, row * matrix.row_stride + col * matrix.col_stride, matrix.row_stride,
        [&](int i) { return i < held; }, absent);
  }

  // The same for an operand that is present, with no work for dtypes or edges in the usual case.
  template <class C>
  CPFAST_DEVICE Rows<C> read(const Matrix& matrix) const {
    Rows<C> values{};
    if (held <= 0) return values;
    if (held < kColumnRows || matrix.dtype != Limits<C>::dtype) return read(matrix, C{0});
    const C* from =
        static_cast<const C*>(matrix.data) + row * matrix.row_stride + col * matrix.col_stride;
#pragma unroll
    for (int i = 0; i < kColumnRows; ++i, from += matrix.row_stride) values[i] = __ldg(from);
    return values;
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

// The tables of 1 << shift adjacent columns in shared memory, with NaN for the unused entries. A
// thread's column is its number modulo that width. A place is an entry's offset in bytes.
template <class C>
struct TableTile {
  static constexpr int kLongestStep = 64 << 10;  // for a tile of less than 256 KiB
  int start;                                     // in shared memory, in bytes
  int rows, shift;

  CPFAST_DEVICE C* entries() const { return reinterpret_cast<C*>(&shared_memory<char>() + start); }
  CPFAST_DEVICE int cell() const { return threadIdx.x & ((1 << shift) - 1); }
  CPFAST_DEVICE int pitch() const { return sizeof(C) << shift; }
  CPFAST_DEVICE int row_of(int place) const { return place >> (shift + (sizeof(C) == 4 ? 2 : 3)); }
  CPFAST_DEVICE C at(int place) const {
    return *reinterpret_cast<const C*>(reinterpret_cast<const char*>(entries()) + place);
  }

  // The whole block must call it, each thread with its own column and that column's count.
  CPFAST_DEVICE void copy(const Table& table, int64_t col, int64_t cols, int count) const {
    constexpr int kInFlight = 16;
    const int tall = blockDim.x >> shift, own = threadIdx.x >> shift;
    const C* from = static_cast<const C*>(table.entries) + own * cols + lesser(col, cols - 1);
    C* to = entries() + threadIdx.x;
    const auto copy_rows = [&](auto exists) {
      C loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += tall * cols) {
        loaded[i] = exists(i) ? __ldg(from) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, to += blockDim.x) {
        if (exists(i)) *to = loaded[i];
      }
    };
    int row = own;
#pragma unroll 1
    for (; row + (kInFlight - 1) * tall < rows; row += kInFlight * tall) {
      copy_rows([](int) { return true; });
    }
    if (row < rows) copy_rows([&](int i) { return i * tall < rows - row; });
    // Each thread overwrites only what it has copied itself.
#pragma unroll 1
    for (row = count == rows ? rows : own; row < rows; row += tall) {
      if (row >= count) entries()[(row << shift) + cell()] = not_a_number<OneLane<C>>();
    }
    __syncthreads();
  }

  // The place of the first entry that is above each value, or not below it unless `inclusive`.
  template <bool inclusive, int n>
  CPFAST_DEVICE Entries<int, n> search(const Entries<C, n>& values) const {
    // They start a row early, and count from the start of shared memory.
    const char* const memory = &shared_memory<char>();
    const int origin = start - pitch();
    Entries<int, n> places;
#pragma unroll
    for (int i = 0; i < n; ++i) places[i] = origin + cell() * static_cast<int>(sizeof(C));
    const auto advance = [&](int step) {
#pragma unroll
      for (int i = 0; i < n; ++i) {
        const C entry = *reinterpret_cast<const C*>(memory + places[i] + step);
        add_if(inclusive ? entry <= values[i] : entry < values[i], places[i], step);
      }
    };
    // The first step leaves a power of two, so that the others are constants in their loads.
    const int left = 1 << (31 - __clz(rows)), steps = (left - 1) * pitch();
    advance((rows + 1 - left) * pitch());
#pragma unroll
    for (int step = kLongestStep; step >= static_cast<int>(sizeof(C)); step /= 2) {
      if (steps & step) advance(step);
    }
#pragma unroll
    for (int i = 0; i < n; ++i) places[i] -= origin;
    return places;
  }
};

}  // namespace cpfast::cuda
