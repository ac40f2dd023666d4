// A warp sums each part of a group. The terms cost far more than the loads, so patches are small.
#include "core/gaussian.h"
#include "cuda/parts.h"
#include "cuda/patch.cuh"

namespace cpfast::cuda {
namespace {

using Histograms = unsigned[kBlock / kWarp][kMaxEdges + 1];

// Returns the number of invalid entries.
CPFAST_DEVICE int add_patch(const GaussianSumsArgs& args, const Patch<double, 1>& patch,
                            double* sums, unsigned* histogram) {
  const auto mean_bits = fetch(args.mean, patch), std_bits = fetch(args.std, patch);
  const auto truths = widen_truth(args.truth, fetch(args.truth, patch), args.mask,
                                  fetch_mask(args.mask, patch), patch);
  const auto means = widen<double>(args.mean, mean_bits), stds = widen<double>(args.std, std_bits);
  int invalid = 0;
  for_each_entry<double, 1>([&](int i, int j) {
    const double mean = means(i, j), std = stds(i, j), truth = truths(i, j);
    if (gaussian_valid(mean, std, truth)) {
      const int bin =
          add_gaussian_terms(mean, std, truth, args.edges, args.edge_count, args.table, sums);
      atomicAdd(histogram + bin, 1u);
    } else {
      invalid += truth == truth;
    }
  });
  return invalid;
}

// Writes args.sums with a leading axis of parts, and adds to args.counts and args.invalid.
__global__ void __launch_bounds__(kBlock)
    gaussian_kernel(const GaussianSumsArgs args, const Grid grid) {
  const Team team = team_of(grid);
  const int bins = args.edge_count + 1;
  unsigned* const histogram = shared_memory<Histograms>()[threadIdx.x / kWarp];
  for (int bin = team.lane; bin < bins; bin += kWarp) histogram[bin] = 0;
  __syncthreads();
  double sums[kGaussianSums] = {};
  Count invalid = 0;
  for_each_patch<double, 1>(grid, team, [&](const Patch<double, 1>& patch) {
    invalid += add_patch(args, patch, sums, histogram);
  });
  __syncthreads();
  if (!team.exists) return;
  Count* const counts = reinterpret_cast<Count*>(args.counts) + team.tile * bins;
  for (int bin = team.lane; bin < bins; bin += kWarp) {
    if (histogram[bin]) atomicAdd(counts + bin, Count{histogram[bin]});
  }
  if (invalid) atomicAdd(reinterpret_cast<Count*>(args.invalid) + team.tile, invalid);
#pragma unroll
  for (int i = 0; i < kGaussianSums; ++i) {
    const double sum = combine_lanes(sums[i], kWarp, Sum{});
    if (team.lane == 0) args.sums[(team.part * grid.tiles() + team.tile) * kGaussianSums + i] = sum;
  }
}

}  // namespace

void run(const GaussianSumsArgs& args, const Job& job) {
  const Grid& grid = job.plan.grid;
  const bool split = job.plan.algorithm == Algorithm::split;
  GaussianSumsArgs by_part = args;
  if (split) by_part.sums = static_cast<double*>(job.workspace);
  clear(args.counts, grid.tiles() * (args.edge_count + 1), job.stream);
  clear(args.invalid, grid.tiles(), job.stream);
  launch(launch_of("gaussian_sums", job.plan, sizeof(Histograms)), job.stream, gaussian_kernel,
         by_part, grid);
  if (split) {
    sum_parts(by_part.sums, grid.parts(), grid.tiles() * kGaussianSums, args.sums, job.stream);
  }
}

}  // namespace cpfast::cuda
