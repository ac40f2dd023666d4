// Coverage and width in one pass, with no array of bounds.
#include "cpu/intervals.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// The counts of covered, observed and failed entries share one integer, this many bits each.
constexpr int kCountBits = 10;
constexpr int kCountMask = (1 << kCountBits) - 1;
// Rows between flushes: few enough for those bits, and for a float to sum their widths well.
constexpr int64_t kRowsPerFlush = 8 * kBatchRows;
static_assert(kSegment / 2 <= kCountMask, "a lane's counts along a segment must fit too");

template <class Tag>
class TileCounter {
  using C = typename Tag::Scalar;
  using L = Simd<C>;
  using K = KeyOf<C>;

 public:
  TileCounter(const CoverageArgs& args, int64_t widest)
      : args_(args),
        reader_(args.intervals, widest),
        counts_(widest),
        widths_(widest),
        truths_(kBatchRows) {}

  // Adds each row's covered and observed weight to by_row[rows, 2].
  void run(const Segment& cells, int64_t* by_row) {
    const int64_t rows = args_.intervals.rows;
    reader_.start_tile(cells);
    for (int64_t first = 0; first < rows; first += kRowsPerFlush) {
      fill<K>(counts_, round_up(cells.size, L::width), 0);
      fill<C>(widths_, round_up(cells.size, L::width), 0);
      for (int64_t row = first; row < lesser(first + kRowsPerFlush, rows);) {
        const bool batch = !args_.cell_weights && row + kBatchRows <= rows;
        for (int64_t i = 0; i < cells.size; i += kSegment) {
          const Segment segment{row, cells.col + i, lesser(kSegment, cells.size - i)};
          batch ? add_rows<kBatchRows>(segment, i, by_row + 2 * row)
                : add_rows<1>(segment, i, by_row + 2 * row);
        }
        row += batch ? kBatchRows : 1;
      }
      first == 0 ? flush<false>(cells) : flush<true>(cells);
    }
  }

 private:
  using Sides = typename Tag::Reader::Sides;

  struct Entries {
    Key<L> flags;
    Real<L> width;
  };

  CPFAST_INLINE static Entries any_entries(Interval<L> interval, const Sides& sides,
                                           Real<L> truth) {
    const Key<L> observed = (truth == truth) & (sides.above == sides.above);
    const Key<L> failed = has_failed<L>(interval) & (1 << 2 * kCountBits);
    return {((failed | (1 << kCountBits)) & observed) - covers<L>(interval, truth),
            bit_cast<Real<L>>(bit_cast<Key<L>>(interval_width<L>(interval)) & observed)};
  }

  // The same where every number is finite, in half the instructions.
  CPFAST_INLINE static Entries finite_entries(Real<L> pred, const Sides& sides, Real<L> truth) {
    const Interval<L> interval{pred - sides.below, pred + sides.above};
    return {(1 << kCountBits) - covers<L>(interval, truth), interval_width<L>(interval)};
  }

