#include "cuda/select.h"

#include "core/elements.h"
#include "cuda/window.h"

namespace cpfast::cuda {

void run(const SelectArgs& args, const Job& job) {
  const Plan& plan = job.plan;
  if (plan.algorithm == Algorithm::top) return select_top(args, job);
  if (plan.algorithm == Algorithm::bisect) return select_bisect(args, job);
  // A column is a pool of one cell in all rows, or one whole row of the transpose.
  WindowArgs window{};
  window.pooled.source = plan.transposed ? transposed(args.source) : args.source;
  window.pooled.group = plan.transposed ? args.source.rows : 1;
  window.pooled.per_row = plan.transposed;
  window.pooled.values = args.values;
  window.pooled.totals = args.counts;
  window.rank_count = args.rank_count;
  for (int i = 0; i < args.rank_count; ++i) window.ranks[i] = args.ranks[i];
  select_window(window, job);
}

void run(const SelectPooledArgs& args, const Job& job) {
  select_window({args, 1, {args.rank}}, job);
}

}  // namespace cpfast::cuda
