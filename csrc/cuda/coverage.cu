// A warp walks down a strip of columns, with the sums of each cell in registers. The sums of each
// group in a row are formed across the lanes, so a group costs one write for each strip it meets.
#include "cuda/intervals.cuh"
#include "cuda/parts.h"

namespace cpfast::cuda {
namespace {

// Where groups begin and end among a lane's columns.
template <class C>
class Segments {
  static constexpr int width = kWidth<C>;

 public:
  CPFAST_DEVICE Segments(int64_t group, const Team& team) {
    const int64_t col = team.cols.begin + team.lane * width;
    first_group_ = lesser(col, team.cols.end - 1) / group;
    int64_t offset = col % group;  // of the column in its group
    const int64_t length = team.cols.end - team.cols.begin;
    single_ = team.cols.begin % group + length <= group;
    exact_ = length == group;
    continues_ = team.lane > 0 && offset > 0;
#pragma unroll
    for (int j = 0; j < width; ++j) {
      const bool last = offset == group - 1;
      const bool ends = col + j < team.cols.end && (last || col + j == team.cols.end - 1);
      const int own = team.lane * width + j;  // columns of the strip before this one
      ends_ |= unsigned{ends} << j;
      whole_ |= unsigned{last && offset <= own} << j;
      if (j == width - 1) reach_ = static_cast<int>(lesser<int64_t>(offset, own)) / width;
      offset = last ? 0 : offset + 1;
    }
  }

  // Whether the strip lies in one group, and whether it has a group's length.
  CPFAST_DEVICE bool single() const { return single_; }
  CPFAST_DEVICE bool exact() const { return exact_; }
  CPFAST_DEVICE int64_t first_group() const { return first_group_; }

  // Sums value(j) over each group's columns in the strip, and has the lane with the last of them
  // call emit(group, sum, whether the strip holds the whole group). The whole warp must call it.
  template <class Value, class Emit>
  CPFAST_DEVICE void sum(Value value, Emit emit) const {
    Count tail = 0;
#pragma unroll
    for (int j = 0; j < width; ++j) tail = j < width - 1 && ends_ >> j & 1 ? 0 : tail + value(j);
    const Count before = __shfl_up_sync(kAllLanes, running_sum(tail, reach_), 1);
    if (!ends_) return;
    Count sum = continues_ ? before : 0;
    int64_t group = first_group_;
#pragma unroll
    for (int j = 0; j < width; ++j) {
      sum += value(j);
      if (!(ends_ >> j & 1)) continue;
      emit(group++, sum, whole_ >> j & 1);
      sum = 0;
    }
  }

