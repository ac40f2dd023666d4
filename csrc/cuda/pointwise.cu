// A warp takes a tile of points through the whole chain, so a field is read once and written once.
// The running value stays in registers. A block copies the weights to shared memory once, and then
// its warps work apart, so that one's products overlap another's activations and loads.
#include <optional>

#include "core/masks.h"
#include "cuda/activation.cuh"
#include "cuda/slices.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kMaxStages = 16;
constexpr int kMaxWidth = 128;  // of the running value
constexpr int kHiddenSlices = 2;
// With fewer warps, most of a multiprocessor would idle.
constexpr int kMinWarps = 3;

// What the registers allow, for a running value of this many slices.
constexpr int max_warps(int slices) { return slices <= 2 ? 20 : slices <= 4 ? 16 : 12; }

// A stage as the kernel runs it. Places in shared memory are counted in quads.
struct Layer {
  const float *weight, *bias;
  int depth, width, stride;
  int weight_at, bias_at;
  int source_at;  // on the warp's shelf
  bool skip;
  bool reads_input;  // a skip that does not find the input on the shelf
  // Its result is made a few slices at a time and goes straight into the next layer's product. So
  // it can have any width.
  bool hidden;
  Activation activation;
  MaskRule mask;
};

struct Chain {
  int count;
  int widest;  // running value
  int shelves_at, shelf_quads;
  int warps;
  Layer layers[kMaxStages];
};

struct Tiling {
  unsigned count, per_row, per_block;
  bool paired;
};

// The first quad of shared memory counts the tiles that the block's warps have taken.
constexpr int kFirstWeight = 1;

CPFAST_INLINE int block_count(const Layer& layer) {
  return slices_in(layer.depth) * blocks_across(layer.width);
}

int slices_for(const Chain& chain) { return chain.widest <= 32 ? 2 : chain.widest <= 64 ? 4 : 8; }

bool replaces_value(const Stage& stage) { return !stage.skip && stage.depth > 0; }

// Gives each warp a shelf for the sources of its products and skips. The input keeps its own part
// of it, unless that would cost warps. Then a skip may have to read it again, from the cache.
void place_shelves(Chain& chain, int input_width, int free_quads) {
  int input = 0, value = 0;
  for (int i = 0; i < chain.count; ++i) {
    const Layer& layer = chain.layers[i];
    if (layer.skip) input = slices_in(input_width) * Shelf::kQuads;
    if (!layer.skip) value = greater(value, slices_in(layer.depth) * Shelf::kQuads);
    i += layer.hidden;
  }
  const int most = max_warps(slices_for(chain));
  const bool apart = most * (input + value) <= free_quads;
  chain.shelf_quads = apart ? input + value : greater(input, value);
  chain.warps = lesser(most, free_quads / greater(chain.shelf_quads, 1));
  bool has_input = false;
  for (int i = 0; i < chain.count; ++i) {
    Layer& layer = chain.layers[i];
    layer.source_at = apart && !layer.skip ? input : 0;
    layer.reads_input = layer.skip && !has_input;
    has_input = layer.skip || (has_input && (apart || layer.depth == 0));
  }
}

