// Reads operands a segment of a row at a time. Only this knows about dtypes, strides, masks and
// ragged ends, so the kernels are compiled for float and double alone and see whole vectors.
#pragma once

#include "core/elements.h"
#include "cpu/simd.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// The longest segment. A few of them fit in the L1 cache together.
constexpr int64_t kSegment = 1024;
// Memory streams at full speed only along runs of several pages, so tiles of cells are this wide.
constexpr int64_t kStreamBytes = 16384;
// Rows that are read side by side. More would evict each other from the L1 cache, since a field's
// size is usually a multiple of its set stride.
constexpr int kBatchRows = 4;

struct Segment {
  int64_t row;
  int64_t col;
  int64_t size;
};

// A block of rows and columns, cut into segments in reading order.
struct Region {
  int64_t row;
  int64_t rows;
  int64_t col;
  int64_t cols;

  int64_t segments() const { return rows * ceil_div(cols, kSegment); }

  // Calls visit(segment, next) for the segments in [begin, end). `next` is there to be prefetched.
  template <class Visit>
  CPFAST_INLINE void for_segments(int64_t begin, int64_t end, const Visit& visit) const {
    const int64_t per_row = ceil_div(cols, kSegment);
    int64_t offset = begin % per_row * kSegment;
    Segment next{row + begin / per_row, col + offset, lesser(kSegment, cols - offset)};
    for (int64_t i = begin; i < end; ++i) {
      const Segment current = next;
      offset = offset + kSegment < cols ? offset + kSegment : 0;
      if (i + 1 < end)
        next = {next.row + (offset == 0), col + offset, lesser(kSegment, cols - offset)};
      visit(current, next);
    }
  }
};

template <class C>
struct alignas(64) Scratch {
  // The spare line keeps an array of these from sharing their cache sets.
  C values[kSegment + 64 / sizeof(C)];
};

// The segment's values, readable up to a whole vector: in place if possible, and otherwise in
// `scratch`, padded with NaN. An absent operand gives null.
template <class C>
const C* read_values(const Matrix& matrix, const Segment& segment, Scratch<C>& scratch);

// The same, with NaN where the mask is false.
template <class C>
const C* read_masked(const Matrix& matrix, const Matrix& mask, const Segment& segment,
                     Scratch<C>& scratch);

// For a loop that reads several rows side by side. The far line goes only to the second-level
// cache, and starts the next page early, which the processor's own prefetcher never does.
CPFAST_INLINE void prefetch_along(const void* at) {
  __builtin_prefetch(static_cast<const char*>(at) + 1280, 0, 2);
  __builtin_prefetch(static_cast<const char*>(at) + 256);
}

// Where a loop over segment `next` of this operand will read, for prefetching.
CPFAST_INLINE const char* prefetch_address(const Matrix& matrix, const Segment& next) {
  return matrix.data ? address_of(matrix, next.row, next.col) : nullptr;
}

// Writes the keys of a segment's scores, padded to a whole vector with missing keys, and
// prefetches `next` meanwhile.
template <class C>
using ReadKeys = void (*)(const Source&, const Segment& segment, const Segment& next,
                          KeyOf<C>* keys);

template <class C>
ReadKeys<C> key_reader(const Source& source);

struct Entry {
  int64_t row;
  int64_t col;
};

// Writes the keys of scattered entries, padded to a whole vector.
template <class C>
void read_keys_at(const Source& source, const Entry* entries, int64_t count, KeyOf<C>* keys);

}  // namespace CPFAST_TARGET
}  // namespace cpfast
