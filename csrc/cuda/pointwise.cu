// A warp takes a tile of points through the whole chain, so a field is read once and written once.
// The running value stays in registers. A block copies the weights to shared memory once, and then
// its warps work apart, so that one's products overlap another's activations and loads.
#include "cuda/activation.cuh"
#include "cuda/chain.cuh"

namespace cpfast::cuda {
namespace {

struct Tiling {
  unsigned count, per_row, per_block;
  bool paired;  // as in Tile
};

CPFAST_DEVICE Quad* shared_quads(int at) { return &shared_memory<Quad>() + at; }

// The entries of a bias or a diagonal for the lane's channels of a slice.
CPFAST_DEVICE Quad& vector_quad(int at, int slice) {
  return *shared_quads(at + 4 * slice + first_channel());
}

// The lane's quad of a block. Those of the next blocks in the row follow at steps of kWarp.
CPFAST_DEVICE Quad* weight_blocks(const Layer& layer, int row, int block) {
  return shared_quads(layer.weight_at + (row * layer.blocks + block) * kWarp + lane_index());
}

// The same entries of a vector in global memory, with zeros past its end.
CPFAST_DEVICE Quad read_quad(const float* vector, int width, int slice) {
  Quad quad;
  unrolled<4>([&](int i) {
    const int channel = slice * kSlice + 4 * i + first_channel();
    quad.at[i] = channel < width ? __ldg(vector + channel) : 0;
  });
  return quad;
}

CPFAST_DEVICE void copy_vector(const Layer& layer, const float* vector, int at) {
#pragma unroll 1
  for (int slice = lane_index() / 4; slice < layer.vector_slices; slice += kWarp / 4) {
    vector_quad(at, slice) = read_quad(vector, layer.width, slice);
  }
}

// The pieces of work go round the warps, so that small layers are all copied at once.
CPFAST_DEVICE void copy_weights(const Chain& chain, int warp) {
  constexpr int kBatch = 4;  // blocks whose loads are in flight together
  int piece = warp;
#pragma unroll 1
  for (int index = 0; index < chain.count; ++index) {
    const Layer& layer = chain.layers[index];
    const int batches = (layer.blocks + kBatch - 1) / kBatch;  // in a row of blocks
    const int bias_piece = layer.depth > 0 ? slices_in(layer.depth) * batches : 1;
#pragma unroll 1
    for (; piece <= bias_piece; piece += chain.warps) {
      if (piece == bias_piece) {
        copy_vector(layer, layer.bias, layer.bias_at);
      } else if (layer.depth == 0) {
        copy_vector(layer, layer.weight, layer.weight_at);
      } else {
        const int row = piece / batches, first = piece % batches * kBatch;
        Quad quads[kBatch];
        unrolled<kBatch>([&](int i) {
          quads[i] = read_block(layer.weight, layer.stride, layer.depth, layer.width, row * kSlice,
                                (first + i) * kColumns);
        });
        unrolled<kBatch>([&](int i) {
          if (first + i < layer.blocks) *weight_blocks(layer, row, first + i) = quads[i];
        });
      }
    }
    piece -= bias_piece + 1;
  }
}

// In these functions, `sums` are kCount slices of the layer's result, from slice `first` on.

template <int kCount>
CPFAST_DEVICE void set_to_bias(Slice* sums, const Layer& layer, int first) {
  unrolled<kCount>([&](int s) {
    const Quad bias = vector_quad(layer.bias_at, first + s);
    for_each_value([&](int i, int point) { sums[s](i, point) = bias.at[i]; });
  });
}

// Multiplies the first `depth` slices of `source` by the rows of blocks from `row` on.
template <int kCount>
CPFAST_DEVICE void add_products(Slice* sums, const Layer& layer, int first, const Shelf& source,
                                int row, int depth) {
  with_blocks<kCount>(layer.blocks - 2 * first, [&](auto blocks) {
    const Quad* weights = weight_blocks(layer, row, 2 * first);
    const int step = layer.blocks * kWarp;
    int s = 0;
#pragma unroll 1
    do {
      add_slice_product<decltype(blocks)::value>(sums, source.get(s), weights);
      weights += step;
    } while (++s < depth);
  });
}

template <int kCount>
CPFAST_DEVICE void activate_and_drop(Slice* sums, const Layer& layer, int first, const Tile& tile,
                                     const int64_t* keys) {
  const int width = layer.width - first * kSlice;
  // The choice is made once, and not for each slice.
  const auto apply = [&](Activation known) {
    for_each_slice<kCount>(width, [&](int s) { activate<8>(known, sums[s].values); });
  };
  if (layer.activation == Activation::gelu) {
    apply(Activation::gelu);
  } else if (layer.activation == Activation::relu) {
    apply(Activation::relu);
  } else if (layer.activation == Activation::silu) {
    apply(Activation::silu);
  } else if (layer.activation == Activation::tanh) {
    apply(Activation::tanh);
  }
  if (layer.mask.changes_nothing()) return;
  const Mask mask(__ldg(keys + tile.row), layer.mask);
  const unsigned points = static_cast<unsigned>(unhoisted(tile.points));
  const unsigned corner = (first * kSlice + first_channel()) * points;
  for_each_slice<kCount>(width, [&](int s) {
    for_each_value([&](int i, int point) {
      const unsigned place = corner + (s * kSlice + 4 * i) * points + tile.point(point);
      sums[s](i, point) *= mask.factor<float>(place);
    });
  });
}

// A tile on its way through the chain.
template <int kSlices>
struct Passage {
  static constexpr int kBatch = batch_slices(kSlices);
  const PointwiseArgs& args;
  const Tile tile;
  Quad* const shelves;
  Slice value[kSlices];

