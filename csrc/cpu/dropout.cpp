#include "cpu/activation.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

constexpr int64_t kTileValues = 2048;

// With one channel the lanes run along the points.
void drop_run(const Mask mask, const float* from, float* to, int64_t first, int64_t count) {
  Vector<uint32_t> place = places(first, 1);
  for (int64_t i = 0; i < count; i += kFloats, place += kFloats) {
    store_first(to + i, load_first(from + i, count - i) * mask.factor<Floats>(place), count - i);
  }
}

}  // namespace

void dropout(const DropoutArgs& args, int threads) {
  const Tiling tiling(args.points, ceil_div(kTileValues, args.channels), 1, 1);
  const int useful = threads_for(args.rows * args.points * args.channels, threads);
  parallel_for(args.rows * tiling.count, useful, [&](int64_t begin, int64_t end, int) {
    for (int64_t item = begin; item < end; ++item) {
      const Segment tile = tiling.segment(item / tiling.count, item % tiling.count);
      const Mask mask(args.keys[tile.row], args.dropout);
      const int64_t offset = (tile.row * args.points + tile.col) * args.channels;
      const float* from = args.values + offset;
      float* to = args.result + offset;
      if (args.activation != Activation::none || args.channels > 1) {
        activate(args.activation, from, to, tile.size * args.channels);
        from = to;
      }
      if (args.channels == 1) {
        drop_run(mask, from, to, tile.col, tile.size);
      } else {
        drop(mask, to, tile.col, tile.size, args.points, args.channels);
      }
    }
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
