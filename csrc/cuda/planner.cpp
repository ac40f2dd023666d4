#include "cuda/planner.h"

#include <algorithm>
#include <cmath>

#include "core/elements.h"

namespace cpfast::cuda {
namespace {

// Blocks count in 32 bits. Parts are rounded, so they are planned well within that.
constexpr int64_t kMaxPartEntries = int64_t{1} << 30;
// Beyond this, the histograms of a split radix selection would take more than 256 MiB.
constexpr int64_t kMaxSplitPools = 1 << 17;
// A forced split has first, middle and last parts wherever the shape allows.
constexpr int64_t kForcedParts = 3;

Axis cut(int64_t size, int64_t tile, int64_t part = INT64_MAX) {
  tile = lesser(tile, size);
  part = lesser(part, tile);
  return {size, tile, part, ceil_div(size, tile), ceil_div(tile, part)};
}

int lanes_for(int64_t wanted, int most) {
  int lanes = 1;
  while (lanes < wanted && lanes < most) lanes *= 2;
  return lanes;
}

int64_t tile_entries(const Grid& grid) { return grid.rows.tile * grid.cols.tile; }

class Planner {
 public:
  Planner(const Problem& problem, const Tuning& tuning)
      : problem_(problem),
        tuning_(tuning),
        limits_(tuning.thresholds),
        bytes_(element_size(problem.compute)),
        width_(kPieceBytes / bytes_) {}

  Plan elementwise() const {
    const int across = lanes_for(ceil_div(problem_.cols, width_), kSmallBlock);
    const bool along_row = across == kSmallBlock && problem_.rows < kPieces;
    const Axis rows = cut(problem_.rows, along_row ? 1 : kSmallBlock / across * kPieces);
    const Axis cols = cut(problem_.cols, across * width_ * (along_row ? kPieces : 1));
    return {Algorithm::direct, arrange(rows, cols, kSmallBlock), kSmallBlock};
  }

  Plan select() const {
    const bool narrow =
        problem_.cols < limits_.top_min_cols && problem_.rows > limits_.top_narrow_max_rows;
    const bool wanted = problem_.depth <= limits_.top_max_depth && !narrow;
    if (fits_registers() && choose(wanted, forces_top(), forces_radix())) return top();
    // A long column that is contiguous is read in wide pieces as a row of the transpose.
    if (!problem_.column_major || problem_.rows < kWarp) return radix();
    Problem flipped{Operation::select_pooled, problem_.cols, problem_.rows, problem_.compute};
    flipped.group = problem_.rows;
    flipped.per_row = true;
    Plan plan = Planner(flipped, tuning_).radix();
    plan.transposed = true;
    return plan;
  }

  Plan top() const {
    const int64_t rows = problem_.rows, cols = problem_.cols, depth = problem_.depth;
    // One block merges a tile's lists, so past sqrt(rows / depth) parts it is the slower stage.
    const int64_t useful =
        std::min({to_fill(limits_.top_blocks_per_sm, ceil_div(cols, kTopBlock)),
                  rows / depth / limits_.top_rows_per_kept, rows / limits_.top_part_rows,
                  static_cast<int64_t>(std::sqrt(rows / depth))});
    const bool split = fits_registers() &&
                       choose(useful > 1, forces(Algorithm::top_split), forces(Algorithm::top));
    const int64_t part_rows = split ? ceil_div(rows, parts_of_split(useful)) : rows;
    Plan plan{split ? Algorithm::top_split : Algorithm::top, top_grid(rows, cols, part_rows),
              kTopBlock};
    plan.depth = depth;
    if (split) plan.workspace_bytes = plan.grid.parts() * cols * (8 + depth * bytes_);
    return plan;
  }