std::optional<Chain> lay_out(const PointwiseArgs& args, const Card& card) {
  if (args.stage_count > kMaxStages || args.width > kMaxWidth) return {};
  Chain chain{};
  chain.count = static_cast<int>(args.stage_count);
  chain.widest = static_cast<int>(args.width);
  const int quads = card.shared_bytes / sizeof(Quad);
  int used = kFirstWeight;
  for (int i = 0; i < chain.count; ++i) {
    const Stage& stage = args.stages[i];
    if (greater(stage.depth, stage.width) > quads) return {};
    Layer& layer = chain.layers[i];
    layer.hidden = replaces_value(stage) && (i == 0 || !chain.layers[i - 1].hidden) &&
                   i + 1 < chain.count && replaces_value(args.stages[i + 1]) &&
                   args.stages[i + 1].width <= kMaxWidth;
    layer.weight = stage.weight;
    layer.bias = stage.bias;
    layer.depth = static_cast<int>(stage.depth);
    layer.width = static_cast<int>(layer.hidden ? args.stages[i + 1].depth : stage.width);
    layer.stride = static_cast<int>(stage.width);
    layer.skip = stage.skip;
    layer.activation = stage.activation;
    layer.mask = MaskRule(stage.dropout);
    if (!layer.hidden) chain.widest = greater(chain.widest, layer.width);
    if (chain.widest > kMaxWidth) return {};
    const int vector = slices_in(layer.width) * 4;
    layer.bias_at = used;
    layer.weight_at = used + vector;
    used += vector + (layer.depth > 0 ? block_count(layer) * kWarp : vector);
  }
  chain.shelves_at = static_cast<int>(round_up(used, 8));  // a whole row of banks
  place_shelves(chain, static_cast<int>(args.width), quads - chain.shelves_at);
  if (chain.warps < kMinWarps) return {};
  return chain;
}

CPFAST_DEVICE Quad* shared_quads(int at) { return &shared_memory<Quad>() + at; }

// Quad 4 * s + t has the entries for the lanes of slice s whose first channel is t.
CPFAST_DEVICE void copy_vector(const float* vector, int width, int at) {
#pragma unroll 1
  for (int index = lane_index(); index < 4 * slices_in(width); index += kWarp) {
    Quad quad;
    unrolled<4>([&](int i) {
      const int channel = index / 4 * kSlice + 4 * i + first_channel();
      quad.at[i] = channel < width ? __ldg(vector + channel) : 0;
    });
    *shared_quads(at + index) = quad;
  }
}

CPFAST_DEVICE Quad vector_quad(int at, int slice) {
  return *shared_quads(at + 4 * slice + first_channel());
}

// The pieces of work go round the warps, so that small layers are all copied at once.
CPFAST_DEVICE void copy_weights(const Chain& chain, int warp) {
  constexpr int kBatch = 4;  // blocks whose loads are in flight together
  int turn = warp;
#pragma unroll 1
  for (int index = 0; index < chain.count; ++index) {
    const Layer& layer = chain.layers[index];
    const int blocks = block_count(layer);
    const int pieces = 1 + (layer.depth > 0 ? (blocks + kBatch - 1) / kBatch : 1);
#pragma unroll 1
    for (; turn < pieces; turn += chain.warps) {
      if (turn == 0 || layer.depth == 0) {
        copy_vector(turn ? layer.weight : layer.bias, layer.width,
                    turn ? layer.weight_at : layer.bias_at);
        continue;
      }
      const int first = (turn - 1) * kBatch;
      Quad quads[kBatch];
      unrolled<kBatch>([&](int i) {
        quads[i] = read_block(layer.weight, layer.stride, layer.depth, layer.width, first + i);
      });
      unrolled<kBatch>([&](int i) {
        if (first + i < blocks)
          *shared_quads(layer.weight_at + (first + i) * kWarp + lane_index()) = quads[i];
      });
    }
    turn -= pieces;
  }
}

// A tile on its way through the chain.
template <int kSlices>
struct Passage {
  const PointwiseArgs& args;
  const Tile tile;
  Quad* const shelf;
  Slice value[kSlices];

  CPFAST_DEVICE void run(const Chain& chain) {
    tile.read<kSlices>(args.value, static_cast<int>(args.width), 0, value);
#pragma unroll 1
    for (int index = 0; index < chain.count; ++index) {
      const Layer& first = chain.layers[index];
      index += first.hidden;
      const Layer& layer = chain.layers[index];
      const Shelf source{shelf + first.source_at};
      if (layer.reads_input) shelve_input(source);
      if (layer.depth == 0) {
        scale(layer, source);
      } else {
        if (layer.skip) {
          add_bias(layer);
        } else {
          for_each_slice<kSlices>(first.depth, [&](int s) { source.put(s, value[s]); });
          set_to_bias<kSlices>(value, layer, 0);
        }
        first.hidden ? add_two_products(first, layer, source)
                     : add_products<kSlices>(value, layer, 0, source);
      }
      finish<kSlices>(value, layer, 0);
    }
    tile.write<kSlices>(args.result, chain.layers[chain.count - 1].width, value);
  }

