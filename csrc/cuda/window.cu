// A block stores a tile's keys in shared memory, and narrows each pool's window to one key by
// rounds of histograms over the store.
//
// If the keys do not all fit, a sample gives each pool a first window, and the store takes only the
// keys inside. Should a window miss its rank or overflow the store, the next round reads the input
// again. So the input is almost always read once, and at worst once more than a key has bytes.
#include "cuda/window_tile.cuh"

namespace cpfast::cuda {
namespace {

// What a split selection keeps between launches.
template <class C>
struct Progress {
  Tally<C, Count>* tallies;  // [tiles, slots]; null if there is no split
  char* stores;              // one for each block
  Stored* stored;            // the same
};

// Calls visit(goal, tally) in the warps that have a pool to search.
template <class Tile, class Visit>
CPFAST_DEVICE void for_each_search(const WindowArgs& args, const WindowShape& shape,
                                   const Tile& tile, int which, Visit visit) {
  const int slot = thread() / kSearchLanes;
  if (slot - slot % (kWarp / kSearchLanes) >= shape.slots) return;
  visit(Goal{args, shape, which, block(), slot, slot < shape.slots},
        tile.tally(lesser(slot, shape.slots - 1)));
}

// Rounds over a tile or its sample, until each window is as narrow as it is worth making it.
template <class C, bool weighted>
CPFAST_DEVICE void narrow(const WindowArgs& args, const WindowShape& shape,
                          const WindowTile<C, weighted>& tile, int which, Contents contents,
                          Stored& stored) {
  bool first_round = true, more;
#pragma unroll 1
  do {
    if (!stored.complete) stored = tile.fill(contents);
    tile.count(contents, stored.entries);
    __syncthreads();
    Outcome outcome{};
    for_each_search(args, shape, tile, which, [&](const Goal& goal, auto& tally) {
      outcome = contents == Contents::sample ? narrow_on_sample(goal, first_round, tally)
                                             : narrow_on_pool(goal, first_round, tally);
    });
    if (first_round && contents == Contents::windows && __syncthreads_or(outcome.missed)) {
      stored.complete = false;
    }
    first_round = false;
    more = weighted || !stored.complete ? outcome.open : outcome.crowded;
  } while (__syncthreads_or(more));
}

// Finds ranks `first` to `end` of each tile. For a split, it stops at the first rank's windows.
template <class C, bool weighted>
__global__ void __launch_bounds__(kBlock, kSelectBlocks)
    window_kernel(const __grid_constant__ WindowArgs args,
                  const __grid_constant__ WindowShape shape, Progress<C> progress, int first,
                  int end) {
  const WindowTile<C, weighted> tile(args.pooled, shape);
  const Contents start = shape.sample.patches ? Contents::sample : Contents::everything;
  Contents contents = start;
  Stored stored{0, false};
#pragma unroll 1
  for (int which = first; which < end;) {
    if (contents != Contents::everything) stored.complete = false;
    __syncthreads();
    if (static_cast<int>(thread()) < shape.slots) {
      auto& tally = tile.tally(thread());
      Search<C> search{};
      search.window = contents == Contents::windows ? window_from_sample(tally.search)
                                                    : Window<C>::everything();
      tally.search = search;
      if (!stored.complete) tally.observed = tally.below = tally.above = 0;
    }
    __syncthreads();
    if (progress.tallies && contents == Contents::windows) break;
    narrow(args, shape, tile, which, contents, stored);
    if (contents == Contents::sample) {
      contents = Contents::windows;
      continue;
    }
    if constexpr (!weighted) {
      tile.list_finalists(contents, stored.entries);
      __syncthreads();
      for_each_search(args, shape, tile, which, rank_finalists<C, unsigned>);
    }
    contents = start;
    ++which;
  }
  if (!progress.tallies) return;
#pragma unroll 1
  for (int slot = 0; slot < shape.slots; ++slot) {
    Tally<C, Count>& total = progress.tallies[blockIdx.x * shape.slots + slot];
    total.bins[threadIdx.x] = 0;
    if (threadIdx.x > 0) continue;
    total.observed = total.below = total.above = 0;
    total.search = tile.tally(slot).search;
  }
}

// One round's histograms of one part of a tile, added to those of the whole tile.
template <class C, bool weighted>
__global__ void __launch_bounds__(kBlock, kSelectBlocks)
    window_part_kernel(const __grid_constant__ SelectPooledArgs args,
                       const __grid_constant__ WindowShape shape, Progress<C> progress,
                       bool first_round) {
  static_assert(kBlock == kBins, "each thread passes on one bin");
  const WindowTile<C, weighted> tile(args, shape);
  const auto total_of = [&](int slot) -> Tally<C, Count>& {
    return progress.tallies[team_at(shape.grid, block(), 0).tile * shape.slots + slot];
  };
  const auto saved = [&] { return progress.stores + int64_t{block()} * tile.store_bytes(); };
  Stored stored = first_round ? Stored{0, false} : progress.stored[block()];
  const Search<C> search = total_of(thread() & (shape.slots - 1)).search;
  if (!__syncthreads_or(search.window.is_open())) return;
  if (static_cast<int>(thread()) < shape.slots) tile.tally(thread()).search = search;
  const bool missed = __syncthreads_or(search.missed);
  stored = stored.complete && !missed ? tile.refill(saved(), stored.entries)
                                      : tile.fill(Contents::windows);
  if (thread() == 0) progress.stored[block()] = stored;
  if (stored.complete) tile.save(saved(), stored.entries);
  tile.count(Contents::windows, stored.entries);
  __syncthreads();
  const auto pass_on = [](Count& total, Count weight) {
    if (weight) atomicAdd(&total, weight);
  };
#pragma unroll 1
  for (int slot = 0; slot < shape.slots; ++slot) {
    Tally<C, Count>& total = total_of(slot);
    const auto& own = tile.tally(slot);
    pass_on(total.bins[threadIdx.x], own.bins[threadIdx.x]);
    if (!first_round || threadIdx.x > 0) continue;
    pass_on(total.observed, own.observed);
    pass_on(total.below, own.below);
    pass_on(total.above, own.above);
  }
}

template <class C>
__global__ void __launch_bounds__(kWarp)
    window_narrow_kernel(const __grid_constant__ WindowArgs args,
                         const __grid_constant__ WindowShape shape, Tally<C, Count>* tallies,
                         int count, int which, bool first_round) {
  const int index = (blockIdx.x * kWarp + threadIdx.x) / kSearchLanes;
  const unsigned tile = index / shape.slots;
  const Goal goal{args, shape, which, tile, index % shape.slots, index < count};
  narrow_on_pool(goal, first_round, tallies[lesser(index, count - 1)]);
}

// The pieces of a patch lie along the longer side of a pool, if the thread is free to move that
// way.
Sample sample_of(const SelectPooledArgs& args, const Plan& plan, int width) {
  // Patch counts its steps in 32 bits. The sample of a longer pool comes from its start.
  constexpr int64_t longest = 1 << 28;
  const Grid& grid = plan.grid;
  const bool side_by_side = plan.side_by_side();
  const int64_t pool_rows = args.per_row ? 1 : args.source.rows;
  int64_t rows = lesser(pool_rows, longest);
  int64_t cols = side_by_side ? 1 : ceil_div(lesser(args.group, longest), width);
  const bool down = side_by_side || rows > cols;
  (down ? rows : cols) = ceil_div(down ? rows : cols, kPieces);
  const int draws = grid.lanes / (side_by_side ? grid.across : 1);
  const double rate = 1.0 * draws * plan.sample_patches / rows / cols;
  return {plan.sample_patches,
          static_cast<unsigned>(rows),
          static_cast<unsigned>(cols),
          static_cast<int>(down ? rows : 0),
          static_cast<int>(down ? 0 : cols * width),
          static_cast<float>(rate),
          static_cast<float>(rate * pool_rows * args.group),
          static_cast<float>(sample_cluster(args.group, width, side_by_side))};
}

WindowShape shape_of(const SelectPooledArgs& args, const Plan& plan, int width) {
  const int64_t groups = args.source.cols / args.group;
  return {plan.grid,
          groups,
          groups * (args.per_row ? args.source.rows : 1),
          plan.slots,
          plan.side_by_side(),
          static_cast<unsigned>(ceil_div(1 << 16, args.group)),
          plan.store_patches,
          sample_of(args, plan, width),
          is_lean(args.source) && plan.grid.cols.tile % width == 0};
}

template <class C, bool weighted>
void launch_window(const WindowArgs& args, const Job& job) {
  const Plan& plan = job.plan;
  const WindowShape shape = shape_of(args.pooled, plan, kWidth<C>);
  const Launch parts = launch_of("window", plan, plan.shared_bytes);
  if (plan.algorithm == Algorithm::window) {
    return launch(parts, job.stream, window_kernel<C, weighted>, args, shape, Progress<C>{}, 0,
                  args.rank_count);
  }
  const int count = static_cast<int>(plan.grid.tiles() * plan.slots);
  const WindowLayout layout(sizeof(C), weighted, plan.slots, plan.store_patches);
  Progress<C> progress{static_cast<Tally<C, Count>*>(job.workspace), nullptr, nullptr};
  progress.stores = reinterpret_cast<char*>(progress.tallies + count);
  progress.stored =
      reinterpret_cast<Stored*>(progress.stores + parts.blocks * (layout.end - layout.keys));
  WindowShape whole = shape;
  for (Axis* axis : {&whole.grid.rows, &whole.grid.cols}) axis->part = axis->tile, axis->parts = 1;
  const Launch tiles{"window", plan.grid.tiles(), kBlock, parts.shared_bytes};
  const Launch searches{"window_narrow", ceil_div(count, kWarp / kSearchLanes), kWarp};
  for (int which = 0; which < args.rank_count; ++which) {
    launch(tiles, job.stream, window_kernel<C, weighted>, args, whole, progress, which, which + 1);
    // The host cannot know how many rounds are needed. The blocks of a spare one end at once.
    for (size_t round = 0; round <= sizeof(C); ++round) {
      launch(parts, job.stream, window_part_kernel<C, weighted>, args.pooled, shape, progress,
             round == 0);
      launch(searches, job.stream, window_narrow_kernel<C>, args, shape, progress.tallies, count,
             which, round == 0);
    }
  }
}

}  // namespace

void select_window(const WindowArgs& args, const Job& job) {
  visit_compute(args.pooled.source.compute, [&](auto zero) {
    using C = decltype(zero);
    const bool weighted = args.pooled.cell_weights || args.pooled.row_weights;
    (weighted ? launch_window<C, true> : launch_window<C, false>)(args, job);
  });
}

}  // namespace cpfast::cuda
