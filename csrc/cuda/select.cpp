#include "core/elements.h"
#include "cuda/radix.h"
#include "cuda/top.h"

namespace cpfast::cuda {

void run(const SelectArgs& args, const Job& job) {
  const Plan& plan = job.plan;
  if (plan.algorithm == Algorithm::top || plan.algorithm == Algorithm::top_split) {
    return select_top(args, job);
  }
  // A column is a pool of one cell in all rows, or one whole row of the transpose.
  RadixArgs radix{};
  radix.pooled.source = plan.transposed ? transposed(args.source) : args.source;
  radix.pooled.group = plan.transposed ? args.source.rows : 1;
  radix.pooled.per_row = plan.transposed;
  radix.pooled.values = args.values;
  radix.pooled.totals = args.counts;
  radix.rank_count = args.rank_count;
  for (int i = 0; i < args.rank_count; ++i) radix.ranks[i] = args.ranks[i];
  select_radix(radix, job);
}

}  // namespace cpfast::cuda