  // Only a single row can be weighted.
  template <int rows>
  void add_rows(const Segment& first, int64_t offset, int64_t* totals) {
    typename Tag::Reader::Row intervals[rows];
    const C* truths[rows];
    for (int r = 0; r < rows; ++r) {
      const Segment segment{first.row + r, first.col, first.size};
      intervals[r] = reader_.read(segment, r);
      truths[r] = read_masked(args_.truth, args_.mask, segment, truths_[r]);
    }
    const bool symmetric = reader_.symmetric();
    const auto* all_sides = reader_.sides(first.col);
    K* const counts = counts_ + offset;
    C* const widths = widths_ + offset;
    Key<L> along_row[rows] = {};
    for (int64_t i = 0, size = first.size; i < size; i += L::width) {
      // GCC would copy the whole struct in halves, which stalls the loads that follow.
      const Sides sides{all_sides->below, all_sides->above};
      ++all_sides;
      Real<L> everything = sides.below + sides.above;
#pragma GCC unroll 4
      for (int r = 0; r < rows; ++r) {
        prefetch_along(intervals[r].pred + i);
        prefetch_along(truths[r] + i);
        if constexpr (Tag::plain) everything += load(intervals[r].pred + i) + load(truths[r] + i);
      }
      Key<L> count{};
      Real<L> width{};
      const auto add = [&](int r, const Entries& entries) {
        if constexpr (rows == 1) store(flags_.values + i, entries.flags);
        count += entries.flags;
        along_row[r] += entries.flags;
        width += entries.width;
      };
      if (Tag::plain && !any(~is_finite<L>(everything))) {
#pragma GCC unroll 4
        for (int r = 0; r < rows; ++r)
          add(r, finite_entries(load(intervals[r].pred + i), sides, load(truths[r] + i)));
      } else {
#pragma GCC unroll 4
        for (int r = 0; r < rows; ++r)
          add(r, any_entries(intervals[r].at(i, sides, symmetric), sides, load(truths[r] + i)));
      }
      store(counts + i, load(counts + i) + count);
      store(widths + i, load(widths + i) + width);
    }
    if (args_.cell_weights) return add_weights(first, totals);
    for (int r = 0; r < rows; ++r) {
      totals[2 * r] += sum_of_lanes(along_row[r] & kCountMask);
      totals[2 * r + 1] += sum_of_lanes(along_row[r] >> kCountBits & kCountMask);
    }
  }

  void add_weights(const Segment& segment, int64_t* totals) const {
    const int64_t* weights = args_.cell_weights + segment.col;
    int64_t covered = 0, observed = 0;
    for (int64_t i = 0; i < segment.size; ++i) {
      covered += weights[i] & -int64_t{flags_.values[i] & 1};
      observed += weights[i] & -int64_t{flags_.values[i] >> kCountBits & 1};
    }
    totals[0] += covered;
    totals[1] += observed;
  }

  template <bool add>
  void flush(const Segment& cells) const {
    const int64_t size = cells.size;
    const K* counts = counts_;
    const C* widths = widths_;
    for (int which = 0; which < 3; ++which) {
      int32_t* __restrict to = args_.by_cell + which * args_.intervals.cols + cells.col;
      for (int64_t i = 0; i < size; ++i) {
        to[i] = (add ? to[i] : 0) + (counts[i] >> which * kCountBits & kCountMask);
      }
    }
    double* __restrict to = args_.widths + cells.col;
    for (int64_t i = 0; i < size; ++i) to[i] = (add ? to[i] : 0) + widths[i];
  }

  const CoverageArgs& args_;
  typename Tag::Reader reader_;
  Buffer<K> counts_;
  Buffer<C> widths_;
  Buffer<Scratch<C>> truths_;
  Scratch<K> flags_;
};

}  // namespace

void coverage(const CoverageArgs& args, int threads) {
  const int64_t rows = args.intervals.rows, groups = args.intervals.cols / args.group;
  const int useful = threads_for(rows * args.intervals.cols, threads);
  fill<int64_t>(args.by_group, 2 * rows * groups, 0);
  visit_bounds(args.intervals, [&](auto tag) {
    using Tag = decltype(tag);
    using C = typename Tag::Scalar;
    const Tiling tiling(args.group, kStreamBytes / sizeof(C), Simd<C>::width,
                        groups < useful ? useful : 1);
    parallel_for(groups * tiling.count, useful, [&](int64_t begin, int64_t end, int) {
      TileCounter<Tag> counter(args, tiling.width);
      Buffer<int64_t> by_row(2 * rows);
      for (int64_t tile = begin; tile < end;) {
        const int64_t group = tile / tiling.count;
        fill<int64_t>(by_row, 2 * rows, 0);
        for (; tile < end && tile / tiling.count == group; ++tile) {
          Segment cells = tiling.segment(0, tile % tiling.count);
          cells.col += group * args.group;
          counter.run(cells, by_row);
        }
        // Other threads may hold more tiles of this group.
        for (int64_t i = 0; i < 2 * rows; ++i) {
          int64_t* total = args.by_group + (i % 2 * rows + i / 2) * groups + group;
          __atomic_fetch_add(total, by_row[i], __ATOMIC_RELAXED);
        }
      }
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