  Plan radix() const {
    const int64_t pools = problem_.cols / problem_.group * (problem_.per_row ? problem_.rows : 1);
    Plan plan = radix_tiles(problem_.weighted ? kMaxTilePools / 2 : kMaxTilePools);
    const int64_t entries = tile_entries(plan.grid);
    const int64_t useful = lesser(to_fill(limits_.radix_blocks_per_sm, plan.grid.tiles()),
                                  entries / limits_.radix_part_entries);
    const bool split = pools <= kMaxSplitPools &&
                       choose(useful > 1, forces(Algorithm::radix_split), forces(Algorithm::radix));
    if (!split && entries <= kMaxPartEntries) return cached_if_possible(plan);
    plan.algorithm = Algorithm::radix_split;
    plan.grid = subdivide(plan.grid, parts_of_split(useful));
    plan.workspace_bytes = pools * (kBins * 8 + sizeof(RadixState));
    return plan;
  }

  Plan reduce_groups() const {
    const Axis cols = cut(problem_.cols, problem_.group, round_up(limits_.reduce_part_cols, 4));
    const int lanes = lanes_for(ceil_div(cols.part, width_ * kPieces), kWarp);
    const Grid grid{cut(problem_.rows, 1), cols, lanes, lanes, true};
    if (cols.parts == 1) return {Algorithm::direct, grid, kSmallBlock};
    return {Algorithm::split, grid, kSmallBlock, grid.teams() * 16};
  }

  Plan coverage() const {
    const Axis cols = cut(problem_.cols, kWarp * width_);
    const int64_t rows = problem_.rows;
    const int64_t useful =
        lesser(to_fill(limits_.warps_per_sm, cols.tiles), rows / limits_.coverage_part_rows);
    if (!splits(useful)) {
      return {Algorithm::direct, {cut(rows, rows), cols, kWarp, kWarp, false}, kSmallBlock};
    }
    const int64_t part_rows = round_up(ceil_div(rows, parts_of_split(useful)), kPieces);
    const Grid grid{cut(rows, rows, part_rows), cols, kWarp, kWarp, false};
    return {Algorithm::split, grid, kSmallBlock, grid.parts() * problem_.cols * (8 + 3 * 4)};
  }

  Plan update_moments() const {
    const Axis rows = cut(problem_.rows, problem_.rows);
    return {Algorithm::direct, {rows, cut(problem_.cols, kWarp * width_), kWarp, kWarp, false}};
  }

  Plan gaussian_sums() const {
    const Grid whole =
        arrange(cut(problem_.rows, problem_.rows), cut(problem_.cols, problem_.group), kWarp);
    const int64_t entries = tile_entries(whole);
    const int64_t useful = lesser(to_fill(limits_.warps_per_sm, whole.tiles()),
                                  entries / limits_.gaussian_part_entries);
    if (!splits(useful) && entries <= kMaxPartEntries) return {Algorithm::direct, whole};
    const Grid grid = subdivide(whole, parts_of_split(useful));
    return {Algorithm::split, grid, kBlock, grid.teams() * kGaussianSums * 8};
  }

 private:
  bool forces(Algorithm algorithm) const { return tuning_.algorithm == name_of(algorithm); }
  bool forces_top() const { return forces(Algorithm::top) || forces(Algorithm::top_split); }
  bool forces_radix() const { return forces(Algorithm::radix) || forces(Algorithm::radix_split); }
  static bool choose(bool wanted, bool forced, bool barred) {
    return forced || (wanted && !barred);
  }
  bool splits(int64_t useful) const {
    return choose(useful > 1, forces(Algorithm::split), forces(Algorithm::direct));
  }
  static int64_t parts_of_split(int64_t useful) { return useful > 1 ? useful : kForcedParts; }

  bool fits_registers() const { return problem_.depth <= kTopBytes / bytes_; }

  // The parts into which to cut each tile for every multiprocessor to have `per_sm`.
  int64_t to_fill(int64_t per_sm, int64_t tiles) const {
    return ceil_div(per_sm * tuning_.multiprocessors, tiles);
  }

  Grid arrange(const Axis& rows, const Axis& cols, int lanes) const {
    const bool along_row = cols.part > lanes * width_ && rows.part < kPieces;
    return {rows, cols, lanes, lanes_for(ceil_div(cols.part, width_), lanes), along_row};
  }

