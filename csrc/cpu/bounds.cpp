#include "cpu/intervals.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

void bounds(const BoundsArgs& args, int threads) {
  const int64_t rows = args.intervals.rows, cols = args.intervals.cols;
  visit_bounds(args.intervals, [&](auto tag) {
    using C = typename decltype(tag)::Scalar;
    const Tiling tiling(cols, kSegment, Simd<C>::width, 1);
    // Threads take rows, not tiles, so that they do not both fault in the outputs' fresh pages.
    const bool by_row = rows >= 2 * threads;
    parallel_for(by_row ? rows : tiling.count, threads_for(rows * cols, threads),
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t tile = by_row ? 0 : begin; tile < (by_row ? tiling.count : end);
                        ++tile) {
                     const Segment cells = tiling.segment(0, tile);
                     typename decltype(tag)::Reader reader(args.intervals, cells);
                     for (int64_t row = by_row ? begin : 0; row < (by_row ? end : rows); ++row) {
                       const auto intervals = reader.row(row);
                       C* lower = static_cast<C*>(args.lower) + row * cols + cells.col;
                       C* upper = static_cast<C*>(args.upper) + row * cols + cells.col;
                       for (int64_t i = 0; i < cells.size; i += Simd<C>::width) {
                         const auto interval = intervals[i];
                         store_first(lower + i, interval.lower, cells.size - i);
                         store_first(upper + i, interval.upper, cells.size - i);
                       }
                     }
                   }
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
