// Coverage and width in one pass, with no array of bounds.
#include "cpu/intervals.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// The counts of covered, observed and failed entries share one integer, this many bits each.
constexpr int kCountBits = 10;
constexpr int kCountMask = (1 << kCountBits) - 1;
// Rows between flushes: few enough for those bits, and for a float to sum their widths well.
constexpr int64_t kRowsPerFlush = 64;
static_assert(kSegment / 2 <= kCountMask, "a lane's counts along a segment must fit too");

template <class Tag>
class TileCounter {
  using C = typename Tag::Scalar;
  using L = Simd<C>;
  using K = KeyOf<C>;

 public:
  TileCounter(const CoverageArgs& args, const Segment& cells)
      : args_(args), cells_(cells), reader_(args.intervals, cells) {}

  // Adds each row's covered and observed weight to by_row[rows, 2].
  void run(int64_t* by_row) {
    const int64_t rows = args_.intervals.rows;
    for (int64_t first = 0; first < rows; first += kRowsPerFlush) {
      fill<K>(counts_.values, round_up(cells_.size, L::width), 0);
      fill<C>(widths_.values, round_up(cells_.size, L::width), 0);
      for (int64_t row = first; row < lesser(first + kRowsPerFlush, rows); ++row) {
        args_.cell_weights ? add_row<true>(row, by_row + 2 * row)
                           : add_row<false>(row, by_row + 2 * row);
      }
      first == 0 ? flush<false>() : flush<true>();
    }
  }

 private:
  template <bool weighted>
  void add_row(int64_t row, int64_t* totals) {
    const int64_t size = cells_.size;
    const auto intervals = reader_.row(row);
    const C* truths = read_masked(args_.truth, args_.mask, {row, cells_.col, size}, truths_);
    const Segment next{lesser(row + 1, args_.intervals.rows - 1), cells_.col, size};
    const char* next_truths = prefetch_address(args_.truth, next);
    Key<L> along_row{};
    for (int64_t i = 0; i < size; i += L::width) {
      __builtin_prefetch(next_truths + i * sizeof(C));
      const Interval<L> interval = intervals[i];
      const Real<L> truth = load(truths + i);
      Key<L> observed = truth == truth;
      if constexpr (Tag::kind != Bounds::given) {
        const Real<L> radius = load(intervals.above + i);
        observed &= radius == radius;
      }
      const Key<L> failed = has_failed<L>(interval) & (1 << 2 * kCountBits);
      const Key<L> counts =
          (failed | (1 << kCountBits) | (covers<L>(interval, truth) & 1)) & observed;
      const auto width =
          bit_cast<Real<L>>(bit_cast<Key<L>>(interval_width<L>(interval)) & observed);
      store(counts_.values + i, load(counts_.values + i) + counts);
      store(widths_.values + i, load(widths_.values + i) + width);
      if constexpr (weighted) store(row_counts_.values + i, counts);
      along_row += counts;
    }
    if constexpr (weighted) {
      const int64_t* weights = args_.cell_weights + cells_.col;
      int64_t covered = 0, observed = 0;
      for (int64_t i = 0; i < size; ++i) {
        covered += weights[i] & -int64_t{row_counts_.values[i] & 1};
        observed += weights[i] & -int64_t{row_counts_.values[i] >> kCountBits & 1};
      }
      totals[0] += covered;
      totals[1] += observed;
    } else {
      totals[0] += sum_of_lanes(along_row & kCountMask);
      totals[1] += sum_of_lanes(along_row >> kCountBits & kCountMask);
    }
  }

  template <bool add>
  void flush() const {
    const int64_t size = cells_.size;
    for (int which = 0; which < 3; ++which) {
      int32_t* __restrict to = args_.by_cell + which * args_.intervals.cols + cells_.col;
      for (int64_t i = 0; i < size; ++i) {
        to[i] = (add ? to[i] : 0) + (counts_.values[i] >> which * kCountBits & kCountMask);
      }
    }
    double* __restrict to = args_.widths + cells_.col;
    for (int64_t i = 0; i < size; ++i) to[i] = (add ? to[i] : 0) + widths_.values[i];
  }

  const CoverageArgs& args_;
  const Segment cells_;
  typename Tag::Reader reader_;
  Scratch<C> truths_, widths_;
  Scratch<K> counts_, row_counts_;
};

}  // namespace

void coverage(const CoverageArgs& args, int threads) {
  const int64_t rows = args.intervals.rows, groups = args.intervals.cols / args.group;
  const int useful = threads_for(rows * args.intervals.cols, threads);
  fill<int64_t>(args.by_group, 2 * rows * groups, 0);
  visit_bounds(args.intervals, [&](auto tag) {
    using Tag = decltype(tag);
    const Tiling tiling(args.group, kSegment, Simd<typename Tag::Scalar>::width,
                        groups < useful ? useful : 1);
    parallel_for(groups * tiling.count, useful, [&](int64_t begin, int64_t end, int) {
      Buffer<int64_t> by_row(2 * rows);
      for (int64_t tile = begin; tile < end;) {
        const int64_t group = tile / tiling.count;
        fill<int64_t>(by_row, 2 * rows, 0);
        for (; tile < end && tile / tiling.count == group; ++tile) {
          Segment cells = tiling.segment(0, tile % tiling.count);
          cells.col += group * args.group;
          TileCounter<Tag>(args, cells).run(by_row);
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
