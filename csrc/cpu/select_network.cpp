// Selection of a rank near the top, in one pass and with no array of scores. Adjacent cells lie in
// SIMD lanes, and a few rows at a time go from memory through the score into their sorting network.
#include "core/network.h"
#include "core/rank.h"
#include "cpu/batch.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// `kept` has the `depth` largest keys of each strip, which is a vector of adjacent cells.
// `observed` starts as if no score were missing.
template <class C, int depth, class Tag>
void add_batch(const Batch<C> batch, int64_t size, Key<Simd<C>>* kept, Key<Simd<C>>* observed) {
  using L = Simd<C>;
  for (int64_t i = 0; i < size; i += L::width, kept += depth, ++observed) {
    Key<L> keys[kBatchRows], count = *observed - kBatchRows;
#pragma GCC unroll 4
    for (int r = 0; r < kBatchRows; ++r) {
      batch.prefetch(r, i, Tag::score);
      keys[r] = batch.template key<Tag>(r, i, count);
    }
    *observed = count;
    sort_keys<kBatchRows>(keys);
    keep_largest_of<depth, kBatchRows>(kept, keys);
  }
}

// Adds whole vectors until one has a NaN, and returns how many cells that was.
template <class C, class T, int depth>
int64_t add_plain(const Source& source, const Segment& segment, Key<Simd<C>>* kept) {
  using L = Simd<C>;
  if (!PlainBatch<C, T>::serves(source, segment)) return 0;
  const PlainBatch<C, T> batch(source, segment);
  const int64_t size = segment.size;
  int64_t i = 0;
  for (; i + L::width <= size; i += L::width, kept += depth) {
    Key<L> keys[kBatchRows];
#pragma GCC unroll 4
    for (int r = 0; r < kBatchRows; ++r) {
      batch.prefetch(r, i);
      keys[r] = batch.key(r, i);
    }
    sort_keys<kBatchRows>(keys);
    if (any_greater(keys[0], bit_cast<Key<L>>(infinity<L>()))) break;
    keep_largest_of<depth, kBatchRows>(kept, keys);
  }
  return i;
}

template <class C>
void write_strip(const SelectArgs& args, const Key<Simd<C>>* kept, Key<Simd<C>> observed,
                 int64_t col, int64_t lanes) {
  const int64_t rows = args.source.rows;
  const bool complete = !any(observed != static_cast<KeyOf<C>>(rows));
  for (int lane = 0; lane < lanes; ++lane) args.counts[col + lane] = observed[lane];
  for (int r = 0; r < args.rank_count; ++r) {
    C* values = static_cast<C*>(args.values) + r * args.source.cols + col;
    if (const int64_t above = rows - rank_among(args.ranks[r], rows); complete && above >= 0) {
      store(values, from_key<Simd<C>>(kept[above]));
      continue;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      const int64_t count = observed[lane];
      const int64_t above = count == 0 ? -1 : count - rank_among(args.ranks[r], count);
      values[lane] =
          above < 0 ? unreachable_value<C>(count) : from_key<OneLane<C>>(kept[above][lane]);
    }
  }
}

template <class C, int depth>
void select_tiles(const SelectArgs& args, const Tiling& tiling, int64_t begin, int64_t end) {
  using L = Simd<C>;
  const auto add =
      visit_score(args.source, [](auto tag) { return add_batch<C, depth, decltype(tag)>; });
  BatchReader<C> reader(args.source);
  Buffer<Key<L>> observed(tiling.width / L::width), kept(tiling.width / L::width * depth);
  const auto padded_rows = static_cast<KeyOf<C>>(round_up(args.source.rows, kBatchRows));
  for (int64_t tile = begin; tile < end; ++tile) {
    const Segment cells = tiling.segment(0, tile);
    const int64_t strips = ceil_div(cells.size, L::width);
    fill<Key<L>>(kept, strips * depth, missing_key<L>());
    fill<Key<L>>(observed, strips, Key<L>{} + padded_rows);
    for (int64_t row = 0; row < args.source.rows; row += kBatchRows) {
      for (int64_t i = 0; i < cells.size; i += kSegment) {
        const Segment whole{row, cells.col + i, lesser(kSegment, cells.size - i)};
        int64_t done = add_plain<C, C, depth>(args.source, whole, kept + i / L::width * depth);
        if constexpr (sizeof(C) == sizeof(float)) {
          done += add_plain<C, uint16_t, depth>(args.source, whole, kept + i / L::width * depth);
        }
        if (done == whole.size) continue;
        const Segment rest{row, whole.col + done, whole.size - done};
        const int64_t strip = (i + done) / L::width;
        add(reader.read(rest), rest.size, kept + strip * depth, observed + strip);
      }
    }
    for (int64_t s = 0; s < strips; ++s) {
      const int64_t lanes = lesser<int64_t>(L::width, cells.size - s * L::width);
      write_strip<C>(args, kept + s * depth, observed[s], cells.col + s * L::width, lanes);
    }
  }
}

template <class C, int depth>
void select_with(const SelectArgs& args, int threads) {
  const Tiling tiling(args.source.cols, kStreamBytes / sizeof(C), Simd<C>::width, threads);
  parallel_for(tiling.count, threads, [&](int64_t begin, int64_t end, int) {
    select_tiles<C, depth>(args, tiling, begin, end);
  });
}

}  // namespace

void select_by_network(const SelectArgs& args, int threads) {
  const int64_t needed = depth_needed(args);
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    if (needed <= 4) return select_with<C, 4>(args, threads);
    if (needed <= 8) return select_with<C, 8>(args, threads);
    if (needed <= 12) return select_with<C, 12>(args, threads);
    select_with<C, cpu::kNetworkDepth>(args, threads);
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
