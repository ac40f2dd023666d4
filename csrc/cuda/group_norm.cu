// A warp sums one part of one channel. In a second launch, a warp combines a group's sums.
#include "core/group_norm.h"
#include "cuda/launch.cuh"
#include "cuda/operations.h"

namespace cpfast::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLoads = 16;  // that are in flight together

__device__ __forceinline__ int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
}

__device__ __forceinline__ GroupSums sum_over_warp(GroupSums sums) {
  for (int flip = 1; flip < kWarp; flip *= 2) {
    sums.values += __shfl_xor_sync(kAllLanes, sums.values, flip);
    sums.squares += __shfl_xor_sync(kAllLanes, sums.squares, flip);
  }
  return sums;
}

__global__ void __launch_bounds__(kWarps* kWarp)
    channel_sums_kernel(const GroupNormArgs args, const int run) {
  const int64_t item = warp_index(), slot = item / args.channels, row = slot / args.parts;
  if (row >= args.rows) return;
  const int64_t channel = item - slot * args.channels, first = (slot - row * args.parts) * run;
  const int lane = threadIdx.x % kWarp;
  const float* at = args.value + (row * args.width + channel) * args.points + first + lane;
  GroupSums sums;
#pragma unroll 1
  for (int left = lesser<int64_t>(run, args.points - first) - lane; left > 0;
       left -= kLoads * kWarp, at += kLoads * kWarp) {
    float values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) values[i] = i * kWarp < left ? __ldg(at + i * kWarp) : 0;
#pragma unroll
    for (const double x : values) sums.values += x, sums.squares = fma(x, x, sums.squares);
  }
  sums = sum_over_warp(sums);
  if (lane < 2)
    args.sums[(slot * 2 + lane) * args.width + channel] = lane ? sums.squares : sums.values;
}

__global__ void __launch_bounds__(kWarps* kWarp)
    group_norm_kernel(const GroupNormArgs args, const int size) {
  const int64_t row = warp_index() / args.groups, group = warp_index() - row * args.groups;
  if (row >= args.rows) return;
  const int lane = threadIdx.x % kWarp;
  GroupSums sums;
#pragma unroll 1
  for (int i = lane; i < size * args.parts; i += kWarp) {
    sums.add(args, row, i / size, group * size + i % size);
  }
  sum_over_warp(sums).write(args, row, group, size, lane, kWarp);
}

}  // namespace

void run(const GroupNormArgs& args, void* stream) {
  launch({"channel_sums", ceil_div(args.rows * args.parts * args.channels, kWarps), kWarps * kWarp},
         stream, channel_sums_kernel, args, static_cast<int>(ceil_div(args.points, args.parts)));
  launch({"group_norm", ceil_div(args.rows * args.groups, kWarps), kWarps * kWarp}, stream,
         group_norm_kernel, args, static_cast<int>(args.channels / args.groups));
}

}  // namespace cpfast::cuda
