// Sorts each column by a bitonic network in shared memory.
//
// A block takes a few strips, each one sector wide, and cuts their rows into runs that fit in
// registers. Two passes then double the sorted length: one across the runs, and one within each.
// The networks put the largest first, so the keys are negated. That leaves the missing key as it
// is, and so last. Runs past the end count as missing, and no step of the network would move them.
#include "core/network.h"
#include "core/rank.h"
#include "cuda/source.cuh"
#include "cuda/tables.h"

namespace cpfast::cuda {
namespace {

constexpr int kStripBytes = 32;
constexpr int kRunBytes = 128;  // for each cell
constexpr int kMaxStrips = 16;
// A multiprocessor holds this many threads, in up to kBlocks blocks.
constexpr int kThreads = 512, kBlocks = 4;

template <class C>
constexpr int kCells = kStripBytes / sizeof(C);
template <class C>
constexpr int kRun = kRunBytes / sizeof(C);
// The spare row puts neighbouring runs in other banks.
template <class C>
constexpr int kRunPitch = (kRun<C> + 1) * kCells<C>;

template <class C>
CPFAST_DEVICE KeyOf<C> negated(KeyOf<C> key) {
  return static_cast<KeyOf<C>>(-static_cast<typename Limits<C>::Unsigned>(key));
}

// The keys of adjacent cells in one row.
template <class K, int n>
struct alignas(n * sizeof(K)) Keys {
  K at[n];
};

template <class K, int n>
CPFAST_INLINE void order_pair(Keys<K, n>& first, Keys<K, n>& second) {
  for (int i = 0; i < n; ++i) cpfast::order_pair(first.at[i], second.at[i]);
}

// The keys come after this in shared memory.
struct alignas(kPieceBytes) Counts {
  int of_cell[kMaxStrips * kCells<float>];
};

template <class C>
struct Tile {
  using K = KeyOf<C>;
  int runs;
  int shift;  // of 1, for the strips
  int pitch;  // from one strip's keys to the next's

  CPFAST_INLINE Tile(int64_t rows, int shift)
      : runs(static_cast<int>(ceil_div(rows, kRun<C>))), shift(shift) {
    // Four neighbouring strips, or two rows of two, lie in different banks.
    const int lines = runs * (kRun<C> + 1);
    pitch = (lines + (((shift == 1 ? 2 : 1) - lines) & 3)) * kCells<C>;
  }

  CPFAST_INLINE int strips() const { return 1 << shift; }
  CPFAST_INLINE int cells() const { return kCells<C> << shift; }
  CPFAST_INLINE size_t bytes() const { return sizeof(Counts) + sizeof(K) * pitch * strips(); }

  CPFAST_DEVICE K* run_of(int strip, int run) const {
    return reinterpret_cast<K*>(&shared_memory<Counts>() + 1) + strip * pitch + run * kRunPitch<C>;
  }
  CPFAST_DEVICE K* column(unsigned cell) const {
    return run_of(cell / kCells<C>, 0) + cell % kCells<C>;
  }
  static CPFAST_DEVICE unsigned offset(unsigned row) { return (row + row / kRun<C>)*kCells<C>; }

  // Calls visit(patch, piece) for this thread's patches of the first `rows` rows. piece(i) points
  // to the keys of the patch's piece i.
  template <class Visit>
  CPFAST_DEVICE void for_patches(const Source& source, int rows, const Visit& visit) const {
    const int cell = (threadIdx.x & (2 * strips() - 1)) * kWidth<C>, tall = blockDim.x >> (shift + 1);
    const int64_t col = int64_t{blockIdx.x} * cells() + cell;
#pragma unroll 1
    for (int row = threadIdx.x >> (shift + 1); row < rows; row += kPieces * tall) {
      visit(Patch<C>(row, col, tall, 0, source.rows, source.cols), [&](int i) {
        const int own = row + i * tall;
        return reinterpret_cast<Piece<K>*>(column(cell) + offset(own));
      });
    }
  }

  // Applies `network` to each cell's keys in each of the first `busy` runs.
  template <class Network>
  CPFAST_DEVICE void within_runs(int busy, const Network& network) const {
#pragma unroll 1
    for (int unit = threadIdx.x / kCells<C>; unit < busy << shift; unit += blockDim.x / kCells<C>) {
      K* const keys = run_of(unit & (strips() - 1), unit >> shift) + threadIdx.x % kCells<C>;
      K held[kRun<C>];
#pragma unroll
      for (int i = 0; i < kRun<C>; ++i) held[i] = keys[i * kCells<C>];
      network(held);
#pragma unroll
      for (int i = 0; i < kRun<C>; ++i) keys[i * kCells<C>] = held[i];
    }
    __syncthreads();
  }

