// Finding a team's share of a grid, and combining what its lanes hold.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/operations.h"

#define CPFAST_DEVICE __device__ __forceinline__

namespace cpfast::cuda {

using Count = unsigned long long;  // CUDA's 64-bit atomics take no other type.

struct Span {
  int64_t tile, part;
  int64_t origin;      // of the tile
  int64_t begin, end;  // of the part
};

template <class Index>
CPFAST_DEVICE Span span_of(const Axis& axis, Index index) {
  const Index parts = static_cast<Index>(axis.parts);
  const Index tile = parts == 1 ? index : index / parts;
  const Index part = index - tile * parts;
  const int64_t origin = tile * axis.tile;
  const int64_t begin = origin + part * axis.part;
  const int64_t end = lesser(lesser(begin + axis.part, origin + axis.tile), axis.size);
  return {tile, part, origin, begin, end};
}

struct Team {
  Span rows, cols;
  int64_t tile, part;
  int lane;
  bool exists;  // The last block may have teams to spare. Their rows are empty.
};

// Teams are numbered in memory order, so that neighbours read neighbouring addresses.
template <class Index>
CPFAST_DEVICE Team team_at(const Grid& grid, Index index, int lane) {
  const Index across = static_cast<Index>(grid.cols.tiles * grid.cols.parts);
  const Span rows = span_of<Index>(grid.rows, index / across);
  const Span cols = span_of<Index>(grid.cols, index % across);
  return {rows,
          cols,
          rows.tile * grid.cols.tiles + cols.tile,
          rows.part * grid.cols.parts + cols.part,
          lane,
          rows.tile < grid.rows.tiles};
}

CPFAST_DEVICE Team team_of(const Grid& grid) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  return team_at(grid, thread >> (__ffs(grid.lanes) - 1), threadIdx.x & (grid.lanes - 1));
}

// The same where a team is a block, in fewer instructions and registers.
CPFAST_DEVICE Team block_team_of(const Grid& grid) {
  return team_at(grid, blockIdx.x, threadIdx.x);
}

struct Sum {
  template <class T>
  CPFAST_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// One instruction for a count, where the compiler would add and then choose.
template <class T>
CPFAST_DEVICE void add_if(bool condition, T& sum, T term) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p add.u32 %0, %0, %2; }"
        : "+r"(sum)
        : "r"(unsigned{condition}), "r"(term));
    return;
  }
#endif
  if (condition) sum += term;
}

// Combines each run of `lanes` lanes in a fixed order. The whole warp must call it.
template <class T, class Combine>
CPFAST_DEVICE T combine_lanes(T value, int lanes, Combine combine) {
#pragma unroll
  for (int flip = 1; flip < kWarp; flip *= 2) {
    if (flip >= lanes) break;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, flip));
  }
  return value;
}

// The sum of `value` over this lane and the `reach` lanes before it. The lanes must fall into
// runs, with `reach` counting up from 0 in each, of at most `longest`. The whole warp must call it.
template <int longest = kWarp, class T>
CPFAST_DEVICE T running_sum(T value, int reach) {
#pragma unroll
  for (int distance = 1; distance < longest; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (distance <= reach) value += before;
  }
  return value;
}

inline Launch launch_of(const char* name, const Plan& plan, size_t shared_bytes = 0) {
  return {name, plan.blocks(), plan.threads, shared_bytes};
}

// Calls visit(float{}) or visit(double{}).
template <class Visit>
void visit_compute(DType compute, Visit visit) {
  if (compute == DType::float32) return visit(float{});
  visit(double{});
}

}  // namespace cpfast::cuda
