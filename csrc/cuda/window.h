// Selection of any rank, by narrowing a window of scores around it.
#pragma once

#include "cuda/operations.h"

namespace cpfast::cuda {

// Several ranks of each pool, in place of pooled.rank. Then pooled.values is [rank_count, pools].
struct WindowArgs {
  SelectPooledArgs pooled;
  int rank_count;
  Rank ranks[kMaxRanks];
};

// Where the patches of a tile's sample lie. Each starts at one of `rows` by `cols` places, counted
// in rows and in pieces, and its pieces are a quarter of the pool apart.
struct Sample {
  int patches;  // for each thread
  unsigned rows, cols;
  int row_step, col_step;
  float rate;     // the share of a pool's entries that is drawn
  float size;     // their number
  float cluster;  // how many of them are neighbours, which may be as alike as one
};

// What the kernels need of the plan, with the divisions done.
struct WindowShape {
  Grid grid;
  int64_t groups, pools;
  int slots;  // a power of two; each holds one pool of the tile, or none at an edge
  bool side_by_side;
  // (col * this) >> 16 is a column's group within a tile of several; exact up to kMaxTileCols.
  unsigned group_reciprocal;
  int patches;  // that the store holds for each thread
  Sample sample;
  bool lean;  // the source is_lean, and tiles hold whole pieces
};

void select_window(const WindowArgs& args, const Job& job);

}  // namespace cpfast::cuda