  CPFAST_DEVICE void shelve_input(const Shelf& to) const {
    constexpr int kBatch = kSlices < 4 ? kSlices : 4;  // as many as there are spare registers for
    const int width = static_cast<int>(args.width);
#pragma unroll 1
    for (int first = 0; first < kSlices && first * kSlice < width; first += kBatch) {
      Slice input[kBatch];
      tile.read<kBatch>(args.input, width, first * kSlice, input);
      for_each_slice<kBatch>(width - first * kSlice, [&](int s) { to.put(first + s, input[s]); });
    }
  }

  CPFAST_DEVICE void scale(const Layer& layer, const Shelf& input) {
    for_each_slice<kSlices>(layer.width, [&](int s) {
      const Quad gate = vector_quad(layer.weight_at, s), bias = vector_quad(layer.bias_at, s);
      Slice& own = value[s];
      if (layer.skip) {
        const Slice source = input.get(s);
        for_each_value([&](int i, int point) {
          own(i, point) = fmaf(source(i, point), gate.at[i], bias.at[i] + own(i, point));
        });
      } else {
        for_each_value(
            [&](int i, int point) { own(i, point) = fmaf(own(i, point), gate.at[i], bias.at[i]); });
      }
    });
  }

  CPFAST_DEVICE void add_bias(const Layer& layer) {
    for_each_slice<kSlices>(layer.width, [&](int s) {
      const Quad bias = vector_quad(layer.bias_at, s);
      for_each_value([&](int i, int point) { value[s](i, point) += bias.at[i]; });
    });
  }

  // Here and below, `sums` are `count` slices of the layer's result, from slice `first` on.
  template <int count>
  static CPFAST_DEVICE void set_to_bias(Slice* sums, const Layer& layer, int first) {
    for_each_slice<count>(layer.width - first * kSlice, [&](int s) {
      const Quad bias = vector_quad(layer.bias_at, first + s);
      for_each_value([&](int i, int point) { sums[s](i, point) = bias.at[i]; });
    });
  }

  template <int count>
  static CPFAST_DEVICE void add_products(Slice* sums, const Layer& layer, int first,
                                         const Shelf& shelved) {
    const int step = blocks_across(layer.width) * kWarp;
    const Quad* blocks = shared_quads(layer.weight_at + 2 * first * kWarp + lane_index());
#pragma unroll 1
    for (int s = 0; s * kSlice < layer.depth; ++s, blocks += step) {
      Slice source = shelved.get(s);
      // Padding may hold anything, and a weight of 0 would not stop a NaN.
      if (const int rest = layer.depth - s * kSlice; rest < kSlice) {
        for_each_value([&](int i, int point) {
          if (4 * i + first_channel() >= rest) source(i, point) = 0;
        });
      }
      add_slice_product<count>(sums, layer.width - first * kSlice, source, blocks);
    }
  }

  CPFAST_DEVICE void add_two_products(const Layer& inner, const Layer& outer, const Shelf& source) {
    const int step = blocks_across(outer.width) * kWarp;
    const Quad* blocks = shared_quads(outer.weight_at + lane_index());
#pragma unroll 1
    for (int first = 0; first * kSlice < inner.width; first += kHiddenSlices) {
      Slice hidden[kHiddenSlices] = {};
      set_to_bias<kHiddenSlices>(hidden, inner, first);
      add_products<kHiddenSlices>(hidden, inner, first, source);
      finish<kHiddenSlices>(hidden, inner, first);
      for_each_slice<kHiddenSlices>(inner.width - first * kSlice, [&](int s) {
        add_slice_product<kSlices>(value, outer.width, hidden[s], blocks);
        blocks += step;
      });
    }
  }

