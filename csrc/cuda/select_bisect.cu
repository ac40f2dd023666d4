// Any rank of short columns, by bisection on keys that lie in registers.
//
// A block reads its tile in wide pieces, and turns it in shared memory so that a few adjacent lanes
// hold each column. From then on, a step costs a comparison for each key and a sum across the
// lanes.
#include "core/rank.h"
#include "cuda/select.h"
#include "cuda/source.cuh"

namespace cpfast::cuda {
namespace {

// The keys of one column of a patch.
template <class C>
struct alignas(kPieceBytes) Quad {
  KeyOf<C> at[kPieces];
};

// The tile in shared memory. Each patch gives each thread a quad from kWidth lines.
template <class C>
using Line = Quad<C>[kBisectLine];

// Where a thread's quads are in each line. The threads that write one piece's columns lie between
// gaps, which put the writers' neighbours in other banks.
CPFAST_DEVICE int place_in_line(int thread, int piece, int across) {
  return thread + piece * (across < 8 ? 8 >> (__ffs(across) - 1) : 1);
}

// A column's keys, dealt out to `lanes` lanes. The whole warp must call each method.
template <class C, int patches>
class Column {
  using Offset = typename Limits<C>::Unsigned;
  static constexpr int held = patches * kWidth<C> * kPieces;

 public:
  CPFAST_DEVICE Column(int place, int lanes) : lanes_(lanes) {
#pragma unroll
    for (int line = 0; line < held / kPieces; ++line) {
      const Quad<C> quad = (&shared_memory<Line<C>>())[line][place];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) keys_[line * kPieces + i] = quad.at[i];
    }
  }

  CPFAST_DEVICE int count_above(KeyOf<C> pivot) const {
    unsigned counts[4] = {};  // Each addition waits for the one before it in its own chain.
#pragma unroll
    for (int i = 0; i < held; ++i) add_if(keys_[i] > pivot, counts[i % 4], 1u);
    return combine_lanes(counts[0] + counts[1] + counts[2] + counts[3], lanes_, Sum{});
  }

  // The key with `depth` of the `count` observed ones above it in their order, for depth < count.
  CPFAST_DEVICE KeyOf<C> key_at_depth(int depth, int count) const {
    KeyOf<C> lo = missing_key<OneLane<C>>() + 1, hi = Limits<C>::key_max;
    int from_lo = count, above_hi = 0;
    const auto is_at_an_end = [&] { return lo >= hi || above_hi == depth || from_lo <= depth + 1; };
    // Only tightening tells that the keys left are all one tie, so it is repeated now and then.
#pragma unroll 1
    for (int step = 0;;) {
      tighten(lo, hi);
      if (__all_sync(kAllLanes, is_at_an_end())) return above_hi == depth ? hi : lo;
#pragma unroll 1
      do {
        // The counts point the way, the more surely the fewer keys are left. Should they mislead,
        // plain halving takes over.
        const int left = greater(from_lo - above_hi, 1);
        const float trust = step >= kGuessingSteps ? 0 : left <= count / 3 ? 1 : 0.5f;
        const float share = 0.5f + trust * (__fdividef(from_lo - depth - 0.5f, left) - 0.5f);
        const KeyOf<C> pivot = part_way(lo, hi, share);
        const int above = count_above(pivot);
        if (is_at_an_end()) {
          // It waits for the other columns of its warp.
        } else if (above <= depth) {
          hi = pivot, above_hi = above;
        } else {
          lo = pivot + 1, from_lo = above;
        }
      } while ((++step < kGuessingSteps || step % 4) && !__all_sync(kAllLanes, is_at_an_end()));
    }
  }

 private:
  static constexpr int kGuessingSteps = 12;

  // At least `lo`, and less than `hi`.
  static CPFAST_DEVICE KeyOf<C> part_way(KeyOf<C> lo, KeyOf<C> hi, float share) {
    const Offset span = Offset(hi) - Offset(lo),
                 parts = lesser(static_cast<int>(share * 4096), 4095);
    return static_cast<KeyOf<C>>(Offset(lo) + span / 4096 * parts + span % 4096 * parts / 4096);
  }

