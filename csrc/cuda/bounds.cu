#include "cuda/intervals.cuh"

namespace cpfast::cuda {
namespace {

template <class C>
__global__ void __launch_bounds__(kSmallBlock, 3)
    bounds_kernel(const BoundsArgs args, const Grid grid) {
  const Intervals& intervals = args.intervals;
  for_each_patch<C>(grid, block_team_of(grid), [&](const Patch<C>& patch) {
    const Fetched<> pred = fetch(intervals.pred, patch);
    const Bounds<C> bounds = bounds_of(intervals, patch, pred, Radii<C, kPieces>(intervals, patch));
    store(args.lower, intervals.cols, patch, bounds.lower);
    store(args.upper, intervals.cols, patch, bounds.upper);
  });
}

}  // namespace

void run(const BoundsArgs& args, const Job& job) {
  visit_compute(args.intervals.compute, [&](auto zero) {
    launch(launch_of("bounds", job.plan), job.stream, bounds_kernel<decltype(zero)>, args,
           job.plan.grid);
  });
}

}  // namespace cpfast::cuda
