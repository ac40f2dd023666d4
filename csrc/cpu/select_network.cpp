// Selection of a rank near the top, in one pass and with no array of scores.
//
// Adjacent cells lie in SIMD lanes. A batch of rows is sorted by a network and merged into each
// cell's largest scores so far, so the time does not depend on the data.
#include "core/network.h"
#include "core/rank.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

template <class C, int depth>
class NetworkSelector {
  using L = Simd<C>;
  using K = KeyOf<C>;
  static constexpr int kBatch = depth < 8 ? 8 : depth;
  static constexpr int kSorted = depth;

 public:
  static constexpr int64_t kWidest = (depth <= 16 ? 4096 : 2048) / sizeof(C);

  NetworkSelector(const SelectArgs& args, const Tiling& tiling)
      : args_(args),
        tiling_(tiling),
        read_(key_reader<C>(args.source)),
        strips_(tiling.width / L::width),
        // An odd number of cache lines, or the rows of a strip would share a cache set.
        pitch_((ceil_div(tiling.width * sizeof(K), 64) | 1) * 64 / sizeof(K)),
        staged_(2 * kBatch * pitch_),
        kept_(strips_ * (depth + 1)) {}

  // While one batch is merged, the rows of the next are read in between its strips, so that the
  // arithmetic hides behind the wait for memory.
  void run(int64_t first_tile, int64_t end_tile) {
    const int64_t rows = args_.source.rows;
    K* merging = staged_;
    K* reading = staged_ + kBatch * pitch_;
    for (int i = 0; i < kBatch; ++i) stage(i, first_tile, end_tile, merging + i * pitch_);
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      const Segment cells = tiling_.segment(0, tile);
      const int64_t strips = ceil_div(cells.size, L::width);
      fill<Key<L>>(kept_, strips * (depth + 1), missing_key<L>());
      for (int64_t s = 0; s < strips; ++s) kept_[s * (depth + 1) + depth] = Key<L>{};
      for (int64_t row = 0; row < rows; row += kBatch) {
        const bool last = row + kBatch >= rows;
        for (int i = 0; i < kBatch; ++i) {
          stage(last ? i : row + kBatch + i, tile + last, end_tile, reading + i * pitch_);
          for (int64_t s = strips * i / kBatch; s < strips * (i + 1) / kBatch; ++s) {
            merge(merging + s * L::width, pitch_, kept_ + s * (depth + 1));
          }
        }
        K* const merged = merging;
        merging = reading;
        reading = merged;
      }
      for (int r = 0; r < args_.rank_count; ++r) write(cells, r);
    }
  }

 private:
  void stage(int64_t row, int64_t tile, int64_t end_tile, K* keys) const {
    const int64_t rows = args_.source.rows;
    if (tile == end_tile) return;
    if (row >= rows) return fill(keys, tiling_.width, missing_key<OneLane<C>>());
    const bool wraps = row + 1 == rows;
    const Segment next = tiling_.segment(wraps ? 0 : row + 1, lesser(tile + wraps, end_tile - 1));
    read_(args_.source, tiling_.segment(row, tile), next, keys);
  }

  // `kept` holds a strip's largest keys, and after them how many keys were observed.
  __attribute__((noinline)) static void merge(const K* __restrict staged, int64_t pitch,
                                              Key<L>* __restrict kept) {
    Key<L> largest[depth];
    Key<L> observed = kept[depth] + kBatch;
#pragma GCC unroll 64
    for (int i = 0; i < depth; ++i) largest[i] = kept[i];
#pragma GCC unroll 4
    for (int first = 0; first < kBatch; first += kSorted) {
      Key<L> batch[kSorted];
      load_sorted<kSorted>(staged + first * pitch, pitch, batch, observed);
      keep_largest_of<depth, kSorted>(largest, batch);
    }
#pragma GCC unroll 64
    for (int i = 0; i < depth; ++i) kept[i] = largest[i];
    kept[depth] = observed;
  }

  // As sort_keys, but each key is loaded only when it is needed, which saves spilling it.
  template <int n>
  CPFAST_INLINE static void load_sorted(const K* staged, int64_t pitch, Key<L>* batch,
                                        Key<L>& observed) {
    if constexpr (n == 1) {
      *batch = load(staged);
      observed += *batch == missing_key<L>();
    } else {
      load_sorted<n / 2>(staged, pitch, batch, observed);
      load_sorted<n / 2>(staged + n / 2 * pitch, pitch, batch + n / 2, observed);
      merge_halves<n>(batch);
    }
  }

  void write(const Segment& cells, int r) const {
    const Rank& rank = args_.ranks[r];
    const int64_t rows = args_.source.rows;
    const int64_t above = rows - rank_among(rank, rows);
    C* values = static_cast<C*>(args_.values) + r * args_.source.cols + cells.col;
    int64_t* counts = args_.counts + cells.col;
    for (int64_t i = 0; i < cells.size; i += L::width) {
      const Key<L>* kept = kept_ + i / L::width * (depth + 1);
      if (above >= 0 && !any(kept[depth] != static_cast<K>(rows))) {
        store(values + i, from_key<L>(kept[above]));
        fill<int64_t>(counts + i, L::width, rows);
        continue;
      }
      for (int lane = 0; lane < L::width && i + lane < cells.size; ++lane) {
        const int64_t count = counts[i + lane] = kept[depth][lane];
        const int64_t index = count == 0 ? -1 : count - rank_among(rank, count);
        values[i + lane] =
            index < 0 ? unreachable_value<C>(count) : from_key<OneLane<C>>(kept[index][lane]);
      }
    }
  }

  const SelectArgs& args_;
  const Tiling tiling_;
  const ReadKeys<C> read_;
  const int64_t strips_;
  const int64_t pitch_;
  Buffer<K> staged_;
  Buffer<Key<L>> kept_;
};

template <class C, int depth = 4>
void select_to_depth(const SelectArgs& args, int64_t needed, int threads) {
  if constexpr (depth < cpu::kMaxNetworkDepth) {
    if (needed > depth) return select_to_depth<C, 2 * depth>(args, needed, threads);
  }
  using Selector = NetworkSelector<C, depth>;
  const Tiling tiling(args.source.cols, Selector::kWidest, Simd<C>::width, threads);
  parallel_for(tiling.count, threads,
               [&](int64_t begin, int64_t end, int) { Selector(args, tiling).run(begin, end); });
}

}  // namespace

void select_by_network(const SelectArgs& args, int threads) {
  visit_compute(args.source.compute, [&](auto zero) {
    select_to_depth<decltype(zero)>(args, depth_needed(args), threads);
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
