// How work is dealt out to threads: the numbers that the planner and the kernels must agree on.
#pragma once

#include <math.h>

#include "core/lanes.h"

namespace cpfast::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
// For kernels of up to 168 registers, of which a multiprocessor then holds three blocks.
constexpr int kSmallBlock = 128;
constexpr int kMaxSharedBytes = 48 << 10;

// A thread reads a patch at a time: kPieces pieces, each of the adjacent cells that fill
// kPieceBytes in the compute type.
constexpr int kPieces = 4;
constexpr int kPieceBytes = 16;

// The top kernels have a thread for each cell of a tile, and hold up to kTopBytes for it.
constexpr int kTopBlock = 128;
constexpr int kTopBytes = 256;

// A multiprocessor holds this many bisect or window blocks, so one reads while another searches.
constexpr int kSelectBlocks = 2;

// Each of the lanes that share a column in a bisect kernel holds up to this many patches' worth.
constexpr int kBisectPatches = 6;

// A bisect tile lies in lines of this many columns of a patch: one for each thread, and gaps.
constexpr int kBisectLine = kBlock + 32;

constexpr int kBins = 256;
constexpr int kLists = 32;  // and so the most pools of a tile
// A tile of several groups is at most this wide.
constexpr int kMaxTileCols = 128;

// An axis is cut into tiles, which hold whole results, and a tile into parts, whose results must
// be merged.
struct Axis {
  int64_t size, tile, part;
  int64_t tiles, parts;
};

// Each part of each tile goes to a team of `lanes` threads, `across` of them side by side. Both are
// powers of two. The pieces of a patch lie below one another, or in a line if `along_row`.
struct Grid {
  Axis rows, cols;
  int lanes, across;
  bool along_row;

  CPFAST_INLINE int64_t tiles() const { return rows.tiles * cols.tiles; }
  CPFAST_INLINE int64_t parts() const { return rows.parts * cols.parts; }
  CPFAST_INLINE int64_t teams() const { return tiles() * parts(); }
};

// The size of a Tally; see window_search.cuh.
CPFAST_INLINE constexpr int tally_bytes(int key_bytes, int weight_bytes) {
  return (kBins + 4) * weight_bytes + (key_bytes == 4 ? 32 : 48);
}

// Where a window block keeps what, as offsets into its shared memory: the lists' lengths, a Tally
// for each slot, and a store of `patches` for each thread.
struct WindowLayout {
  int tally_size, keys, weights, end;

  CPFAST_INLINE WindowLayout(int key_bytes, bool weighted, int slots, int patches)
      : tally_size(tally_bytes(key_bytes, weighted ? 8 : 4)),
        keys(tally(slots)),
        weights(keys + patches * kBlock * kPieces * kPieceBytes),
        end(weights + (weighted ? (weights - keys) / key_bytes * 8 : 0)) {}

  // Neighbouring lanes are four slots apart, and the padding puts their bins in different banks.
  CPFAST_INLINE int tally(int slot) const {
    return kLists * 4 + slot * tally_size + (slot >> 2) * kPieceBytes;
  }
};

// The mean square of weights over their squared mean, as a sample assumes it: that of a sphere's.
constexpr float kWeightSpread = 1.25f;

// How many entries of a pool a sample draws side by side.
inline int64_t sample_cluster(int64_t group, int64_t width, bool several_groups) {
  return several_groups ? group : lesser(group, width);
}

// How far from its expected place in a sample a rank may fall, but for one pool in a million. The
// variance is that of independent draws, and each cluster counts as one.
CPFAST_INLINE float sample_margin(float variance, float cluster) {
  return 5 * sqrtf(variance * cluster) + 3 * cluster;
}

}  // namespace cpfast::cuda
