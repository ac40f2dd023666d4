// The memory that the operations on sorted columns may touch.
#pragma once

#include "buffers.h"
#include "core/tables.h"

namespace cpfast::emulated {

inline void declare(const SortArgs& args) {
  input(args.ranks, args.rank_count * sizeof(Rank));
  output(args.values, args.rank_count * declare(args.source));
  output(args.counts, 8 * args.source.cols);
}

inline void declare(const Source& source, const Table& table) {
  input(table.entries, table.rows * declare(source));
  input(table.counts, 8 * source.cols);
}

inline void declare(const LookUpArgs& args) {
  declare(args.source, args.table);
  output(args.below, 4 * args.source.rows * args.source.cols);
  output(args.through, 4 * args.source.rows * args.source.cols);
}

inline void declare(const CrpsArgs& args) {
  const Source& source = args.source;
  declare(source, args.table);
  input(args.cell_weights, 8 * source.cols);
  output(args.by_cell, 8 * source.cols);
  output(args.by_sample, 8 * ceil_div(source.cols, args.part_cols) * source.rows);
}

}  // namespace cpfast::emulated