  // Cuts each tile into about `parts`, by rows as far as they go.
  Grid subdivide(const Grid& grid, int64_t parts) const {
    parts = greater(parts, ceil_div(tile_entries(grid), kMaxPartEntries));
    const int64_t part_rows = round_up(ceil_div(grid.rows.tile, parts), kPieces);
    const Axis rows = cut(grid.rows.size, grid.rows.tile, part_rows);
    const int64_t col_parts = part_rows > kPieces ? 1 : greater<int64_t>(parts / rows.parts, 1);
    const int64_t part_cols = round_up(ceil_div(grid.cols.tile, col_parts), kWarp);
    return arrange(rows, cut(grid.cols.size, grid.cols.tile, part_cols), grid.lanes);
  }

  // Tiles of at most `pools` pools: wide enough to coalesce, or large enough to occupy a block.
  Plan radix_tiles(int pools) const {
    const int64_t group = problem_.group;
    const int64_t wanted = problem_.per_row ? kMaxSharedTileCols / group : ceil_div(pools, group);
    const Axis cols = cut(problem_.cols, std::clamp<int64_t>(wanted, 1, pools) * group);
    const int64_t groups = cols.tile / group;
    const int64_t filling = greater<int64_t>(kBlock * kPieces * width_ / cols.tile, 1);
    const Axis rows =
        cut(problem_.rows, problem_.per_row ? lesser(pools / groups, filling) : problem_.rows);
    Plan plan{Algorithm::radix, arrange(rows, cols, kBlock)};
    plan.tile_pools = static_cast<int>(groups * (problem_.per_row ? rows.tile : 1));
    plan.shared_bytes = radix_layout(plan.tile_pools, problem_.weighted).keys;
    return plan;
  }

  // A narrower tile that reads its input once beats a wide one that reads it for every digit.
  Plan cached_if_possible(const Plan& widest) const {
    for (int pools = widest.tile_pools; pools > 0; pools /= 2) {
      Plan plan = pools == widest.tile_pools ? widest : radix_tiles(pools);
      const Grid& grid = plan.grid;
      if (grid.cols.tile < widest.grid.cols.tile &&
          grid.cols.tile * bytes_ < limits_.radix_min_tile_bytes)
        break;
      const int64_t patches =
          ceil_div(grid.rows.tile, kBlock / grid.across * (grid.along_row ? 1 : kPieces)) *
          ceil_div(grid.cols.tile, grid.across * width_ * (grid.along_row ? kPieces : 1));
      const int64_t bytes = plan.shared_bytes + patches * kBlock * kPieces * kPieceBytes;
      if (bytes > kMaxSharedBytes) continue;
      plan.shared_bytes = static_cast<int>(bytes);
      plan.cached = true;
      return plan;
    }
    return widest;
  }

  const Problem& problem_;
  const Tuning& tuning_;
  const Thresholds& limits_;
  const int64_t bytes_;  // of a score
  const int64_t width_;  // the cells of a piece
};

}  // namespace

Grid top_grid(int64_t rows, int64_t cols, int64_t part_rows) {
  return {cut(rows, rows, part_rows), cut(cols, kTopBlock), kTopBlock, kTopBlock, false};
}

Plan make_plan(const Problem& problem, const Tuning& tuning) {
  const Planner planner(problem, tuning);
  switch (problem.operation) {
    case Operation::select:
      return planner.select();
    case Operation::select_pooled:
      return planner.radix();
    case Operation::keep_largest:
      return planner.top();
    case Operation::reduce_groups:
      return planner.reduce_groups();
    case Operation::coverage:
      return planner.coverage();
    case Operation::update_moments:
      return planner.update_moments();
    case Operation::gaussian_sums:
      return planner.gaussian_sums();
    default:
      return planner.elementwise();
  }
}

}  // namespace cpfast::cuda
