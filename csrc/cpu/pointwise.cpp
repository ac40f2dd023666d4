// A tile of points goes through the whole chain while it is in the first-level cache.
#include "cpu/activation.h"
#include "cpu/last_columns.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

constexpr int64_t kTilePoints = 24;

// Gives each point's channels a mean of 0 and a variance of 1. Each step is taken for the whole
// tile, so that no point waits for its own sums.
void standardise(const Stage& stage, const float* source, float* to, int64_t count) {
  const int64_t width = stage.width, channels = stage.normed;
  const float size = static_cast<float>(channels);
  float means[kTilePoints], factors[kTilePoints];
  const auto mean_of = [&](int64_t point, const auto& term) {
    const float* const values = source + point * width;
    Floats sum{};
    int64_t col = 0;
    for (; col + kFloats <= channels; col += kFloats) sum += term(load(values + col));
    if (col < channels) sum += first_lanes(term(load(values + col)), channels - col);
    return total(sum) / size;
  };
  for (int64_t i = 0; i < count; ++i) means[i] = mean_of(i, [](Floats x) { return x; });
  for (int64_t i = 0; i < count; ++i) {
    factors[i] = mean_of(i, [&](Floats x) { return (x - means[i]) * (x - means[i]); });
  }
  for (int64_t i = 0; i < count; ++i) factors[i] = 1 / __builtin_sqrtf(factors[i] + stage.epsilon);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = i * width; at < (i + 1) * width; at += kFloats) {
      store(to + at, (load(source + at) - means[i]) * factors[i]);
    }
  }
}

void scale(const Stage& stage, const Segment& tile, const float* source, const float* addend,
           float* to) {
  const int64_t width = stage.width, count = tile.size, own = stage.by_row ? tile.row * width : 0;
  if (stage.normed) {
    standardise(stage, source, to, count);
    source = to;
  }
  for (int64_t col = 0; col < width; col += kFloats) {
    const Floats weight = load(stage.weight + own + col), bias = load(stage.bias + own + col);
    for (int64_t at = col; at < count * width; at += width) {
      store(to + at, fused(load(source + at), weight, addend ? bias + load(addend + at) : bias));
    }
  }
}

void run_tile(const PointwiseArgs& args, const LastColumns& narrow, const Segment& tile,
              float* spare, float* other) {
  const int64_t first = tile.row * args.points + tile.col;
  const float* input = args.input + first * args.width;
  const float* value = args.value + first * args.width;
  int64_t width = args.width;
  for (int64_t i = 0; i < args.stage_count; ++i) {
    const Stage& stage = args.stages[i];
    // Each stage fetches its share of the next tile.
    if (tile.col + 2 * kTilePoints <= args.points) {
      const int64_t share = kTilePoints * args.width / args.stage_count;
      const int64_t ahead = (first + kTilePoints) * args.width + i * share;
      prefetch(args.input + ahead, share);
      if (args.value != args.input) prefetch(args.value + ahead, share);
    }
    const bool last = i + 1 == args.stage_count;
    float* to = last ? args.result + first * stage.width : i % 2 ? spare : other;
    const float* source = stage.skip ? input : value;
    const float* addend = stage.skip ? value : nullptr;
    if (stage.depth == 0) {
      scale(stage, tile, source, addend, to);
    } else {
      const int64_t stride = stage.skip ? args.width : width;
      Product product{source,      stride,     stage.weight, stage.depth,
                      stage.width, stage.bias, addend,       to};
      if (narrow.serve(stage)) {
        narrow.compute(source, stride, to, tile.size);
        product.columns -= kFloats;
      }
      product.compute(tile.size);
    }
    value = to;
    width = stage.width;
    if (stage.activation != Activation::none) activate(stage.activation, to, to, tile.size * width);
    if (stage.dropout.rate > 0) {
      drop(Mask(args.keys[tile.row], stage.dropout), to, tile.col, tile.size, args.points, width);
    }
  }
}

}  // namespace

void pointwise(const PointwiseArgs& args, int threads) {
  int64_t widest = 0;
  for (int64_t i = 0; i < args.stage_count; ++i) widest = greater(widest, args.stages[i].width);
  const Stage* last_product = args.stages + args.stage_count - 1;
  while (last_product > args.stages && last_product->depth == 0) --last_product;
  const LastColumns narrow(*last_product);
  const Tiling tiling(args.points, kTilePoints, kTilePoints, 1);
  const int useful = threads_for(args.rows * args.points * widest, threads);
  parallel_for(args.rows * tiling.count, useful, [&](int64_t begin, int64_t end, int) {
    const Buffer<float> spare(kTilePoints * widest), other(kTilePoints * widest);
    for (int64_t item = begin; item < end; ++item) {
      run_tile(args, narrow, tiling.segment(item / tiling.count, item % tiling.count), spare,
               other);
    }
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
