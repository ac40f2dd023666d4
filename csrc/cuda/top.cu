// The largest scores of each column, kept in registers.
#include "core/rank.h"
#include "cuda/top.cuh"

namespace cpfast::cuda {
namespace {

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

// With ranks, `values` and `counts` are those of SelectArgs. With none, they are each part's list
// and count: [parts, depth, cols] and [parts, cols].
struct TopArgs {
  Candidates candidates;
  int depth;
  int rank_count;
  Rank ranks[kMaxRanks];
  void* values;
  int64_t* counts;
};

// Blocks that a multiprocessor must hold at once, which caps a thread at 128, 168 or 255 registers.
constexpr int resident_blocks(size_t kept_bytes) {
  return kept_bytes <= 64 ? 4 : kept_bytes <= 256 ? 3 : 2;
}

template <class C, int capacity>
__global__ void __launch_bounds__(kTopBlock, resident_blocks(capacity * sizeof(C)))
    top_kernel(const __grid_constant__ TopArgs args, const Grid grid) {
  const Team team = block_team_of(grid);
  InRegisters<C, capacity> keeper;
  const int64_t streamed = stream_largest<C>(args.candidates.source, team, keeper);
  const int64_t cols = grid.cols.size, col = team.cols.begin + threadIdx.x;
  if (col >= cols) return;
  const int64_t count = observed_in(args.candidates, col, streamed);
  args.counts[team.part * cols + col] = count;
  C* const values = static_cast<C*>(args.values) + team.part * args.depth * cols + col;
  if (args.rank_count == 0) {
#pragma unroll
    for (int i = 0; i < capacity; ++i) {
      if (i < args.depth) values[i * cols] = from_key<OneLane<C>>(keeper.kept[i]);
    }
  }
#pragma unroll 1
  for (int i = 0; i < args.rank_count; ++i) {
    const int64_t above = count - rank_among(args.ranks[i], count);
    values[i * cols] =
        count == 0 || above < 0 ? unreachable_value<C>(count) : keeper.at(static_cast<int>(above));
  }
}

// Launches the smallest kernel that holds args.depth scores.
template <class C, int capacity = 8>
void launch_top(const TopArgs& args, const Grid& grid, void* stream) {
  if constexpr (capacity * sizeof(C) < kTopBytes) {
    if (args.depth > capacity) return launch_top<C, 2 * capacity>(args, grid, stream);
  }
  using Shared = TopShared<C, InRegisters<C, capacity>::sorted>;
  launch({"top", grid.teams(), kTopBlock, sizeof(Shared)}, stream, top_kernel<C, capacity>, args,
         grid);
}

void run_top(const TopArgs& args, const Grid& grid, void* stream) {
  visit_compute(args.candidates.source.compute,
                [&](auto zero) { launch_top<decltype(zero)>(args, grid, stream); });
}

}  // namespace

Candidates shortlist(const Source& source, const Job& job) {
  const Candidates all{source, nullptr, 0};
  if (job.plan.algorithm == Algorithm::top) return all;
  const int64_t parts = job.plan.grid.parts(), cols = source.cols;
  const int depth = static_cast<int>(job.plan.depth);
  int64_t* const counts = static_cast<int64_t*>(job.workspace);
  void* const lists = counts + parts * cols;
  run_top({all, depth, 0, {}, lists, counts}, job.plan.grid, job.stream);
  const Matrix listed{lists, source.compute, cols, 1};
  return {
      {parts * depth, cols, source.compute, Score::value, listed, {}, {}, {}, {}}, counts, parts};
}

void select_top(const SelectArgs& args, const Job& job) {
  const int depth = static_cast<int>(job.plan.depth);
  TopArgs top{shortlist(args.source, job), depth, args.rank_count, {}, args.values, args.counts};
  for (int i = 0; i < args.rank_count; ++i) top.ranks[i] = args.ranks[i];
  const Source& source = top.candidates.source;
  run_top(top, top_grid(source.rows, source.cols, source.rows), job.stream);
}

}  // namespace cpfast::cuda