  // Splits each span of n * gap runs into n bitonic parts, each with no key smaller than the next
  // part's. A span is two sorted halves if `mirrored`, and otherwise bitonic.
  template <int n, bool mirrored>
  CPFAST_DEVICE void across_runs(int busy, int gap = 1) const {
    constexpr int side_by_side = kRun<C> / n < kWidth<C> ? kRun<C> / n : kWidth<C>;
    constexpr int lanes = kCells<C> / side_by_side;
    using Held = Keys<K, side_by_side>;
#pragma unroll 1
    for (unsigned task = threadIdx.x;; task += blockDim.x) {
      const int cell = task % lanes * side_by_side, row = task / lanes % kRun<C>;
      const int unit = task / (lanes * kRun<C>), group = unit >> shift, inner = group & (gap - 1);
      const int first = (group - inner) * n;
      if (first >= busy) break;
      const int starts[2] = {first + inner, first + (mirrored ? gap - 1 - inner : inner)};
      K* const halves[2] = {
          run_of(unit & (strips() - 1), starts[0]) + row * kCells<C> + cell,
          run_of(unit & (strips() - 1), starts[1]) +
              (mirrored ? kRun<C> - 1 - row : row) * kCells<C> + cell};
      const auto at = [&](int i) {
        return reinterpret_cast<Held*>(halves[2 * i / n] + i * gap * kRunPitch<C>);
      };
      // A mirrored span is busy only if it has a second half.
      const auto exists = [&](int i) {
        return (mirrored && i < n / 2) || i * gap < busy - starts[2 * i / n];
      };
      Held held[n];
#pragma unroll
      for (int i = 0; i < n; ++i) {
#pragma unroll
        for (K& key : held[i].at) key = missing_key<OneLane<C>>();
        if (exists(i)) held[i] = *at(i);
      }
      mirrored ? merge_halves<n>(held) : sort_bitonic<n>(held);
#pragma unroll
      for (int i = 0; i < n; ++i) {
        if (exists(i)) *at(i) = held[i];
      }
    }
    __syncthreads();
  }

  template <int n = 4>
  CPFAST_DEVICE void across_halves(int span, int busy) const {
    if (span == n) return across_runs<n, true>(busy);
    if constexpr (n < kRun<C>) {
      across_halves<2 * n>(span, busy);
    } else {
      across_runs<2, true>(busy, span / 2);
      if (span == 2) return;
#pragma unroll 1
      for (int gap = span / 4; gap >= n; gap /= 2) across_runs<2, false>(busy, gap);
      across_runs<n, false>(busy);
    }
  }

  CPFAST_DEVICE void sort() const {
    within_runs(runs, [](K* keys) { sort_keys<kRun<C>>(keys); });
#pragma unroll 1
    for (int span = 2; span < 2 * runs; span *= 2) {
      const int last = runs & (span - 1), busy = last > span / 2 ? runs : runs - last;
      across_halves(span, busy);
      within_runs(busy, [](K* keys) { sort_bitonic<kRun<C>>(keys); });
    }
  }

