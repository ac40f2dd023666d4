// Radix selection, from the most significant byte down. For each digit, count the scores that
// share the digits found so far, and pick the bin in which the rank falls.
#include "core/rank.h"
#include "cuda/parts.h"
#include "cuda/radix_tile.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kLaneBins = kBins / kWarp;

// Starts a pool's search, or ends it if no score has the rank.
template <class C>
CPFAST_DEVICE RadixState first_state(const RadixArgs& args, int which, int64_t pool, int64_t total,
                                     C* value) {
  const SelectPooledArgs& pooled = args.pooled;
  pooled.totals[pool] = total;
  const int64_t rank = pooled.ranks ? pooled.ranks[pool] : rank_among(args.ranks[which], total);
  if (total > 0 && rank <= total) return {0, rank};
  *value = unreachable_value<C>(total);
  return {0, 0};
}

// A warp picks one digit of rank number `which` of a pool; take(bin) empties its histogram. Only
// lane 0 touches `state` and the outputs.
template <class C, class Take>
CPFAST_DEVICE void pick_digit(const RadixArgs& args, int which, int64_t pool, int64_t pools,
                              int shift, RadixState& state, Take take) {
  const int lane = threadIdx.x % kWarp;
  C* const value = static_cast<C*>(args.pooled.values) + which * pools + pool;
  int64_t weights[kLaneBins], own = 0;
#pragma unroll
  for (int i = 0; i < kLaneBins; ++i) own += weights[i] = take(lane * kLaneBins + i);
  const int64_t through = running_sum(own, lane);
  if (shift == kFirstShift<C>) {
    const int64_t total = __shfl_sync(kAllLanes, through, kWarp - 1);
    if (lane == 0) state = first_state(args, which, pool, total, value);
  }
  const int64_t rank = __shfl_sync(kAllLanes, lane == 0 ? state.rank : 0, 0);
  if (rank == 0) return;
  int64_t rest = rank - (through - own);
  int bin = 0;
#pragma unroll
  for (int i = 0; i < kLaneBins - 1; ++i) {
    if (bin != i || rest <= weights[i]) continue;
    rest -= weights[i];
    ++bin;
  }
  const int holder = __ffs(__ballot_sync(kAllLanes, through >= rank)) - 1;
  bin = holder * kLaneBins + __shfl_sync(kAllLanes, bin, holder);
  rest = __shfl_sync(kAllLanes, rest, holder);
  if (lane != 0) return;
  state = {state.prefix | static_cast<uint64_t>(bin) << shift, rest};
  if (shift == 0) *value = from_key<OneLane<C>>(static_cast<KeyOf<C>>(state.prefix ^ kSignBit<C>));
}

// One block finds every digit of every rank of its tile.
template <class C>
__global__ void __launch_bounds__(kBlock, 2)
    radix_kernel(const __grid_constant__ RadixArgs args, const __grid_constant__ RadixShape shape) {
  const RadixTile<C> tile(args.pooled, shape);
  if (threadIdx.x < kMaxTilePools) tile.state(threadIdx.x) = {};
#pragma unroll 1
  for (int which = 0; which < args.rank_count; ++which) {
#pragma unroll 1
    for (int shift = kFirstShift<C>; shift >= 0; shift -= 8) {
      __syncthreads();
      tile.count(shift, which > 0 || shift < kFirstShift<C>);
      __syncthreads();
#pragma unroll 1
      for (int slot = threadIdx.x / kWarp; slot < shape.tile_pools; slot += kBlock / kWarp) {
        const int64_t pool = tile.pool(slot);
        if (pool < 0) continue;
        pick_digit<C>(args, which, pool, shape.pools, shift, tile.state(slot),
                      [&](int bin) { return tile.take(slot, bin); });
      }
    }
  }
}

// The workspace of a split selection.
struct Progress {
  Count* histograms;   // [pools, kBins], empty between digits
  RadixState* states;  // [pools]
};

template <class C>
__global__ void __launch_bounds__(kBlock, 2)
    radix_count_kernel(const __grid_constant__ SelectPooledArgs args,
                       const __grid_constant__ RadixShape shape, Progress progress, int shift) {
  static_assert(kBlock == kBins, "each thread passes on one bin");
  const RadixTile<C> tile(args, shape);
  const int thread = threadIdx.x;
  if (thread < shape.tile_pools && tile.pool(thread) >= 0) {
    tile.state(thread) = progress.states[tile.pool(thread)];
  }
  __syncthreads();
  tile.count(shift, false);
  __syncthreads();
#pragma unroll 1
  for (int slot = 0; slot < shape.tile_pools; ++slot) {
    const Count weight = tile.take(slot, thread);
    if (weight) atomicAdd(progress.histograms + tile.pool(slot) * kBins + thread, weight);
  }
}

template <class C>
__global__ void __launch_bounds__(kWarp)
    radix_pick_kernel(const __grid_constant__ RadixArgs args, Progress progress, int which,
                      int shift) {
  const int64_t pool = blockIdx.x;
  Count* const histogram = progress.histograms + pool * kBins;
  pick_digit<C>(args, which, pool, gridDim.x, shift, progress.states[pool], [&](int bin) {
    const int64_t weight = histogram[bin];
    histogram[bin] = 0;
    return weight;
  });
}

RadixShape shape_of(const SelectPooledArgs& args, const Plan& plan) {
  const int64_t groups = args.source.cols / args.group;
  const int tile_groups = static_cast<int>(plan.grid.cols.tile / args.group);
  return {plan.grid,
          groups,
          groups * (args.per_row ? args.source.rows : 1),
          tile_groups,
          plan.tile_pools,
          tile_groups == 1 ? 0 : static_cast<unsigned>(ceil_div(1 << 20, args.group)),
          args.cell_weights || args.row_weights,
          plan.cached};
}

template <class C>
void launch_radix(const RadixArgs& args, const Job& job) {
  const RadixShape shape = shape_of(args.pooled, job.plan);
  const Launch tiles = launch_of("radix", job.plan, job.plan.shared_bytes);
  if (job.plan.algorithm == Algorithm::radix) {
    return launch(tiles, job.stream, radix_kernel<C>, args, shape);
  }
  Count* const histograms = static_cast<Count*>(job.workspace);
  const Progress progress{histograms,
                          reinterpret_cast<RadixState*>(histograms + shape.pools * kBins)};
  clear(job.workspace, job.plan.workspace_bytes / 8, job.stream);
  for (int which = 0; which < args.rank_count; ++which) {
    for (int shift = kFirstShift<C>; shift >= 0; shift -= 8) {
      launch(tiles, job.stream, radix_count_kernel<C>, args.pooled, shape, progress, shift);
      launch({"radix_pick", shape.pools, kWarp}, job.stream, radix_pick_kernel<C>, args, progress,
             which, shift);
    }
  }
}

}  // namespace

void select_radix(const RadixArgs& args, const Job& job) {
  visit_compute(args.pooled.source.compute,
                [&](auto zero) { launch_radix<decltype(zero)>(args, job); });
}

}  // namespace cpfast::cuda
