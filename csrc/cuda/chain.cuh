// How the pointwise kernel runs a chain: its layers, and their places in shared memory.
#pragma once

#include <optional>

#include "core/masks.h"
#include "cuda/device.h"
#include "cuda/slices.cuh"

namespace cpfast::cuda {

constexpr int kMaxStages = 16;
constexpr int kMaxWidth = 128;  // of the running value
constexpr int kHidden = 2;      // slices of a hidden layer that are made at a time
// With fewer warps, most of a multiprocessor would idle.
constexpr int kMinWarps = 3;
// The first quad of shared memory counts the tiles that the block's warps have taken.
constexpr int kFirstWeight = 1;

// The kernel is compiled for running values of 2, 4 and 8 slices. Its registers then limit the
// warps, and the slices that one product makes or one batch of loads brings.
CPFAST_INLINE constexpr int max_warps(int slices) {
  return slices == 2 ? 20 : slices == 4 ? 16 : 12;
}
CPFAST_INLINE constexpr int batch_slices(int slices) { return slices < 4 ? slices : 4; }

// A stage as the kernel runs it. Places in shared memory are counted in quads.
struct Layer {
  const float *weight, *bias;
  int depth, width, stride;
  int blocks;         // of weights, side by side
  int vector_slices;  // of the bias, and of a diagonal, with their padding
  int weight_at, bias_at;
  int shelved;          // the channels that it takes from the warp's shelf
  int source_at;        // their place there
  const float* unread;  // a field that it must first put there, or null
  bool skip;
  // A hidden layer's result is made a few slices at a time, which go straight into the next layer's
  // product. So it can be wider than the running value.
  bool hidden;
  bool by_row;  // This and the next two are a Stage's.
  int normed;
  float epsilon;
  float share;  // 1 / normed
  Activation activation;
  MaskRule mask;

  CPFAST_INLINE bool replaces_value() const { return !skip && depth > 0; }
  // Such a product does too little to be worth putting hidden slices on the shelf for.
  CPFAST_INLINE bool is_narrow() const { return blocks == 1; }
};

struct Chain {
  int count;
  int slices;  // of the running value
  int shelves_at, shelf_quads;
  int warps;
  Layer layers[kMaxStages];
};

inline void list_layers(const PointwiseArgs& args, Chain& chain) {
  chain.count = static_cast<int>(args.stage_count);
  for (int i = 0; i < chain.count; ++i) {
    const Stage& stage = args.stages[i];
    Layer& layer = chain.layers[i];
    layer.weight = stage.weight;
    layer.bias = stage.bias;
    layer.depth = static_cast<int>(stage.depth);
    layer.width = layer.stride = static_cast<int>(stage.width);
    layer.shelved = stage.skip && stage.depth == 0 ? layer.width : layer.depth;
    layer.skip = stage.skip;
    layer.by_row = stage.by_row;
    layer.normed = static_cast<int>(stage.normed);
    layer.epsilon = stage.epsilon;
    layer.share = 1.0f / greater(layer.normed, 1);
    layer.activation = stage.activation;
    layer.mask = stage.dropout;
  }
}

// Returns the width that is left for the running value.
inline int hide_wide_layers(Chain& chain) {
  int widest = 0;
  for (int i = 0; i < chain.count; ++i) {
    Layer* const layer = chain.layers + i;
    layer->hidden = i + 1 < chain.count && layer[0].replaces_value() && layer[1].replaces_value() &&
                    layer[0].width > greater(layer[1].width, kHidden * kSlice) &&
                    layer[1].width <= kMaxWidth;
    if (layer->hidden) layer->width = chain.layers[++i].depth;
    widest = greater(widest, chain.layers[i].width);
  }
  return widest;
}

// Returns the first quad after them.
inline int64_t place_weights(Chain& chain) {
  int64_t used = kFirstWeight;
  for (int i = 0; i < chain.count; ++i) {
    Layer& layer = chain.layers[i];
    const int room = layer.hidden ? kHidden : chain.slices;
    layer.blocks = blocks_for(layer.width, batch_slices(room));
    layer.vector_slices = static_cast<int>(round_up(slices_in(layer.width), room));
    const int vector = 4 * layer.vector_slices;
    const int64_t matrix = int64_t{slices_in(layer.depth)} * layer.blocks * kWarp;
    layer.bias_at = static_cast<int>(used);
    layer.weight_at = static_cast<int>(used + vector);
    used += vector + (layer.depth > 0 ? matrix : vector);
  }
  return used;
}

// Gives each warp a shelf for the sources of its products and skips. The input keeps its own part
// of it, unless that would cost warps. Then a later skip has to read it again.
inline void place_shelves(const PointwiseArgs& args, Chain& chain, int free_quads) {
  int input = 0, value = 0;
  for (int i = 0; i < chain.count; ++i) {
    const Layer& layer = chain.layers[i];
    int quads = slices_in(layer.shelved) * Shelf::kQuads;
    if (layer.hidden) {
      Layer& next = chain.layers[++i];
      next.source_at = quads;
      if (!next.is_narrow()) quads += kHidden * Shelf::kQuads;
    }
    int& part = layer.skip ? input : value;
    part = greater(part, quads);
  }
  const int most = max_warps(chain.slices);
  const bool apart = most * (input + value) <= free_quads;
  chain.shelf_quads = apart ? input + value : greater(input, value);
  chain.warps = lesser(most, free_quads / greater(chain.shelf_quads, 1));

  int held = 0;  // channels of the input that are on the shelf
  for (int i = 0; i < chain.count; ++i) {
    Layer& layer = chain.layers[i];
    if (layer.skip) {
      if (held != layer.shelved) layer.unread = args.input;
      held = layer.shelved;
    } else if (layer.depth > 0) {
      if (i == 0) layer.unread = args.value;
      if (apart) layer.source_at += input;
      if (!apart) held = 0;
    }
  }
}

// Nothing, if the card cannot hold the chain.
inline std::optional<Chain> lay_out(const PointwiseArgs& args, const Card& card) {
  if (args.stage_count > kMaxStages) return {};
  Chain chain{};
  list_layers(args, chain);
  const int widest = hide_wide_layers(chain);
  if (widest > kMaxWidth) return {};
  chain.slices = widest <= 2 * kSlice ? 2 : widest <= 4 * kSlice ? 4 : 8;
  const int64_t quads = card.shared_bytes / sizeof(Quad), used = place_weights(chain);
  if (used > quads) return {};
  chain.shelves_at = static_cast<int>(used);
  place_shelves(args, chain, static_cast<int>(quads - used));
  if (chain.warps < kMinWarps) return {};
  return chain;
}

}  // namespace cpfast::cuda