  template <int count>
  CPFAST_DEVICE void finish(Slice* sums, const Layer& layer, int first) const {
    const int width = layer.width - first * kSlice;
    if (layer.activation == Activation::gelu) {
      for_each_slice<count>(width, [&](int s) { activate<8>(Activation::gelu, sums[s].values); });
    } else if (layer.activation == Activation::relu) {
      for_each_slice<count>(width, [&](int s) { activate<8>(Activation::relu, sums[s].values); });
    }
    if (layer.mask.changes_nothing()) return;
    const Mask mask(__ldg(args.keys + tile.row), layer.mask);
    const unsigned corner = (first * kSlice + first_channel()) * tile.points;
    for_each_slice<count>(width, [&](int s) {
      for_each_value([&](int i, int point) {
        const unsigned place = corner + (s * kSlice + 4 * i) * tile.points + tile.point(point);
        sums[s](i, point) *= mask.factor<float>(place);
      });
    });
  }
};

template <int kSlices, int kThreads = max_warps(kSlices) * kWarp>
__global__ void __launch_bounds__(kThreads, 1)
    pointwise_kernel(const __grid_constant__ PointwiseArgs args,
                     const __grid_constant__ Chain chain, const Tiling tiling) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  unsigned& taken = shared_memory<unsigned>();
  if (threadIdx.x == 0) taken = chain.warps;
  copy_weights(chain, warp);
  __syncthreads();
  Quad* const shelf = shared_quads(chain.shelves_at + warp * chain.shelf_quads + lane_index());
  const unsigned begin = blockIdx.x * tiling.per_block;
  const unsigned end = lesser(begin + tiling.per_block, tiling.count);
#pragma unroll 1
  for (unsigned index = begin + warp; index < end;) {
    const Tile tile(index / tiling.per_row, static_cast<unsigned>(args.points),
                    index % tiling.per_row * kTilePoints, tiling.paired);
    Passage<kSlices>{args, tile, shelf, {}}.run(chain);
    // Warps go at different speeds, so each takes the next tile when it is ready.
    index = begin + __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(&taken, 1u) : 0, 0);
  }
}

Tiling tile_points(const PointwiseArgs& args, const Card& card) {
  const int64_t per_row = ceil_div(args.points, kTilePoints), count = args.rows * per_row;
  if (per_row * kTilePoints > UINT32_MAX || count > INT32_MAX)
    throw std::length_error("pointwise: the field has too many points");
  const auto bits = [](const float* field) { return reinterpret_cast<uintptr_t>(field); };
  const bool aligned = (bits(args.input) | bits(args.value) | bits(args.result)) % 8 == 0;
  return {static_cast<unsigned>(count), static_cast<unsigned>(per_row),
          static_cast<unsigned>(ceil_div(count, card.multiprocessors)),
          aligned && args.points % 2 == 0};
}

}  // namespace

bool fits(const PointwiseArgs& args) { return lay_out(args, current_card()).has_value(); }

void run(const PointwiseArgs& args, void* stream) {
  const Card card = current_card();
  const std::optional<Chain> chain = lay_out(args, card);
  if (!chain) throw std::length_error("pointwise: the chain does not fit on this card");
  const Tiling tiling = tile_points(args, card);
  if (tiling.count == 0) return;
  const int slices = slices_for(*chain);
  const auto kernel = slices == 2   ? pointwise_kernel<2>
                      : slices == 4 ? pointwise_kernel<4>
                                    : pointwise_kernel<8>;
  const size_t bytes = (chain->shelves_at + chain->warps * chain->shelf_quads) * sizeof(Quad);
  launch({"pointwise", ceil_div(tiling.count, tiling.per_block), chain->warps * kWarp, bytes},
         stream, kernel, args, *chain, tiling);
}

}  // namespace cpfast::cuda