  CPFAST_DEVICE int count_observed(int cell, int rows) const {
    const auto is_observed = [&](int row) {
      return column(cell)[offset(row)] != missing_key<OneLane<C>>();
    };
    if (is_observed(rows - 1)) return rows;
    int count = 0;
#pragma unroll 1
    for (int span = rows; span > 1; span -= span / 2) {
      if (is_observed(count + span / 2 - 1)) count += span / 2;
    }
    return count;
  }
};

// For a source that has_lean_layout, and a patch whose first piece is inside.
template <class C>
CPFAST_DEVICE Values<KeyOf<C>> lean_keys(const Source& source, const Patch<C>& patch) {
  const Fetched<> bits = fetch_lean<sizeof(C)>(source.truth, patch);
  const auto pred = bit_cast<Values<C>>(fetch_lean<sizeof(C)>(source.pred, patch));
  Fetched<> scale{}, mask{};
  if (source.scale.data) scale = fetch_lean<sizeof(C)>(source.scale, patch);
  if (source.mask.data) mask = fetch_lean<1>(source.mask, patch);
  Values<C> truth = bit_cast<Values<C>>(bits);
  if (source.mask.data) truth = observed_only(truth, source.mask, mask, patch);
  truth = observed_only(truth, {}, {}, patch);
  return source.score == Score::above
             ? keys_as<C, Score::above>(source, patch, truth, pred, scale)
             : keys_as<C, Score::absolute>(source, patch, truth, pred, scale);
}

// As is_lean, but for the signed error too.
bool has_lean_layout(Source source) {
  if (source.score == Score::above) source.score = Score::absolute;
  return is_lean(source);
}

// Where the key of a rank lies in its column, or -1. The 128-bit division is too long to inline.
template <class C>
__device__ __attribute__((noinline)) int offset_of_rank(const Rank* rule, int count) {
  const int64_t rank = rank_among(*rule, count);
  return rank > count ? -1 : static_cast<int>(Tile<C>::offset(static_cast<unsigned>(rank - 1)));
}

// A thread takes a rank, and one half of each strip. A rank costs a division, so it is worked out
// again only where the count changes.
template <class C>
CPFAST_DEVICE void write_ranks(const SortArgs& args, const Tile<C>& tile) {
  const int64_t cols = args.source.cols, first = int64_t{blockIdx.x} * tile.cells();
#pragma unroll 1
  for (int64_t r = threadIdx.x / 2; r < args.rank_count; r += blockDim.x / 2) {
    int known = 0, offset = -1;
#pragma unroll 1
    for (int cell = threadIdx.x % 2 * kWidth<C>; cell < tile.cells(); cell += kCells<C>) {
      Values<C, 1> values;
#pragma unroll
      for (int j = 0; j < kWidth<C>; ++j) {
        const int count = shared_memory<Counts>().of_cell[cell + j];
        if (count != known && count > 0) offset = offset_of_rank<C>(args.ranks + r, known = count);
        values(0, j) = count == 0 || offset < 0
                           ? unreachable_value<C>(count)
                           : from_key<OneLane<C>>(negated<C>(tile.column(cell)[offset + j]));
      }
      store(args.values, cols, Patch<C, 1>(r, first + cell, 1, 0, args.rank_count, cols), values);
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads)
    sort_kernel(const __grid_constant__ SortArgs args, const Tile<C> tile, bool lean) {
  const Source& source = args.source;
  const int rows = static_cast<int>(source.rows), padded = tile.runs * kRun<C>;
  tile.for_patches(source, padded, [&](const Patch<C>& patch, const auto& piece) {
    auto keys = lean && patch.has(0, 0) ? lean_keys(source, patch) : keys_of(source, patch);
    for_each_entry<C>([&](int i, int j) { keys(i, j) = negated<C>(keys(i, j)); });
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (static_cast<int>(patch.row_of(i)) < padded) *piece(i) = keys.piece[i];
    }
  });
  __syncthreads();
  tile.sort();
  if (const int cell = threadIdx.x; cell < tile.cells()) {
    const int count = shared_memory<Counts>().of_cell[cell] = tile.count_observed(cell, rows);
    const int64_t col = int64_t{blockIdx.x} * tile.cells() + cell;
    if (col < source.cols) args.counts[col] = count;
  }
  if (args.ranks) {
    __syncthreads();
    return write_ranks(args, tile);
  }
  tile.for_patches(source, rows, [&](const Patch<C>& patch, const auto& piece) {
    Values<KeyOf<C>> keys{};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (patch.has(i, 0)) keys.piece[i] = *piece(i);
    }
    Values<C> values;
    for_each_entry<C>(
        [&](int i, int j) { values(i, j) = from_key<OneLane<C>>(negated<C>(keys(i, j))); });
    store(args.values, source.cols, patch, values);
  });
}

template <class C>
void launch_sort(const SortArgs& args, void* stream) {
  const Card card = current_card();
  const int64_t rows = args.source.rows, cols = args.source.cols;
  // The card sets 1 KiB aside for each block.
  const auto resident = [&](const Tile<C>& tile) {
    return (card.shared_bytes + 1024) / static_cast<int64_t>(tile.bytes() + 1024);
  };
  Tile<C> tile(rows, 0);
  for (Tile<C> wider(rows, 1); wider.strips() <= kMaxStrips; wider = {rows, wider.shift + 1}) {
    if (resident(wider) < kBlocks || cols / wider.cells() < kBlocks * card.multiprocessors) break;
    tile = wider;
  }
  const int64_t blocks = ceil_div(cols, tile.cells());
  const int64_t together = lesser(resident(tile), ceil_div(blocks, card.multiprocessors));
  const int threads = kThreads / (together > 2 ? kBlocks : together > 1 ? 2 : 1);
  launch({"sort", blocks, threads, tile.bytes()}, stream, sort_kernel<C>, args, tile,
         has_lean_layout(args.source));
}

}  // namespace

void run(const SortArgs& args, void* stream) {
  visit_compute(args.source.compute, [&](auto zero) { launch_sort<decltype(zero)>(args, stream); });
}

int64_t longest_sort(DType compute) {
  const int64_t run = kRunBytes / element_size(compute);
  const int64_t lines = (current_card().shared_bytes - sizeof(Counts)) / kStripBytes - 3;
  return lines / (run + 1) * run;
}

}  // namespace cpfast::cuda