 private:
  int64_t first_group_;
  bool single_, exact_;
  unsigned ends_ = 0, whole_ = 0;  // a bit for each column
  int reach_ = 0;                  // the lanes before this one that share its last group
  bool continues_;                 // its first group has columns in the lane before
};

// A column's verdicts on a patch, a byte for each row: four say covered, and four observed. A
// strip has fewer than 256 columns, so these add across it without a carry.
using Verdicts = Count;
constexpr int kVerdicts = 2 * kPieces;

template <class C>
CPFAST_DEVICE void add_to_groups(const CoverageArgs& args, int64_t groups, const Patch<C>& patch,
                                 int rows, const Segments<C>& segments,
                                 const Verdicts (&verdicts)[kWidth<C>]) {
  const auto add = [&](int byte, int64_t group, Count sum, bool whole) {
    const int64_t row = byte / kPieces * args.intervals.rows + patch.row_of(byte % kPieces);
    Count* const total = reinterpret_cast<Count*>(args.by_group) + row * groups + group;
    if (byte % kPieces >= rows) return;
    if (whole) {
      *total = sum;
    } else {
      atomicAdd(total, sum);
    }
  };
  if (!args.cell_weights && segments.single()) {
    // The usual case. Every lane gets the sums, so that eight can write one each.
    Verdicts sums = 0;
#pragma unroll
    for (int j = 0; j < kWidth<C>; ++j) sums += verdicts[j];
    sums = combine_lanes(sums, kWarp, Sum{});
    const int byte = threadIdx.x % kWarp;
    if (byte < kVerdicts)
      add(byte, segments.first_group(), sums >> 8 * byte & 0xFF, segments.exact());
    return;
  }
  if (!args.cell_weights) {
    return segments.sum([&](int j) { return verdicts[j]; },
                        [&](int64_t group, Verdicts sums, bool whole) {
#pragma unroll 1
                          for (int byte = 0; byte < kVerdicts; ++byte) {
                            add(byte, group, sums >> 8 * byte & 0xFF, whole);
                          }
                        });
  }
  Count weights[kWidth<C>];
#pragma unroll
  for (int j = 0; j < kWidth<C>; ++j)
    weights[j] = verdicts[j] ? args.cell_weights[patch.col + j] : 0;
#pragma unroll 1
  for (int byte = 0; byte < kVerdicts; ++byte) {
    segments.sum([&](int j) { return verdicts[j] >> 8 * byte & 1 ? weights[j] : 0; },
                 [&](int64_t group, Count sum, bool whole) { add(byte, group, sum, whole); });
  }
}

struct CellSums {
  int covered, observed, failed;
  double width;
};

template <class C>
CPFAST_DEVICE void judge(const Values<C>& truth, const Bounds<C>& bounds, const Radii<C, 1>& radii,
                         CellSums (&cells)[kWidth<C>], Verdicts (&verdicts)[kWidth<C>]) {
  using L = OneLane<C>;
#pragma unroll
  for (int j = 0; j < kWidth<C>; ++j) {
    unsigned covered = 0, observed = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Interval<L> interval{bounds.lower(i, j), bounds.upper(i, j)};
      const bool counts = (truth(i, j) == truth(i, j)) & (radii.above(0, j) == radii.above(0, j));
      if (counts) observed |= 1u << 8 * i;
      if (counts & covers<L>(interval, truth(i, j))) covered |= 1u << 8 * i;
      if (counts & has_failed<L>(interval)) ++cells[j].failed;
      cells[j].width += counts ? interval_width<L>(interval) : 0;
    }
    cells[j].covered += __popc(covered);
    cells[j].observed += __popc(observed);
    verdicts[j] = Verdicts{observed} << 32 | covered;
  }
}

template <class C>
CPFAST_DEVICE Pending fetch_ahead(const CoverageArgs& args, const Patch<C>& patch) {
  return {fetch(args.truth, patch), fetch(args.intervals.pred, patch)};
}

// Writes args.by_cell and args.widths with a leading axis of parts.
template <class C>
__global__ void __launch_bounds__(kSmallBlock, 3)
    coverage_kernel(const CoverageArgs args, const Grid grid, int64_t groups) {
  const Team team = team_of(grid);
  if (!team.exists) return;
  const int64_t cols = grid.cols.size, col = team.cols.begin + team.lane * kWidth<C>;
  const Radii<C, 1> radii(args.intervals, Patch<C, 1>(0, col, 0, 0, 1, cols));
  const Segments<C> segments(args.group, team);
  CellSums cells[kWidth<C>] = {};
  const int rows = static_cast<int>(team.rows.end - team.rows.begin);
  const int steps = (rows - 1) / kPieces + 1;
  const auto patch_at = [&](int step) {
    return Patch<C>(team.rows.begin + int64_t{step} * kPieces, col, 1, 0, team.rows.end, cols);
  };
  // Blocks start at different rows, or their atomics would all queue for the same few sums.
  const int first = blockIdx.x * 5 % steps;
  int step = first;
  Pending pending = fetch_ahead(args, patch_at(step));
  do {
    const Patch<C> patch = patch_at(step);
    const Fetched<> mask = fetch_mask(args.mask, patch);
    const Bounds<C> bounds = bounds_of(args.intervals, patch, pending.pred, radii);
    const Values<C> truth = widen_truth(args.truth, pending.truth, args.mask, mask, patch);
    const int rows_left = rows - step * kPieces;
    step = step + 1 < steps ? step + 1 : 0;
    pending = fetch_ahead(args, patch_at(step == first ? steps : step));
    Verdicts verdicts[kWidth<C>];
    judge(truth, bounds, radii, cells, verdicts);
    add_to_groups(args, groups, patch, rows_left, segments, verdicts);
  } while (step != first);
  int32_t* const by_cell = args.by_cell + team.part * 3 * cols + col;
#pragma unroll
  for (int j = 0; j < kWidth<C>; ++j) {
    if (col + j >= cols) continue;
    by_cell[j] = cells[j].covered;
    by_cell[cols + j] = cells[j].observed;
    by_cell[2 * cols + j] = cells[j].failed;
    args.widths[team.part * cols + col + j] = cells[j].width;
  }
}

}  // namespace

void run(const CoverageArgs& args, const Job& job) {
  const Grid& grid = job.plan.grid;
  const int64_t cols = grid.cols.size, groups = cols / args.group;
  const bool split = job.plan.algorithm == Algorithm::split;
  CoverageArgs by_part = args;
  if (split) {
    by_part.widths = static_cast<double*>(job.workspace);
    by_part.by_cell = reinterpret_cast<int32_t*>(by_part.widths + grid.parts() * cols);
  }
  // Only a group that crosses strips is added to, and not simply written.
  if (grid.cols.tile % args.group != 0)
    clear(args.by_group, 2 * grid.rows.size * groups, job.stream);
  visit_compute(args.intervals.compute, [&](auto zero) {
    launch(launch_of("coverage", job.plan), job.stream, coverage_kernel<decltype(zero)>, by_part,
           grid, groups);
  });
  if (!split) return;
  sum_parts(by_part.widths, grid.parts(), cols, args.widths, job.stream);
  sum_parts(by_part.by_cell, grid.parts(), 3 * cols, args.by_cell, job.stream);
}

}  // namespace cpfast::cuda
