#include "cuda/source.cuh"

namespace cpfast::cuda {
namespace {

template <class C>
__global__ void __launch_bounds__(kSmallBlock, 3)
    scores_kernel(const ScoresArgs args, const Grid grid) {
  for_each_patch<C>(grid, block_team_of(grid), [&](const Patch<C>& patch) {
    const auto keys = keys_of(args.source, patch);
    Values<C> scores;
    for_each_entry<C>([&](int i, int j) { scores(i, j) = from_key<OneLane<C>>(keys(i, j)); });
    store(args.scores, args.source.cols, patch, scores);
  });
}

}  // namespace

void run(const ScoresArgs& args, const Job& job) {
  visit_compute(args.source.compute, [&](auto zero) {
    launch(launch_of("scores", job.plan), job.stream, scores_kernel<decltype(zero)>, args,
           job.plan.grid);
  });
}

}  // namespace cpfast::cuda
