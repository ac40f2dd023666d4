// Tells the emulator what memory each operation may touch, going by the contracts in core/args.h.
#pragma once

#include <cstring>

#include "core/elements.h"
#include "emulator.h"

namespace cpfast::emulated {

inline void input(const void* data, int64_t bytes) {
  if (data) emulator::declare_buffer(data, bytes, false);
}

inline void updated(void* data, int64_t bytes) { emulator::declare_buffer(data, bytes, true); }

// Poisoned, so that an entry that is never written cannot be right by chance.
inline void output(void* data, int64_t bytes) {
  std::memset(data, 0x5A, bytes);
  updated(data, bytes);
}

template <class Shape>
void inputs(const Shape& shape, std::initializer_list<Matrix> matrices) {
  for (const Matrix& matrix : matrices) {
    const int64_t down = (shape.rows - 1) * matrix.row_stride;
    const int64_t right = (shape.cols - 1) * matrix.col_stride;
    if (!matrix.data) continue;
    input(address_of(matrix, down < 0 ? shape.rows - 1 : 0, right < 0 ? shape.cols - 1 : 0),
          (std::abs(down) + std::abs(right) + 1) * element_size(matrix.dtype));
  }
}

// These two return the bytes of a row in the compute type.

inline int64_t declare(const Source& s) {
  inputs(s, {s.truth, s.pred, s.upper, s.scale, s.mask});
  return s.cols * element_size(s.compute);
}

inline int64_t declare(const Intervals& intervals) {
  const int64_t row = intervals.cols * element_size(intervals.compute);
  inputs(intervals, {intervals.pred, intervals.upper, intervals.scale});
  input(intervals.radius_below, row);
  input(intervals.radius_above, row);
  return row;
}

inline void declare(const ScoresArgs& args) {
  output(args.scores, args.source.rows * declare(args.source));
}

inline void declare(const SelectArgs& args) {
  output(args.values, args.rank_count * declare(args.source));
  output(args.counts, 8 * args.source.cols);
}

inline void declare(const SelectPooledArgs& args) {
  const Source& source = args.source;
  const int64_t groups = source.cols / args.group;
  const int64_t pools = groups * (args.per_row ? source.rows : 1);
  declare(source);
  input(args.ranks, 8 * pools);
  input(args.cell_weights, 8 * source.cols);
  input(args.row_weights, 8 * source.rows * groups);
  output(args.values, element_size(source.compute) * pools);
  output(args.totals, 8 * pools);
}

inline void declare(const KeepLargestArgs& args) {
  updated(args.kept, args.depth * declare(args.source));
  updated(args.counts, 8 * args.source.cols);
}

inline void declare(const ReduceGroupsArgs& args) {
  const int64_t results = args.source.rows * (args.source.cols / args.group);
  declare(args.source);
  input(args.weights, 8 * args.source.cols);
  output(args.values, 8 * results);
  output(args.totals, 8 * results);
}

inline void declare(const BoundsArgs& args) {
  const int64_t bytes = args.intervals.rows * declare(args.intervals);
  output(args.lower, bytes);
  output(args.upper, bytes);
}

inline void declare(const CoverageArgs& args) {
  const int64_t rows = args.intervals.rows, cols = args.intervals.cols;
  declare(args.intervals);
  inputs(args.intervals, {args.truth, args.mask});
  input(args.cell_weights, 8 * cols);
  output(args.by_cell, 3 * 4 * cols);
  output(args.widths, 8 * cols);
  output(args.by_group, 2 * 8 * rows * (cols / args.group));
}

inline void declare(const UpdateMomentsArgs& args) {
  inputs(args, {args.values});
  updated(args.mean, 8 * args.cols);
  updated(args.squares, 8 * args.cols);
}

}  // namespace cpfast::emulated