  CPFAST_DEVICE void run(const Chain& chain) {
    const int width = static_cast<int>(args.width);
    if (!chain.layers[0].replaces_value()) tile.read<kSlices>(args.value, width, 0, width, value);
#pragma unroll 1
    for (int index = 0; index < chain.count; ++index) {
      // These are one layer, unless the first is hidden.
      const Layer& inner = chain.layers[index];
      index += inner.hidden;
      const Layer& layer = chain.layers[index];
      if (inner.unread) shelve_field(inner);
      if (layer.depth == 0) {
        layer.skip ? add_scaled_input(layer) : scale(layer);
      } else {
        if (!layer.skip && !inner.unread) shelve_value(inner);
        layer.skip ? add_bias(layer) : set_to_bias<kSlices>(value, layer, 0);
        multiply(inner, layer);
      }
      activate_and_drop<kSlices>(value, layer, 0, tile, args.keys);
    }
    tile.write<kSlices>(args.result, chain.layers[chain.count - 1].width, value);
  }

  CPFAST_DEVICE Shelf source_of(const Layer& layer) const { return {shelves + layer.source_at}; }

  CPFAST_DEVICE void shelve_field(const Layer& layer) const {
    const Shelf shelf = source_of(layer);
#pragma unroll 1
    for (int first = 0; first * kSlice < layer.shelved; first += kBatch) {
      Slice slices[kBatch];
      tile.read<kBatch>(layer.unread, static_cast<int>(args.width), first * kSlice, layer.shelved,
                        slices);
      for_each_slice<kBatch>(layer.shelved - first * kSlice,
                             [&](int s) { shelf.put(first + s, slices[s]); });
    }
  }

  CPFAST_DEVICE void shelve_value(const Layer& layer) const {
    const Shelf shelf = source_of(layer);
    for_each_slice<kSlices>(layer.depth, [&](int s) { shelf.put(s, value[s]); });
    shelf.clear_padding(layer.depth);
  }

  CPFAST_DEVICE void add_bias(const Layer& layer) {
    unrolled<kSlices>([&](int s) {
      const Quad bias = vector_quad(layer.bias_at, s);
      for_each_value([&](int i, int point) { value[s](i, point) += bias.at[i]; });
    });
  }

  // The mean of term(value) over a point's channels, which four adjacent lanes hold.
  template <class Term>
  CPFAST_DEVICE float mean_of(const Layer& layer, int point, Term term) const {
    const int room = unhoisted(layer.normed - first_channel());
    float sum = 0;
    unrolled<4 * kSlices>([&](int i) {
      if (4 * i < room) sum += term(value[i / 4](i % 4, point));
    });
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    return (sum + __shfl_xor_sync(kAllLanes, sum, 2)) * layer.share;
  }

  CPFAST_DEVICE void standardise(const Layer& layer) {
    unrolled<2>([&](int point) {
      const float mean = mean_of(layer, point, [](float x) { return x; });
      unrolled<4 * kSlices>([&](int i) { value[i / 4](i % 4, point) -= mean; });
      const float variance = mean_of(layer, point, [](float x) { return x * x; });
      const float factor = reciprocal_root(variance + layer.epsilon);
      unrolled<4 * kSlices>([&](int i) { value[i / 4](i % 4, point) *= factor; });
    });
  }

