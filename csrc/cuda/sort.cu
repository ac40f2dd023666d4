// Sorts each column by a bitonic network in shared memory.
//
// A block takes a few strips, each one sector wide, and cuts their rows into runs that fit in
// registers. Two passes then double the sorted length: one across the runs, and one within each.
// The networks put the largest first, so the keys are negated. That leaves the missing key as it
// is, and so last. Runs past the end count as missing, and no step of the network would move them.
#include "core/network.h"
#include "core/rank.h"
#include "cuda/residency.h"
#include "cuda/source.cuh"
#include "cuda/tables.h"

namespace cpfast::cuda {
namespace {

constexpr int kStripBytes = 32;
constexpr int kMaxStrips = 16;
// The most runs that one pass merges.
constexpr int kRadix = 16;

// As many as a multiprocessor has the registers for.
template <class C>
constexpr int kThreads = sizeof(C) == 4 ? 512 : 256;
template <class C>
constexpr int kCells = kStripBytes / sizeof(C);
template <class C>
constexpr int kRun = sizeof(C) == 4 ? 64 : 16;
// The spare row puts neighbouring runs in other banks.
template <class C>
constexpr int kRunPitch = (kRun<C> + 1) * kCells<C>;

template <class C>
CPFAST_DEVICE KeyOf<C> negated(KeyOf<C> key) {
  return static_cast<KeyOf<C>>(-static_cast<typename Limits<C>::Unsigned>(key));
}

template <class C>
CPFAST_DEVICE C value_of(KeyOf<C> negated_key) {
  return from_key<OneLane<C>>(negated<C>(negated_key));
}

// Minima and maxima share one pipe, which would bound the sort. With `by_sum` the minimum comes
// from the multiplier instead. The compiler does not know that blockDim.y is 1, or it would add.
template <class K>
CPFAST_INLINE void order_keys(K& first, K& second, [[maybe_unused]] bool by_sum) {
#ifdef __CUDA_ARCH__
  if (sizeof(K) == 4 && by_sum) {
    unsigned rest;
    asm("mad.lo.u32 %0, %1, %2, %3;"
        : "=r"(rest)
        : "r"(int(first)), "r"(blockDim.y), "r"(int(second)));
    first = greater(first, second);
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(rest) : "r"(int(first)), "r"(-blockDim.y), "r"(rest));
    second = static_cast<int>(rest);
    return;
  }
#endif
  cpfast::order_pair(first, second);
}

// The compiler knows `by_sum`, which stays in its place as the keys move.
template <class K>
struct HeldKey {
  K key;
  bool by_sum;
};

template <class K>
CPFAST_INLINE void order_pair(HeldKey<K>& first, HeldKey<K>& second) {
  order_keys(first.key, second.key, first.by_sum);
}

// The keys of adjacent cells in one row.
template <class K, int n>
struct alignas(n * sizeof(K)) Keys {
  K at[n];
};

template <class K, int n>
CPFAST_INLINE void order_pair(Keys<K, n>& first, Keys<K, n>& second) {
  for (int i = 0; i < n; ++i) order_keys(first.at[i], second.at[i], i % 2);
}

// The compiler would make four stores of it, whose banks conflict.
CPFAST_DEVICE void store_whole(uint4* shared, uint4 piece) {
#ifdef __CUDA_ARCH__
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(piece.x),
               "r"(piece.y), "r"(piece.z), "r"(piece.w)
               : "memory");
#else
  *shared = piece;
#endif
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
    const int cell = (threadIdx.x & (2 * strips() - 1)) * kWidth<C>,
              tall = blockDim.x >> (shift + 1);
    const int64_t col = int64_t{blockIdx.x} * cells() + cell;
#pragma unroll 1
    for (int row = threadIdx.x >> (shift + 1); row < rows; row += kPieces * tall) {
      visit(Patch<C>(row, col, tall, 0, source.rows, source.cols), [&](int i) {
        const int own = row + i * tall;
        return reinterpret_cast<uint4*>(column(cell) + offset(own));
      });
    }
  }

  // Applies `network` to each cell's keys in each of the first `busy` runs.
  // Each pass starts at another warp, so that none always has the most runs.
  template <class Network>
  CPFAST_DEVICE void within_runs(int busy, int pass, const Network& network) const {
    unsigned thread = threadIdx.x + (pass * kWarp & (blockDim.x - 1));
    if (thread >= blockDim.x) thread -= blockDim.x;
#pragma unroll 1
    for (int unit = thread / kCells<C>; unit < busy << shift; unit += blockDim.x / kCells<C>) {
      K* const keys = run_of(unit & (strips() - 1), unit >> shift) + threadIdx.x % kCells<C>;
      HeldKey<K> held[kRun<C>];
#pragma unroll
      for (int i = 0; i < kRun<C>; ++i) held[i] = {keys[i * kCells<C>], (i + 1) % 4 < 2};
      network(held);
#pragma unroll
      for (int i = 0; i < kRun<C>; ++i) keys[i * kCells<C>] = held[i].key;
    }
    __syncthreads();
  }

  // Splits each span of n * gap runs into n bitonic parts, each with no key smaller than the next
  // part's. A span is two sorted halves if `mirrored`, and otherwise bitonic.
  template <int n, bool mirrored>
  CPFAST_DEVICE void across_runs(int busy, int gap = 1) const {
    // A task takes two rows of each run where one would hardly repay its addresses.
    constexpr int lanes = kCells<C> / kWidth<C>, tall = n <= 4 ? kRun<C> / 2 : kRun<C>;
    using Held = Keys<K, kWidth<C>>;
#pragma unroll 1
    for (unsigned task = unhoisted(threadIdx.x);; task += blockDim.x) {
      const int unit = task / (lanes * tall), group = unit >> shift, inner = group & (gap - 1);
      const int first = (group - inner) * n;
      if (first >= busy) break;
      const int starts[2] = {first + inner, first + (mirrored ? gap - 1 - inner : inner)};
      K* const keys = run_of(unit & (strips() - 1), 0) + task % lanes * kWidth<C>;
      // A mirrored span is busy only if it has a second half.
      const auto exists = [&](int i) {
        return (mirrored && i < n / 2) || i * gap < busy - starts[2 * i / n];
      };
#pragma unroll
      for (int skipped = 0; skipped < kRun<C>; skipped += tall) {
        const auto at = [&](int i) {
          const int row = task / lanes % tall + skipped, half = 2 * i / n;
          return reinterpret_cast<Held*>(keys + (starts[half] + i * gap) * kRunPitch<C> +
                                         (mirrored && half ? kRun<C> - 1 - row : row) * kCells<C>);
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
    }
    __syncthreads();
  }

  template <int n = 4>
  CPFAST_DEVICE void across_halves(int span, int busy) const {
    if (span == n) return across_runs<n, true>(busy);
    if constexpr (n < kRadix) {
      across_halves<2 * n>(span, busy);
    } else {
      across_runs<2, true>(busy, span / 2);
      if (span == 2) return;
#pragma unroll 1
      for (int gap = span / 4; gap >= n / 2; gap /= 2) across_runs<2, false>(busy, gap);
      across_runs<n / 2, false>(busy);
    }
  }

  CPFAST_DEVICE void sort() const {
    within_runs(runs, 0, [](HeldKey<K>* keys) { sort_keys<kRun<C>>(keys); });
#pragma unroll 1
    for (int span = 2; span < 2 * runs; span *= 2) {
      const int last = runs & (span - 1), busy = last > span / 2 ? runs : runs - last;
      across_halves(span, busy);
      within_runs(busy, __ffs(span) - 1, [](HeldKey<K>* keys) { sort_bitonic<kRun<C>>(keys); });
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
  using L = OneLane<C>;
  auto truth = bit_cast<Values<C>>(fetch_lean<sizeof(C)>(source.truth, patch));
  const auto pred = bit_cast<Values<C>>(fetch_lean<sizeof(C)>(source.pred, patch));
  if (source.mask.data) {
    truth = observed_only(truth, source.mask, fetch_lean<1>(source.mask, patch), patch);
  }
  truth = observed_only(truth, {}, {}, patch);
  Values<KeyOf<C>> keys;
  if (source.score == Score::absolute) {
    for_each_entry<C>([&](int i, int j) { keys(i, j) = error_key(truth(i, j), pred(i, j)); });
  } else {
    for_each_entry<C>([&](int i, int j) {
      keys(i, j) = score_key<L, Score::above, false>(truth(i, j), pred(i, j), 0, 0);
    });
  }
  return keys;
}

// As is_lean, but for the signed error too, and with no scale.
bool has_lean_layout(Source source) {
  if (source.score == Score::above) source.score = Score::absolute;
  return is_lean(source) && !source.scale.data;
}

// Where the key of a rank lies in its column, or -1 if it is out of reach.
template <class C>
CPFAST_DEVICE int offset_of_rank(const Rank& rule, int count) {
  const int64_t rank = rank_among(rule, count);
  return rank > count ? -1 : static_cast<int>(Tile<C>::offset(static_cast<unsigned>(rank - 1)));
}

// A rank costs a division. So each lane works one out for complete columns, and its warp then
// writes those ranks' rows. Only a column with some scores missing needs divisions of its own.
template <class C>
CPFAST_DEVICE void write_ranks(const SortArgs& args, const Tile<C>& tile) {
  const int lane = threadIdx.x % kWarp, rows = static_cast<int>(args.source.rows);
  const int cell = (lane & (2 * tile.strips() - 1)) * kWidth<C>;
  const int64_t cols = args.source.cols, col = int64_t{blockIdx.x} * tile.cells() + cell;
  const KeyOf<C>* const keys = tile.column(cell);
  const int* const counts = shared_memory<Counts>().of_cell + cell;
  // Whether this thread's cells are complete, and lie in an aligned piece of each row.
  bool whole = cols % kWidth<C> == 0 && reinterpret_cast<uintptr_t>(args.values) % kPieceBytes == 0;
#pragma unroll
  for (int j = 0; j < kWidth<C>; ++j) whole &= counts[j] == rows;
#pragma unroll 1
  for (int64_t first = threadIdx.x - lane; first < args.rank_count; first += blockDim.x) {
    const int held = static_cast<int>(lesser<int64_t>(args.rank_count - first, kWarp));
    const int own = offset_of_rank<C>(args.ranks[first + lesser(lane, held - 1)], rows);
    C* const values = static_cast<C*>(args.values) + first * cols + col;
#pragma unroll 1
    for (int done = 0; done < held; done += kWarp / 2 >> tile.shift) {
      const int r = done + (lane >> (tile.shift + 1)), usual = __shfl_sync(kAllLanes, own, r);
      if (r < held && whole && usual >= 0) {
        const auto piece = bit_cast<Piece<KeyOf<C>>>(*reinterpret_cast<const uint4*>(keys + usual));
        Piece<C> found;
#pragma unroll
        for (int j = 0; j < kWidth<C>; ++j) found.at[j] = value_of<C>(piece.at[j]);
        __stwb(reinterpret_cast<uint4*>(values + r * cols), bit_cast<uint4>(found));
      } else if (r < held) {
#pragma unroll 1
        for (int j = 0; j < kWidth<C> && col + j < cols; ++j) {
          const int count = counts[j];
          int offset = count == rows ? usual : -1;
          if (count > 0 && count < rows) offset = offset_of_rank<C>(args.ranks[first + r], count);
          values[r * cols + j] =
              offset < 0 ? unreachable_value<C>(count) : value_of<C>(keys[offset + j]);
        }
      }
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads<C>, 1)
    sort_kernel(const __grid_constant__ SortArgs args, const Tile<C> tile, bool lean) {
  const Source& source = args.source;
  const int rows = static_cast<int>(source.rows), padded = tile.runs * kRun<C>;
  tile.for_patches(source, padded, [&](const Patch<C>& patch, const auto& piece) {
    auto keys = lean && patch.has(0, 0) ? lean_keys(source, patch) : keys_of(source, patch);
    for_each_entry<C>([&](int i, int j) { keys(i, j) = negated<C>(keys(i, j)); });
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (static_cast<int>(patch.row_of(i)) < padded)
        store_whole(piece(i), bit_cast<uint4>(keys.piece[i]));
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
      if (patch.has(i, 0)) keys.piece[i] = bit_cast<Piece<KeyOf<C>>>(*piece(i));
    }
    Values<C> values;
    for_each_entry<C>([&](int i, int j) { values(i, j) = value_of<C>(keys(i, j)); });
    store(args.values, source.cols, patch, values);
  });
}

template <class C>
void launch_sort(const SortArgs& args, void* stream) {
  const Card card = current_card();
  const int64_t rows = args.source.rows, cols = args.source.cols;
  // The widest tile with which each multiprocessor has several blocks to take turns.
  constexpr int kBlocks = 4;
  Tile<C> tile(rows, 0);
  for (Tile<C> wider(rows, 1); wider.strips() <= kMaxStrips; wider = {rows, wider.shift + 1}) {
    if (resident_blocks(card, wider.bytes()) < kBlocks) break;
    if (cols / wider.cells() < kBlocks * card.multiprocessors) break;
    tile = wider;
  }
  const int64_t blocks = ceil_div(cols, tile.cells());
  const int threads = block_threads(card, blocks, tile.bytes(), kThreads<C>);
  launch({"sort", blocks, threads, tile.bytes()}, stream, sort_kernel<C>, args, tile,
         has_lean_layout(args.source));
}

}  // namespace

void run(const SortArgs& args, void* stream) {
  visit_compute(args.source.compute, [&](auto zero) { launch_sort<decltype(zero)>(args, stream); });
}

int64_t longest_sort(DType compute) {
  const int64_t run = compute == DType::float32 ? kRun<float> : kRun<double>;
  const int64_t lines = (current_card().shared_bytes - sizeof(Counts)) / kStripBytes - 3;
  return lines / (run + 1) * run;
}

}  // namespace cpfast::cuda
