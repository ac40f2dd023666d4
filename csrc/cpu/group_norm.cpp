// One pass sums each channel's values and their squares, with the channels in the lanes.
#include "core/group_norm.h"

#include "cpu/operations.h"
#include "cpu/product.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// So many points stay in the first-level cache while each vector of channels is summed.
constexpr int64_t kTilePoints = 32;
constexpr int kDoubles = kFloats / 2;

void add_tile(const float* tile, int64_t points, int64_t width, double* sums) {
  for (int64_t col = 0; col < width; col += kFloats) {
    Vector<double> values[2] = {}, squares[2] = {};
    for (int64_t point = 0; point < points; ++point) {
      const Floats floats = load(tile + point * width + col);
      for (int half = 0; half < 2; ++half) {
        const Vector<double> x = doubles_of(floats, half);
        values[half] += x;
        squares[half] = fused(x, x, squares[half]);
      }
    }
    for (int half = 0; half < 2; ++half) {
      double* const at = sums + col + half * kDoubles;
      store(at, load(at) + values[half]);
      store(at + width, load(at + width) + squares[half]);
    }
  }
}

}  // namespace

void group_norm(const GroupNormArgs& args, int threads) {
  const int64_t width = args.width, run = ceil_div(args.points, args.parts);
  const int useful = threads_for(args.rows * args.points * width, threads);
  parallel_for(args.rows * args.parts, useful, [&](int64_t begin, int64_t end, int) {
    for (int64_t item = begin; item < end; ++item) {
      const float* const row = args.value + item / args.parts * args.points * width;
      const int64_t first = item % args.parts * run, last = lesser(first + run, args.points);
      double* const sums = args.sums + item * 2 * width;
      fill<double>(sums, 2 * width, 0);
      for (int64_t point = first; point < last; point += kTilePoints) {
        if (point + 2 * kTilePoints <= last) {
          prefetch(row + (point + kTilePoints) * width, kTilePoints * width);
        }
        add_tile(row + point * width, lesser(kTilePoints, last - point), width, sums);
      }
    }
  });
  const int64_t size = args.channels / args.groups;
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t group = 0; group < args.groups; ++group) {
      GroupSums sums;
      for (int64_t part = 0; part < args.parts; ++part) {
        for (int64_t i = 0; i < size; ++i) sums.add(args, row, part, group * size + i);
      }
      sums.write(args, row, group, size, 0, 1);
    }
  }
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