  // The lane's entries of a slice, in the tile's row of a `by_row` weight or bias.
  CPFAST_DEVICE Quad row_quad(const Layer& layer, const float* rows, int slice) const {
    return read_quad(rows + uint64_t{tile.row} * layer.width, layer.width, slice);
  }

  CPFAST_DEVICE void scale(const Layer& layer) {
    if (layer.normed) standardise(layer);
    unrolled<kSlices>([&](int s) {
      Quad gate = vector_quad(layer.weight_at, s), bias = vector_quad(layer.bias_at, s);
      if (layer.by_row)
        gate = row_quad(layer, layer.weight, s), bias = row_quad(layer, layer.bias, s);
      for_each_value([&](int i, int point) {
        value[s](i, point) = fmaf(value[s](i, point), gate.at[i], bias.at[i]);
      });
    });
  }

  CPFAST_DEVICE void add_scaled_input(const Layer& layer) {
    add_bias(layer);
    for_each_slice<kSlices>(layer.width, [&](int s) {
      const Quad gate = vector_quad(layer.weight_at, s);
      const Slice input = source_of(layer).get(s);
      for_each_value([&](int i, int point) {
        value[s](i, point) = fmaf(input(i, point), gate.at[i], value[s](i, point));
      });
    });
  }

  // Adds the layer's product to the value: at once, or for each part of a hidden layer in turn.
  CPFAST_DEVICE void multiply(const Layer& inner, const Layer& layer) {
    const Shelf source = source_of(layer);
    const int depth = slices_in(layer.depth), step = inner.hidden ? kHidden : depth;
#pragma unroll 1
    for (int row = 0; row < depth; row += step) {
      if (inner.hidden) {
        Slice hidden[kHidden];
        set_to_bias<kHidden>(hidden, inner, row);
        add_products<kHidden>(hidden, inner, row, source_of(inner), 0, slices_in(inner.depth));
        activate_and_drop<kHidden>(hidden, inner, row, tile, args.keys);
        if (kSlices == 2 && layer.is_narrow()) {  // No layer is narrow in the wider kernels.
          for_each_slice<kHidden>(layer.depth - row * kSlice, [&](int s) {
            add_slice_product<1>(value, hidden[s], weight_blocks(layer, row + s, 0));
          });
          continue;
        }
        unrolled<kHidden>([&](int s) { source.put(s, hidden[s]); });
      }
      unrolled<kSlices / kBatch>([&](int batch) {
        const int first = batch * kBatch;
        if (first == 0 || first * kSlice < layer.width)
          add_products<kBatch>(value + first, layer, first, source, row, lesser(step, depth - row));
      });
    }
  }
};

template <int kSlices, int kThreads = max_warps(kSlices) * kWarp>
__global__ void __launch_bounds__(kThreads, 1)
    pointwise_kernel(const __grid_constant__ PointwiseArgs args,
                     const __grid_constant__ Chain chain, const Tiling tiling) {
  // The shuffle tells the compiler that the lanes agree, and so that their branches do.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  unsigned& taken = shared_memory<unsigned>();
  if (threadIdx.x == 0) taken = chain.warps;
  copy_weights(chain, warp);
  __syncthreads();
  Quad* const shelves = shared_quads(chain.shelves_at + warp * chain.shelf_quads + lane_index());
  const unsigned begin = blockIdx.x * tiling.per_block;
  const unsigned end = lesser(begin + tiling.per_block, tiling.count);
#pragma unroll 1
  for (unsigned index = begin + warp; index < end;) {
    const Tile tile(index / tiling.per_row, static_cast<unsigned>(args.points),
                    index % tiling.per_row * kTilePoints, tiling.paired);
    Passage<kSlices>{args, tile, shelves, {}}.run(chain);
    // Warps go at different speeds, so each takes the next tile when it is ready.
    index = begin + __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(&taken, 1u) : 0, 0);
  }
}

// Each multiprocessor gets one block, and an equal run of the tiles.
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
  const auto kernel = chain->slices == 2   ? pointwise_kernel<2>
                      : chain->slices == 4 ? pointwise_kernel<4>
                                           : pointwise_kernel<8>;
  const size_t bytes = (chain->shelves_at + chain->warps * chain->shelf_quads) * sizeof(Quad);
  launch({"pointwise", ceil_div(tiling.count, tiling.per_block), chain->warps * kWarp, bytes},
         stream, kernel, args, *chain, tiling);
}

}  // namespace cpfast::cuda
