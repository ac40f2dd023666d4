// Up to a warp reduces each part of a group in one row. The planner sizes teams and parts from the
// group alone, which fixes the order of every sum.
#include "cuda/parts.h"
#include "cuda/source.cuh"

namespace cpfast::cuda {
namespace {

// Writes args.values and args.totals as [parts, rows, groups].
template <class C>
__global__ void __launch_bounds__(kSmallBlock, 3)
    reduce_groups_kernel(const ReduceGroupsArgs args, const Grid grid) {
  using L = OneLane<C>;
  const Team team = team_of(grid);
  const bool squares = args.reduction == Reduction::sum_of_squares;
  KeyOf<C> largest = missing_key<L>();
  double sum = 0, total = 0;
  for_each_patch<C>(grid, team, [&](const Patch<C>& patch) {
    const auto keys = keys_of(args.source, patch);
    for_each_entry<C>([&](int i, int j) {
      largest = greater(largest, keys(i, j));
      const bool observed = keys(i, j) != missing_key<L>();
      double weight = observed ? 1 : 0;
      if (observed && args.weights) weight = __ldg(args.weights + patch.col_of(i, j));
      const double score = observed && squares ? from_key<L>(keys(i, j)) : 0;
      sum += weight * (score * score);
      total += weight;
    });
  });
  // A lane that has observed nothing holds the missing key, which becomes NaN.
  double value = squares && largest != missing_key<L>() ? sum : from_key<L>(largest);
  value = combine_lanes(value, grid.lanes, ReduceObserved{args.reduction});
  total = combine_lanes(total, grid.lanes, Sum{});
  if (!team.exists || team.lane != 0) return;
  args.values[team.part * grid.tiles() + team.tile] = value;
  args.totals[team.part * grid.tiles() + team.tile] = total;
}

}  // namespace

void run(const ReduceGroupsArgs& args, const Job& job) {
  const Grid& grid = job.plan.grid;
  const bool split = job.plan.algorithm == Algorithm::split;
  ReduceGroupsArgs by_part = args;
  if (split) {
    by_part.values = static_cast<double*>(job.workspace);
    by_part.totals = by_part.values + grid.teams();
  }
  visit_compute(args.source.compute, [&](auto zero) {
    launch(launch_of("reduce_groups", job.plan), job.stream, reduce_groups_kernel<decltype(zero)>,
           by_part, grid);
  });
  if (!split) return;
  reduce_parts(by_part.values, grid.parts(), grid.tiles(), {args.reduction}, args.values,
               job.stream);
  sum_parts(by_part.totals, grid.parts(), grid.tiles(), args.totals, job.stream);
}

}  // namespace cpfast::cuda
