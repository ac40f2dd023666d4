#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

void select(const SelectArgs& args, cpu::Algorithm algorithm, int threads) {
  const Source& source = args.source;
  const int useful = threads_for(source.rows * source.cols, threads);
  if (algorithm == cpu::Algorithm::network) return select_by_network(args, useful);
  if (algorithm == cpu::Algorithm::bytes) return select_by_bytes(args, useful);
  if (algorithm == cpu::Algorithm::bisect) return select_by_bisection(args, 0, source.cols, useful);
  SelectPooledArgs columns{};
  columns.source = transposed(source);
  columns.group = source.rows;
  columns.per_row = true;
  columns.totals = args.counts;
  for (int i = 0; i < args.rank_count; ++i) {
    columns.rank = args.ranks[i];
    columns.values =
        static_cast<char*>(args.values) + i * source.cols * element_size(source.compute);
    select_pooled(columns, algorithm, threads);
  }
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