  // Moves each end inward to the nearest key. Distances to keys beyond an end wrap, and are large.
  CPFAST_DEVICE void tighten(KeyOf<C>& lo, KeyOf<C>& hi) const {
    Offset up = Offset(hi) - Offset(lo), down = up;
#pragma unroll
    for (const KeyOf<C> key : keys_) {
      up = lesser<Offset>(up, Offset(key) - Offset(lo));
      down = lesser<Offset>(down, Offset(hi) - Offset(key));
    }
    const auto least = [](Offset a, Offset b) { return lesser(a, b); };
    lo = static_cast<KeyOf<C>>(Offset(lo) + combine_lanes(up, lanes_, least));
    hi = static_cast<KeyOf<C>>(Offset(hi) - combine_lanes(down, lanes_, least));
  }

  const int lanes_;
  KeyOf<C> keys_[held];
};

// Reads the block's columns into the lines, with missing keys beyond the edges.
template <class C>
CPFAST_DEVICE void read_tile(const Source& source, const Grid& grid, int lanes, bool lean) {
  const int shift = __ffs(grid.across) - 1, tall = kBlock >> shift;
  const int x = threadIdx.x & (grid.across - 1), y = threadIdx.x >> shift;
  const int64_t col = blockIdx.x * grid.cols.tile + x * kWidth<C>;
  Quad<C>* quads = &shared_memory<Quad<C>>() + (y >> (__ffs(lanes) - 1)) * kBisectLine +
                   place_in_line(x * kWidth<C> * lanes + (y & (lanes - 1)), x, grid.across);
#pragma unroll 1
  for (int first = 0; first < source.rows; first += kPieces * tall) {
    const Patch<C> patch(first + y * kPieces, col, 1, 0, source.rows, source.cols);
    Values<KeyOf<C>> keys;
    if (!patch.has(0, 0)) {
      for_each_entry<C>([&](int i, int j) { keys(i, j) = missing_key<OneLane<C>>(); });
    } else {
      keys = lean ? lean_keys_of(source, patch) : keys_of(source, patch);
    }
#pragma unroll
    for (int j = 0; j < kWidth<C>; ++j)
      quads[j * lanes] = {{keys(0, j), keys(1, j), keys(2, j), keys(3, j)}};
    quads += kWidth<C> * kBisectLine;
  }
}

// Only arrays of a fixed size stay in registers, so there is a copy of this for each size.
template <class C, int patches = 1>
CPFAST_DEVICE void select_in_tile(const SelectArgs& args, const Grid& grid, int lanes) {
  if constexpr (patches < kBisectPatches) {
    if (grid.rows.size > patches * kWidth<C> * kPieces * lanes)
      return select_in_tile<C, patches + 1>(args, grid, lanes);
  }
  const int own = threadIdx.x >> (__ffs(lanes) - 1);
  const Column<C, patches> column(place_in_line(threadIdx.x, own / kWidth<C>, grid.across), lanes);
  const int64_t col = blockIdx.x * grid.cols.tile + own;
  const bool writes = col < grid.cols.size && (threadIdx.x & (lanes - 1)) == 0;
  const int count = column.count_above(missing_key<OneLane<C>>());
  if (writes) args.counts[col] = count;
#pragma unroll 1
  for (int i = 0; i < args.rank_count; ++i) {
    const int64_t depth = count - rank_among(args.ranks[i], count);
    const bool reachable = count > 0 && depth >= 0;
    const KeyOf<C> key = column.key_at_depth(reachable ? static_cast<int>(depth) : 0, count);
    if (!writes) continue;
    static_cast<C*>(args.values)[i * grid.cols.size + col] =
        reachable ? from_key<OneLane<C>>(key) : unreachable_value<C>(count);
  }
}

template <class C>
__global__ void __launch_bounds__(kBlock, kSelectBlocks)
    bisect_kernel(const __grid_constant__ SelectArgs args, const Grid grid, int lanes, bool lean) {
  read_tile<C>(args.source, grid, lanes, lean);
  __syncthreads();
  select_in_tile<C>(args, grid, lanes);
}

}  // namespace

void select_bisect(const SelectArgs& args, const Job& job) {
  const Plan& plan = job.plan;
  visit_compute(args.source.compute, [&](auto zero) {
    launch(launch_of("bisect", plan, plan.shared_bytes), job.stream, bisect_kernel<decltype(zero)>,
           args, plan.grid, kBlock / plan.slots, is_lean(args.source));
  });
}

}  // namespace cpfast::cuda
