#include "cpu/intervals.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

template <class Tag>
void write_bounds(const BoundsArgs& args, typename Tag::Reader& reader, const Region& region) {
  using C = typename Tag::Scalar;
  const bool symmetric = reader.symmetric();
  reader.start_tile({0, region.col, region.cols});
  region.for_segments(0, region.segments(), [&](const Segment& segment, const Segment&) {
    const auto row = reader.read(segment, 0);
    const auto* sides = reader.sides(segment.col);
    const int64_t offset = segment.row * args.intervals.cols + segment.col, size = segment.size;
    C* lower = static_cast<C*>(args.lower) + offset;
    C* upper = static_cast<C*>(args.upper) + offset;
    for (int64_t i = 0; i < size; i += Simd<C>::width) {
      const auto interval = row.at(i, *sides++, symmetric);
      store_first(lower + i, interval.lower, size - i);
      store_first(upper + i, interval.upper, size - i);
    }
  });
}

}  // namespace

void bounds(const BoundsArgs& args, int threads) {
  const int64_t rows = args.intervals.rows, cols = args.intervals.cols;
  visit_bounds(args.intervals, [&](auto tag) {
    using Tag = decltype(tag);
    using C = typename Tag::Scalar;
    const Tiling tiling(cols, kStreamBytes / sizeof(C), Simd<C>::width, 1);
    // Threads take rows, not tiles, so that they do not both fault in the outputs' fresh pages.
    const bool by_row = rows >= 2 * threads;
    parallel_for(by_row ? rows : tiling.count, threads_for(rows * cols, threads),
                 [&](int64_t begin, int64_t end, int) {
                   typename Tag::Reader reader(args.intervals, tiling.width);
                   for (int64_t tile = by_row ? 0 : begin; tile < (by_row ? tiling.count : end);
                        ++tile) {
                     const Segment cells = tiling.segment(0, tile);
                     write_bounds<Tag>(
                         args, reader,
                         {by_row ? begin : 0, by_row ? end - begin : rows, cells.col, cells.size});
                   }
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
