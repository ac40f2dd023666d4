// Selection of a rank near the top, in one pass and with no array of scores. Adjacent cells lie in
// SIMD lanes, and a few rows at a time go from memory through the score into their sorting network.
#include "core/rank.h"
#include "core/score.h"
#include "cpu/operations.h"
#include "cpu/top.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// One segment of each row of a batch.
template <class C>
struct Batch {
  const C* truth[kBatchRows];
  const C* pred[kBatchRows];
  const C* upper[kBatchRows];
  const C* scale[kBatchRows];
};

template <class C>
class BatchReader {
 public:
  explicit BatchReader(const Source& source) : source_(source), scratch_(4 * kBatchRows) {
    fill(absent_.values, kSegment, not_a_number<OneLane<C>>());
  }

  // Rows past the last read as missing.
  Batch<C> read(const Segment& first) {
    Batch<C> batch;
    for (int i = 0; i < kBatchRows; ++i) {
      const Segment segment{lesser(first.row + i, source_.rows - 1), first.col, first.size};
      Scratch<C>* scratch = scratch_ + 4 * i;
      const C* truth = first.row + i >= source_.rows
                           ? absent_.values
                           : read_masked(source_.truth, source_.mask, segment, scratch[0]);
      const auto other = [&](const Matrix& matrix, Scratch<C>& room) {
        return matrix.data ? read_values(matrix, segment, room) : truth;
      };
      batch.truth[i] = truth;
      batch.pred[i] = other(source_.pred, scratch[1]);
      batch.upper[i] = other(source_.upper, scratch[2]);
      batch.scale[i] = other(source_.scale, scratch[3]);
    }
    return batch;
  }

 private:
  const Source& source_;
  Buffer<Scratch<C>> scratch_;
  Scratch<C> absent_;
};

template <class L, int depth, class Tag>
void add_batch(const Batch<typename L::Scalar> batch, int64_t size, int64_t needed,
               Top<L, depth>* tops, Key<L>* observed) {
  for (int64_t i = 0; i < size; i += L::width, ++tops, ++observed) {
    Key<L> keys[kBatchRows], count = *observed;
#pragma GCC unroll 4
    for (int r = 0; r < kBatchRows; ++r) {
      const Real<L> truth = load(batch.truth[r] + i);
      prefetch_along(batch.truth[r] + i);
      prefetch_along(batch.pred[r] + i);
      keys[r] = score_key<L, Tag::score, Tag::scaled>(
          truth, load(batch.pred[r] + i), load(batch.upper[r] + i), load(batch.scale[r] + i));
      count -= truth == truth;
    }
    *observed = count;
    tops->add(keys, needed);
  }
}

template <class C, int depth>
void write_strip(const SelectArgs& args, const Top<Simd<C>, depth>& top, Key<Simd<C>> observed,
                 int64_t col, int64_t lanes) {
  const int64_t rows = args.source.rows;
  const bool complete = !any(observed != static_cast<KeyOf<C>>(rows));
  for (int lane = 0; lane < lanes; ++lane) args.counts[col + lane] = observed[lane];
  for (int r = 0; r < args.rank_count; ++r) {
    C* values = static_cast<C*>(args.values) + r * args.source.cols + col;
    if (const int64_t above = rows - rank_among(args.ranks[r], rows); complete && above >= 0) {
      store(values, from_key<Simd<C>>(top.kept[above]));
      continue;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      const int64_t count = observed[lane];
      const int64_t above = count == 0 ? -1 : count - rank_among(args.ranks[r], count);
      values[lane] =
          above < 0 ? unreachable_value<C>(count) : from_key<OneLane<C>>(top.kept[above][lane]);
    }
  }
}

template <class C, int depth>
void select_tiles(const SelectArgs& args, const Tiling& tiling, int64_t begin, int64_t end) {
  using L = Simd<C>;
  const auto add =
      visit_score(args.source, [](auto tag) { return add_batch<L, depth, decltype(tag)>; });
  const int64_t needed = depth_needed(args);
  BatchReader<C> reader(args.source);
  Buffer<Top<L, depth>> tops(tiling.width / L::width);
  Buffer<Key<L>> observed(tiling.width / L::width);
  for (int64_t tile = begin; tile < end; ++tile) {
    const Segment cells = tiling.segment(0, tile);
    const int64_t strips = ceil_div(cells.size, L::width);
    for (int64_t s = 0; s < strips; ++s) tops[s].clear(), observed[s] = Key<L>{};
    for (int64_t row = 0; row < args.source.rows; row += kBatchRows) {
      for (int64_t i = 0; i < cells.size; i += kSegment) {
        const Segment segment{row, cells.col + i, lesser(kSegment, cells.size - i)};
        add(reader.read(segment), segment.size, needed, tops + i / L::width,
            observed + i / L::width);
      }
    }
    for (int64_t s = 0; s < strips; ++s) {
      tops[s].finish();
      write_strip<C>(args, tops[s], observed[s], cells.col + s * L::width,
                     lesser<int64_t>(L::width, cells.size - s * L::width));
    }
  }
}

template <class C, int depth = 4>
void select_to_depth(const SelectArgs& args, int64_t needed, int threads) {
  if constexpr (depth < cpu::kMaxNetworkDepth) {
    if (needed > depth) return select_to_depth<C, 2 * depth>(args, needed, threads);
  }
  const Tiling tiling(args.source.cols, kStreamBytes / sizeof(C), Simd<C>::width, threads);
  parallel_for(tiling.count, threads, [&](int64_t begin, int64_t end, int) {
    select_tiles<C, depth>(args, tiling, begin, end);
  });
}

}  // namespace

void select_by_network(const SelectArgs& args, int threads) {
  visit_compute(args.source.compute, [&](auto zero) {
    select_to_depth<decltype(zero)>(args, depth_needed(args), threads);
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
