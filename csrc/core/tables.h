// The arguments of the operations that make and use sorted columns. The rules of args.h apply.
#pragma once

#include "core/args.h"

namespace cpfast {

// Sorts each column, of fewer than 2^24 rows. With null `ranks`, the values are all its observed
// scores, ascending and then NaN. Otherwise they are the order statistics of SelectArgs.
struct SortArgs {
  Source source;
  int64_t rank_count;  // the source's rows, if `ranks` is null
  const Rank* ranks;
  void* values;     // [rank_count, cols] of the compute type
  int64_t* counts;  // [cols], the observed scores
};

// A column's first `count` entries ascend, and may be infinite. The others may be anything.
struct Table {
  int64_t rows;           // fewer than 2^24
  const void* entries;    // [rows, cols] of the compute type
  const int64_t* counts;  // [cols]
};

// Counts the entries of its column's table that lie below each score, and those that are at most
// the score. Both are -1 where it is not observed.
struct LookUpArgs {
  Source source;
  Table table;
  int32_t* below;  // [rows, cols]
  int32_t* through;
};

constexpr int kCrpsPartStep = 32;
constexpr int kMaxCrpsPart = 1024;

// Sums the CRPS of the equally likely members clamp(pred + |scale| * entry, low, high) against
// each observed truth; see core/crps.h. Terms are of the compute type. A column with no entries
// adds nothing, and neither does one of weight 0 to `by_sample`.
struct CrpsArgs {
  Source source;  // of the score `above`
  Table table;
  double low;  // infinite for no limit
  double high;
  const double* cell_weights;  // [cols] or null for ones; weighs `by_sample` only
  int64_t part_cols;           // a multiple of kCrpsPartStep, up to kMaxCrpsPart
  double* by_cell;             // [cols]
  double* by_sample;           // [ceil(cols / part_cols), rows]
};

}  // namespace cpfast
