// Chooses an algorithm and its launch from a problem's shape. It needs no device.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cuda/device.h"
#include "cuda/grid.h"

namespace cpfast::cuda {

enum class Operation {
  scores,
  select,
  select_pooled,
  keep_largest,
  reduce_groups,
  bounds,
  coverage,
  update_moments,
  gaussian_sums,
};

// A split algorithm cuts each tile into parts for separate teams, and merges their results.
enum class Algorithm { direct, split, top, top_split, bisect, window, window_split };

struct Problem {
  Operation operation;
  int64_t rows;
  int64_t cols;
  DType compute = DType::float64;
  int64_t depth = 1;  // how many of a column's or a pool's largest scores hold the answer
  int64_t group = 1;
  bool per_row = false;
  bool weighted = false;
  bool column_major = false;  // a column's values are adjacent in memory
};

struct Thresholds {
  // `select` takes a top kernel if each multiprocessor gets this many cells.
  int64_t top_cols_per_sm = 80;
  // Longer columns are quicker to sample than to bisect.
  int64_t bisect_max_rows = 2048;
  // A top block keeps 16 KiB of loads in flight, and a multiprocessor needs about 32.
  int64_t top_blocks_per_sm = 2;
  // Rows of a part for each score that it hands on, which bounds the traffic of the merge.
  int64_t top_rows_per_kept = 8;
  // A shorter part saves less than the second launch costs.
  int64_t top_part_rows = 128;
  // One block takes as long over a tile of this size as the launches of a split do.
  int64_t window_split_entries = 131072;
  // The narrowest tile, in bytes of a row.
  int64_t window_min_tile_bytes = 32;
  // A sample takes one entry in this many, as far as the store holds them.
  int64_t window_sample_step = 10;
  int64_t warps_per_sm = 32;
  int64_t coverage_part_rows = 32;
  int64_t gaussian_part_entries = 1024;
  // It fixes the order of a sum, so it must not follow the device or the number of rows.
  int64_t reduce_part_cols = 4096;
};

struct Tuning {
  Card card;
  // Ignored where the operation lacks it or it cannot serve the shape.
  std::string algorithm = "auto";
  Thresholds thresholds = {};
};

struct Plan {
  Algorithm algorithm;
  Grid grid;
  int threads = kBlock;
  int64_t workspace_bytes = 0;
  int64_t depth = 0;  // top: the scores that a column keeps
  // bisect and window
  int shared_bytes = 0;
  int slots = 0;            // for the columns or pools of a tile
  int store_patches = 0;    // for each thread
  int sample_patches = 0;   // the same; none if the store holds the whole tile
  bool transposed = false;  // the grid is that of the transposed source

  // Whether the slots share the block's one team.
  bool side_by_side() const { return slots > 1 && grid.lanes == threads; }
  int64_t blocks() const { return ceil_div(grid.teams(), threads / grid.lanes); }
};

Plan make_plan(const Problem& problem, const Tuning& tuning);

// One thread for each cell, in parts of `part_rows` rows.
Grid top_grid(int64_t rows, int64_t cols, int64_t part_rows);

Problem problem_of(const ScoresArgs& args);
Problem problem_of(const SelectArgs& args);
Problem problem_of(const SelectPooledArgs& args);
Problem problem_of(const KeepLargestArgs& args);
Problem problem_of(const ReduceGroupsArgs& args);
Problem problem_of(const BoundsArgs& args);
Problem problem_of(const CoverageArgs& args);
Problem problem_of(const UpdateMomentsArgs& args);
Problem problem_of(const GaussianSumsArgs& args);

const char* name_of(Algorithm algorithm);
// Those that can be forced; none if the operation has no choice.
std::vector<Algorithm> algorithms_of(Operation operation);
const std::map<std::string, Operation>& operations_by_name();
const std::map<std::string, int64_t Thresholds::*>& thresholds_by_name();

}  // namespace cpfast::cuda
