// How work is dealt out to threads: the numbers that the planner and the kernels must agree on.
#pragma once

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
constexpr int kTopBytes = 512;

constexpr int kBins = 256;
// A word of padding after every 8 bins and after every histogram spreads a warp over the banks.
constexpr int kHistogramWords = kBins + kBins / 8 + 1;
constexpr int kMaxTilePools = 32;
// A radix tile of several groups is at most this wide.
constexpr int kMaxSharedTileCols = 512;

// How far the radix selection of one pool has come.
struct RadixState {
  uint64_t prefix;  // the digits found
  int64_t rank;     // among the scores with that prefix; 0 if no score has the rank
};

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

// Where a radix block keeps what, as offsets into its shared memory. The states come first.
struct RadixLayout {
  int low, high;  // the words of the histograms; there are no high ones without weights
  int keys;       // the scores of the tile, if they are cached
};

CPFAST_INLINE RadixLayout radix_layout(int pools, bool weighted) {
  const int low = kMaxTilePools * sizeof(RadixState);
  const int bytes = (pools * kHistogramWords * 4 + kPieceBytes - 1) / kPieceBytes * kPieceBytes;
  return {low, low + bytes, low + (weighted ? 2 : 1) * bytes};
}

}  // namespace cpfast::cuda
