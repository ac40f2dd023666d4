// The arguments of every operation, and with them its contract. All back ends take the same ones.
//
// Input is validated in Python, so kernels assume that shapes agree and are not empty. Outputs
// are contiguous, and uninitialised unless marked "in and out". Sizes and strides count elements.
// This header holds data only: an inline function here would be shared between instruction sets.
#pragma once

#include <cstdint>

namespace cpfast {

enum class DType : int { float32, float64, float16, bfloat16, boolean };

// A read-only operand with any strides, zero included. A null `data` means that it is absent.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t row_stride;
  int64_t col_stride;
};

enum class Score : int {
  value,     // the truth itself; there is no prediction and no scale
  absolute,  // |pred - truth|
  above,     // truth - pred
  below,     // pred - truth
  interval,  // max(pred - truth, truth - upper)
};

// Scores that are computed as they are read; see core/score.h. A row is a sample and a column a
// cell. An entry is observed unless its truth is NaN or its mask is false.
struct Source {
  int64_t rows;
  int64_t cols;
  DType compute;  // float32 or float64, at least as wide as every operand
  Score score;
  Matrix truth;
  Matrix pred;
  Matrix upper;
  Matrix scale;
  Matrix mask;
};

// The rank among `count` observed values: base + ceil((count + extra) * numerator / denominator),
// counted from 1, with 0 <= numerator <= denominator. It is at least 1 whenever count is.
struct Rank {
  int64_t base;
  int64_t extra;
  int64_t numerator;
  int64_t denominator;
};

struct ScoresArgs {
  Source source;
  void* scores;  // [rows, cols] of the compute type; NaN where not observed
};

constexpr int kMaxRanks = 8;

// Order statistics of each column's observed scores. A value is NaN where the column has none,
// and otherwise +inf where the rank exceeds their count.
struct SelectArgs {
  Source source;
  int rank_count;
  Rank ranks[kMaxRanks];
  void* values;     // [rank_count, cols] of the compute type
  int64_t* counts;  // [cols], the observed scores
};

// One order statistic of each pool. Columns form consecutive groups of `group`; a pool is a group
// in one row if `per_row` (pools are then ordered [rows, groups]), or in all rows if not.
// A score weighs cell_weights[col] * row_weights[row, group], both positive, and 1 where null.
// The value is the smallest score at which the cumulative weight reaches the rank, with NaN and
// +inf as in SelectArgs. A pool's total weight is below 2^62.
struct SelectPooledArgs {
  Source source;
  int64_t group;
  bool per_row;
  Rank rank;                    // applied to the pool's total observed weight
  const int64_t* ranks;         // [pools], each at least 1; replaces `rank` unless null
  const int64_t* cell_weights;  // [cols] or null
  const int64_t* row_weights;   // [rows, groups] or null
  void* values;                 // [pools] of the compute type
  int64_t* totals;              // [pools], the observed weight
};

constexpr int kKeepBlock = 8;

// Folds more rows, fewer than 2^31, into each column's `depth` largest observed scores. The depth
// is a multiple of kKeepBlock.
struct KeepLargestArgs {
  Source source;
  int64_t depth;
  void* kept;       // in and out: [depth, cols] of the compute type, descending, then NaN
  int64_t* counts;  // in and out: [cols], grows by the observed scores
};

enum class Reduction : int { maximum, sum_of_squares };

// Reduces the observed scores of each group of `group` consecutive columns, in each row. A sum is
// of weight * score^2, in double, in an order that depends on `group` alone, so that a sample
// gives the same result in any batch.
struct ReduceGroupsArgs {
  Source source;
  int64_t group;
  Reduction reduction;
  const double* weights;  // [cols], positive where observed; null for ones
  double* values;         // [rows, groups]; NaN where the group has no observation
  double* totals;         // [rows, groups], the observed weight
};

// Intervals that are computed as they are read; see core/bounds.h. With null radii, `pred` and
// `upper` are the bounds themselves. Otherwise an absent `upper` means `pred`.
struct Intervals {
  int64_t rows;
  int64_t cols;
  DType compute;
  Matrix pred;
  Matrix upper;
  Matrix scale;
  const void* radius_below;  // [cols] of the compute type
  const void* radius_above;  // the same; may be the same pointer
};

struct BoundsArgs {
  Intervals intervals;  // with radii
  void* lower;          // [rows, cols] of the compute type
  void* upper;
};

// Counts the truths that lie within their closed intervals, for fewer than 2^31 rows. An entry is
// observed as in Source, and only where radius_above is not NaN. It has failed where it is
// observed and a bound is NaN.
struct CoverageArgs {
  Intervals intervals;
  Matrix truth;
  Matrix mask;
  int64_t group;
  const int64_t* cell_weights;  // [cols] or null for ones; weighs `by_group` only
  int32_t* by_cell;             // [3, cols]: covered, observed, failed
  double* widths;               // [cols], the sum of interval_width over observed entries
  int64_t* by_group;            // [2, rows, groups]: covered weight, observed weight
};

// Folds the rows, in order, into a running mean and sum of squared deviations; see core/moments.h.
struct UpdateMomentsArgs {
  int64_t rows;
  int64_t cols;
  Matrix values;
  int64_t seen;     // rows folded in before
  double* mean;     // in and out: [cols]
  double* squares;  // in and out: [cols]
};

constexpr int kMaxEdges = 255;
constexpr int kGaussianSums = 6;

// Sums the terms of core/gaussian.h over the observed entries of each group of columns, in all
// rows and in double. An entry that is not gaussian_valid is only counted in `invalid`.
struct GaussianSumsArgs {
  int64_t rows;
  int64_t cols;
  Matrix mean;
  Matrix std;
  Matrix truth;
  Matrix mask;
  int64_t group;
  int edge_count;
  const double* edges;  // [edge_count], ascending
  const double* table;  // [edge_count + 1, 2]; if null, only counts are wanted and the sums are 0
  double* sums;         // [groups, kGaussianSums]
  int64_t* counts;      // [groups, edge_count + 1], the entries in each bin
  int64_t* invalid;     // [groups]
};

}  // namespace cpfast
