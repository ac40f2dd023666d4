// The largest scores of each column, kept in registers.
#pragma once

#include "core/rank.h"
#include "cuda/select.h"
#include "cuda/top.cuh"

namespace cpfast::cuda {

template <class C, int capacity>
struct InRegisters {
  static constexpr int sorted = capacity < kMaxSorted<C> ? capacity : kMaxSorted<C>;
  KeyOf<C> kept[capacity];

  CPFAST_DEVICE InRegisters() {
#pragma unroll
    for (int i = 0; i < capacity; ++i) kept[i] = missing_key<OneLane<C>>();
  }
  CPFAST_DEVICE KeyOf<C> least() const { return kept[capacity - 1]; }
  CPFAST_DEVICE void merge(const KeyOf<C>* keys) { keep_largest_of<capacity, sorted>(kept, keys); }

  // Indexing `kept` by a variable would move it out of registers.
  CPFAST_DEVICE C at(int index) const {
    KeyOf<C> key = 0;
#pragma unroll
    for (int i = 0; i < capacity; ++i) key |= i == index ? kept[i] : 0;
    return from_key<OneLane<C>>(key);
  }
};

// Three blocks to a multiprocessor leave a thread 168 registers.
template <class C, class Reader, int capacity>
__global__ void __launch_bounds__(kTopBlock, 3)
    top_kernel(const __grid_constant__ SelectArgs args, const Grid grid) {
  const Team team = block_team_of(grid);
  InRegisters<C, capacity> keeper;
  const int64_t count = stream_largest<C, Reader>(args.source, team, keeper);
  const int64_t cols = grid.cols.size, col = team.cols.begin + threadIdx.x;
  if (col >= cols) return;
  args.counts[col] = count;
  C* const values = static_cast<C*>(args.values) + col;
#pragma unroll 1
  for (int i = 0; i < args.rank_count; ++i) {
    const int64_t above = count - rank_among(args.ranks[i], count);
    values[i * cols] =
        count == 0 || above < 0 ? unreachable_value<C>(count) : keeper.at(static_cast<int>(above));
  }
}

// Launches the smallest kernel that holds the plan's depth.
template <class C, class Reader, int capacity = 8>
void launch_top(const SelectArgs& args, const Job& job) {
  if constexpr (capacity * sizeof(C) < kTopBytes) {
    if (job.plan.depth > capacity) return launch_top<C, Reader, 2 * capacity>(args, job);
  }
  using Shared = TopShared<C, InRegisters<C, capacity>::sorted>;
  launch(launch_of("top", job.plan, sizeof(Shared)), job.stream, top_kernel<C, Reader, capacity>,
         args, job.plan.grid);
}

}  // namespace cpfast::cuda
