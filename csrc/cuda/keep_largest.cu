#include "cuda/top.cuh"

namespace cpfast::cuda {
namespace {

// A column of KeepLargestArgs::kept, of any depth. Sorted scores sink through it a chunk at a time.
template <class C>
class InMemory {
  using L = OneLane<C>;

 public:
  static constexpr int sorted = kMaxSorted<C>;

  // A thread past the last column queues nothing, and so never touches `kept`. With `floors`,
  // the list must be empty, and takes only greater scores.
  CPFAST_DEVICE InMemory(const KeepLargestArgs& args, C* kept, const C* floors, int64_t col)
      : kept_(kept),
        cols_(args.source.cols),
        depth_(args.depth),
        least_(col >= cols_ ? Limits<C>::key_max
               : floors     ? value_key<L>(floors[col])
                            : key_at(depth_ - 1)) {}

  CPFAST_DEVICE KeyOf<C> least() const { return least_; }

  CPFAST_DEVICE void merge(const KeyOf<C>* keys) {
    if (keys[0] <= least_) return;
    KeyOf<C> both[2 * sorted];
#pragma unroll
    for (int i = 0; i < sorted; ++i) both[sorted + i] = keys[i];
#pragma unroll 1
    for (int64_t first = 0; first < depth_ && both[sorted] != missing_key<L>(); first += sorted) {
      const int held = static_cast<int>(lesser<int64_t>(depth_ - first, sorted));
#pragma unroll
      for (int i = 0; i < sorted; ++i) both[i] = i < held ? key_at(first + i) : missing_key<L>();
      if (both[sorted] <= both[sorted - 1]) continue;
      merge_halves<2 * sorted>(both);
#pragma unroll
      for (int i = 0; i < sorted; ++i) {
        if (i < held) kept_[(first + i) * cols_] = from_key<L>(both[i]);
      }
    }
    least_ = greater(least_, key_at(depth_ - 1));
  }

 private:
  CPFAST_DEVICE KeyOf<C> key_at(int64_t index) const { return value_key<L>(kept_[index * cols_]); }

  C* const kept_;
  const int64_t cols_, depth_;
  KeyOf<C> least_;
};

// A split has two stages. In the first, each part fills a list and a count of its own, which are
// [parts, depth, cols] and [parts, cols]. The second takes those lists as its source.
struct KeepStage {
  const void* floors;     // in the first: [cols], the least scores that were kept before
  const int64_t* counts;  // of the parts that the source stands for, or null
  int64_t parts;
};

template <class C>
__global__ void __launch_bounds__(kTopBlock, 2)
    keep_largest_kernel(const KeepLargestArgs args, const KeepStage stage, const Grid grid) {
  const Team team = block_team_of(grid);
  const int64_t cols = grid.cols.size, col = team.cols.begin + threadIdx.x;
  C* const kept = static_cast<C*>(args.kept) + team.part * args.depth * cols + col;
  if (stage.floors && col < cols) {
    for (int64_t i = 0; i < args.depth; ++i) kept[i * cols] = not_a_number<OneLane<C>>();
  }
  InMemory<C> keeper(args, kept, static_cast<const C*>(stage.floors), col);
  const int64_t streamed = stream_largest<C, AnyReader<C>>(args.source, team, keeper);
  if (col >= cols) return;
  int64_t observed = stage.counts ? 0 : streamed;
  for (int64_t part = 0; part < stage.parts; ++part) observed += stage.counts[part * cols + col];
  int64_t& count = args.counts[team.part * cols + col];
  count = observed + (stage.floors ? 0 : count);
}

void run_stage(const KeepLargestArgs& args, const KeepStage& stage, const Grid& grid,
               void* stream) {
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    launch({"keep_largest", grid.teams(), kTopBlock, sizeof(TopShared<C, InMemory<C>::sorted>)},
           stream, keep_largest_kernel<C>, args, stage, grid);
  });
}

}  // namespace

void run(const KeepLargestArgs& args, const Job& job) {
  const Grid& grid = job.plan.grid;
  if (job.plan.algorithm == Algorithm::top) return run_stage(args, {}, grid, job.stream);
  const int64_t parts = grid.parts(), rows = parts * args.depth, cols = args.source.cols;
  int64_t* const counts = static_cast<int64_t*>(job.workspace);
  void* const lists = counts + parts * cols;
  const DType compute = args.source.compute;
  const void* const floors = address_of({args.kept, compute, cols, 1}, args.depth - 1, 0);
  run_stage({args.source, args.depth, lists, counts}, {floors, nullptr, 0}, grid, job.stream);
  const Source listed{rows, cols, compute, Score::value, {lists, compute, cols, 1}, {}, {}, {}, {}};
  run_stage({listed, args.depth, args.kept, args.counts}, {nullptr, counts, parts},
            top_grid(rows, cols, rows), job.stream);
}

}  // namespace cpfast::cuda
