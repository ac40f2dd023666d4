// A block's histograms of one digit, for a tile of adjacent pools.
#pragma once

#include "cuda/radix.h"
#include "cuda/source.cuh"

namespace cpfast::cuda {

// What the kernels need of the plan, with the divisions done.
struct RadixShape {
  Grid grid;
  int64_t groups, pools;
  int tile_groups, tile_pools;
  // (col * this) >> 20 is a column's group within its tile; exact up to kMaxSharedTileCols.
  unsigned group_reciprocal;
  bool weighted, cached;
};

template <class C>
using Digits = typename Limits<C>::Unsigned;

// Flipping the sign bit turns the signed order of keys into the unsigned order of digits.
template <class C>
constexpr Digits<C> kSignBit = Digits<C>{1} << (8 * sizeof(C) - 1);

// A digit is named by its shift.
template <class C>
constexpr int kFirstShift = 8 * sizeof(C) - 8;

template <class C>
class RadixTile {
 public:
  CPFAST_DEVICE RadixTile(const SelectPooledArgs& args, const RadixShape& shape)
      : args_(args),
        shape_(shape),
        team_(block_team_of(shape.grid)),
        layout_(radix_layout(shape.tile_pools, shape.weighted)) {
    for (int byte = layout_.low + 4 * threadIdx.x; byte < layout_.keys; byte += 4 * kBlock) {
      *at<unsigned>(byte) = 0;
    }
  }

  CPFAST_DEVICE RadixState& state(int slot) const { return at<RadixState>(0)[slot]; }

  // The pool in a slot of this tile, or -1 if that lies beyond the edge.
  CPFAST_DEVICE int64_t pool(int slot) const {
    const int64_t group = team_.cols.tile * shape_.tile_groups + slot % shape_.tile_groups;
    const int64_t row = team_.rows.origin + slot / shape_.tile_groups;
    return group < shape_.groups && row < args_.source.rows ? row * shape_.groups + group : -1;
  }

  // Adds up the weight of each digit at `shift`, among the scores that begin with their pool's
  // prefix. `again` says that this block has read its scores before.
  CPFAST_DEVICE void count(int shift, bool again) const {
    auto* cache = at<Piece<KeyOf<C>>>(layout_.keys) + threadIdx.x;
    for_each_patch<C>(shape_.grid, team_, [&](const Patch<C>& patch) {
      Values<KeyOf<C>> keys;
      if (shape_.cached && again) {
#pragma unroll
        for (int i = 0; i < kPieces; ++i) keys.piece[i] = cache[i * kBlock];
      } else {
        keys = keys_of(args_.source, patch);
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          if (shape_.cached) cache[i * kBlock] = keys.piece[i];
        }
      }
      cache += kPieces * kBlock;
      if (shape_.weighted) {
        count_patch<true>(patch, keys, shift);
      } else {
        count_patch<false>(patch, keys, shift);
      }
    });
  }

  // Returns a bin's weight, and empties it.
  CPFAST_DEVICE int64_t take(int slot, int bin) const {
    const int word = word_of(slot, bin);
    uint64_t weight = at<unsigned>(layout_.low)[word];
    at<unsigned>(layout_.low)[word] = 0;
    if (shape_.weighted) {
      weight |= uint64_t{at<unsigned>(layout_.high)[word]} << 32;
      at<unsigned>(layout_.high)[word] = 0;
    }
    return static_cast<int64_t>(weight);
  }

 private:
  template <class T>
  static CPFAST_DEVICE T* at(int byte) {
    return reinterpret_cast<T*>(block_memory + byte);
  }

  static CPFAST_DEVICE int word_of(int slot, int bin) {
    return slot * kHistogramWords + bin + (bin >> 3);
  }

  template <bool weighted>
  CPFAST_DEVICE void count_patch(const Patch<C>& patch, const Values<KeyOf<C>>& keys,
                                 int shift) const {
    const Digits<C> known = ~Digits<C>{0xFF} << shift;
    // These wrap only in a tile of one pool down or across, where they are multiplied by zero.
    const unsigned row = static_cast<unsigned>(patch.row - team_.rows.origin);
    const unsigned col = static_cast<unsigned>(patch.col - team_.cols.origin);
    const int slots_per_row = args_.per_row ? shape_.tile_groups : 0;
    for_each_entry<C>([&](int i, int j) {
      if (keys(i, j) == missing_key<OneLane<C>>()) return;
      // Pieces lie along a row only in a tile of one group, where the reciprocal is zero.
      const int group = (col + j) * shape_.group_reciprocal >> 20;
      const int slot = (row + i * patch.row_step) * slots_per_row + group;
      const Digits<C> digits = static_cast<Digits<C>>(keys(i, j)) ^ kSignBit<C>;
      if ((digits ^ static_cast<Digits<C>>(state(slot).prefix)) & known) return;
      const int word = word_of(slot, static_cast<int>(digits >> shift) & 0xFF);
      if constexpr (weighted) {
        add_weight(word, weight_of(patch.row_of(i), patch.col_of(i, j), group));
      } else {
        atomicAdd(at<unsigned>(layout_.low) + word, 1u);
      }
    });
  }

  CPFAST_DEVICE uint64_t weight_of(int64_t row, int64_t col, int group) const {
    const int64_t index = row * shape_.groups + team_.cols.tile * shape_.tile_groups + group;
    return (args_.cell_weights ? args_.cell_weights[col] : 1) *
           (args_.row_weights ? args_.row_weights[index] : 1);
  }

  // In two words with a carry, because a 64-bit atomic in shared memory is a retry loop.
  CPFAST_DEVICE void add_weight(int word, uint64_t weight) const {
    const unsigned low = static_cast<unsigned>(weight);
    const unsigned before = atomicAdd(at<unsigned>(layout_.low) + word, low);
    const unsigned high = static_cast<unsigned>(weight >> 32) + (before + low < low);
    if (high) atomicAdd(at<unsigned>(layout_.high) + word, high);
  }

  const SelectPooledArgs& args_;
  const RadixShape& shape_;
  const Team team_;
  const RadixLayout layout_;
};

}  // namespace cpfast::cuda
