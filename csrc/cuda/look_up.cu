// A block copies the tables of a few columns to shared memory, and searches them for every row.
// A table that is too long for that, or that serves few rows, is searched where it lies.
#include "core/score.h"
#include "cuda/columns.cuh"
#include "cuda/tables.h"

namespace cpfast::cuda {
namespace {

constexpr int kThreads = 512;
// With fewer samples than one for this many entries, a copy would move more than the searches.
constexpr int kEntriesForEachSample = 32;

template <class C>
CPFAST_DEVICE Rows<C> read_scores(const Source& source, const Stretch& stretch) {
  using L = OneLane<C>;
  Rows<C> values = stretch.read(source.truth, C{0});
  const Rows<C> pred = stretch.read(source.pred, C{0}), scale = stretch.read(source.scale, C{1});
  stretch.keep_observed(source.mask, values);
  const auto score_by = [&](auto tag, const Rows<C>& upper) {
    using Tag = decltype(tag);
#pragma unroll
    for (int i = 0; i < kColumnRows; ++i) {
      values[i] = from_key<L>(
          score_key<L, Tag::score, Tag::scaled>(values[i], pred[i], upper[i], scale[i]));
    }
  };
  // Only the usual score has a copy without the division. To divide by 1 changes nothing.
  if (source.score == Score::above) {
    source.scale.data ? score_by(ScoreTag<Score::above, true>{}, pred)
                      : score_by(ScoreTag<Score::above, false>{}, pred);
  } else if (source.score == Score::below) {
    score_by(ScoreTag<Score::below, true>{}, pred);
  } else if (source.score != Score::value) {
    // The absolute error is that of an interval of no width.
    const Matrix& upper = source.score == Score::interval ? source.upper : source.pred;
    score_by(ScoreTag<Score::interval, true>{}, stretch.read(upper, C{0}));
  }
  return values;
}

template <bool inclusive, class C>
CPFAST_DEVICE Rows<int> count_in_place(const C* column, int64_t cols, int count,
                                       const Rows<C>& scores) {
  Rows<int> places{};
#pragma unroll 1
  for (int span = count + 1; span > 1; span -= span >> 1) {
#pragma unroll
    for (int i = 0; i < kColumnRows; ++i) {
      const C entry = __ldg(column + (places[i] + (span >> 1) - 1) * cols);
      if (inclusive ? entry <= scores[i] : entry < scores[i]) places[i] += span >> 1;
    }
  }
  return places;
}

// A tile is 1 << shift columns wide.
template <class C>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 4 ? 2 : 1)
    look_up_kernel(const __grid_constant__ LookUpArgs args, int shift, bool copied) {
  const Source& source = args.source;
  const TableTile<C> tile{0, static_cast<int>(args.table.rows), shift};
  const int64_t col = (int64_t{blockIdx.x} << shift) + tile.cell();
  const int count = count_of(args.table, col, source.cols);
  if (copied) tile.copy(args.table, col, source.cols, count);
  if (col >= source.cols) return;
#pragma unroll 1
  for (int64_t row = (threadIdx.x >> shift) * kColumnRows; row < source.rows;
       row += (blockDim.x >> shift) * kColumnRows) {
    const Stretch stretch{row, col,
                          static_cast<int>(lesser<int64_t>(source.rows - row, kColumnRows))};
    const Rows<C> scores = read_scores<C>(source, stretch);
    Rows<int> below, through;
    if (copied) {
      below = through = tile.template search<false>(scores);
      bool tied = false;
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        if (below[i] < count * tile.pitch()) tied |= tile.at(below[i]) == scores[i];
      }
      if (tied) through = tile.template search<true>(scores);
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        below[i] = tile.row_of(below[i]), through[i] = tile.row_of(through[i]);
      }
    } else {
      const C* const column = static_cast<const C*>(args.table.entries) + col;
      below = count_in_place<false>(column, source.cols, count, scores);
      through = count_in_place<true>(column, source.cols, count, scores);
    }
    int64_t at = row * source.cols + col;
#pragma unroll
    for (int i = 0; i < kColumnRows; ++i, at += source.cols) {
      if (i >= stretch.held) break;
      args.below[at] = scores[i] == scores[i] ? below[i] : -1;
      args.through[at] = scores[i] == scores[i] ? through[i] : -1;
    }
  }
}

}  // namespace

void run(const LookUpArgs& args, void* stream) {
  const Source& source = args.source;
  const Card card = current_card();
  const int64_t column_bytes = args.table.rows * element_size(source.compute);
  const bool copied = source.rows * kEntriesForEachSample >= args.table.rows &&
                      4 * column_bytes <= card.shared_bytes;
  // The widest tile that leaves room for a second block and gives every multiprocessor work.
  int shift = 5;
  const auto bytes = [&] { return static_cast<size_t>(copied ? column_bytes << shift : 0); };
  while (shift > 3 && (2 * bytes() + 1024 > size_t(card.shared_bytes) ||
                       source.cols >> shift < card.multiprocessors)) {
    --shift;
  }
  while (bytes() > size_t(card.shared_bytes) || source.cols <= (1 << shift) / 2) --shift;
  const int64_t useful = round_up(ceil_div(source.rows, kColumnRows) << shift, kWarp);
  const int threads = static_cast<int>(copied ? kThreads : lesser<int64_t>(useful, kThreads));
  visit_compute(source.compute, [&](auto zero) {
    launch({"look_up", ceil_div(source.cols, 1 << shift), threads, bytes()}, stream,
           look_up_kernel<decltype(zero)>, args, shift, copied);
  });
}

}  // namespace cpfast::cuda
