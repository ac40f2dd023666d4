#include "cuda/planner.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/elements.h"

namespace cpfast::cuda {
namespace {

// Blocks count in 32 bits. Parts are rounded, so they are planned well within that.
constexpr int64_t kMaxPartEntries = int64_t{1} << 30;
// A split selection keeps no more than this of its blocks' stores, unless its counters would wrap.
constexpr int64_t kMaxSavedBytes = 256 << 20;
// The most patches that a lane reduces, while more lanes are to be had.
constexpr int64_t kReducedPatches = 4;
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
    const int64_t rows = problem_.rows, cols = problem_.cols;
    const bool wide = cols >= limits_.top_cols_per_sm * tuning_.card.multiprocessors;
    const bool to_window = forces(Algorithm::window) || forces(Algorithm::window_split);
    if (problem_.depth <= kTopBytes / bytes_ &&
        choose(wide, forces(Algorithm::top), to_window || forces(Algorithm::bisect))) {
      Plan plan{Algorithm::top, top_grid(rows, cols, rows), kTopBlock};
      plan.depth = problem_.depth;
      return plan;
    }
    if (const std::optional<Plan> plan = bisect();
        plan && choose(rows <= limits_.bisect_max_rows, forces(Algorithm::bisect), to_window))
      return *plan;
    // A long column that is contiguous is read in wide pieces as a row of the transpose.
    const bool transposed = problem_.column_major && rows >= kWarp;
    Problem pooled{Operation::select_pooled, transposed ? cols : rows, transposed ? rows : cols,
                   problem_.compute, problem_.depth};
    pooled.group = transposed ? rows : 1;
    pooled.per_row = transposed;
    Plan plan = Planner(pooled, tuning_).window();
    plan.transposed = transposed;
    return plan;
  }

  Plan keep_largest() const {
    const int64_t rows = problem_.rows, cols = problem_.cols, depth = problem_.depth;
    // One block merges a tile's lists, so past sqrt(rows / depth) parts it is the slower stage.
    const int64_t useful = std::min(
        {limits_.top_blocks_per_sm * tuning_.card.multiprocessors / ceil_div(cols, kTopBlock),
         rows / depth / limits_.top_rows_per_kept, rows / limits_.top_part_rows,
         static_cast<int64_t>(std::sqrt(rows / depth))});
    const bool split = choose(useful > 1, forces(Algorithm::top_split), forces(Algorithm::top));
    const int64_t part_rows = split ? ceil_div(rows, parts_of_split(useful)) : rows;
    Plan plan{split ? Algorithm::top_split : Algorithm::top, top_grid(rows, cols, part_rows),
              kTopBlock};
    if (split) plan.workspace_bytes = plan.grid.parts() * cols * (8 + depth * bytes_);
    return plan;
  }

  Plan window() const {
    Plan plan = best_window_tiles();
    // Pools that are small enough to share a block between their teams need no split.
    const int64_t parts = plan.grid.lanes == kBlock ? window_parts(plan) : 1;
    if (parts > 1) {
      const Grid cut_up = subdivide(plan.grid, parts);
      plan.algorithm = Algorithm::window_split;
      plan.grid.rows = cut_up.rows;
      plan.grid.cols = cut_up.cols;
      plan.workspace_bytes = plan.grid.tiles() * plan.slots * tally_bytes(bytes_, 8) +
                             plan.grid.teams() * saved_bytes(plan);
    } else if (patches_of(plan.grid) <= plan.store_patches) {
      plan.store_patches = static_cast<int>(patches_of(plan.grid));
      plan.sample_patches = 0;
    }
    plan.shared_bytes = layout_of(plan.slots, plan.store_patches).end;
    return plan;
  }

  Plan reduce_groups() const {
    // Even parts, and several patches to a lane, so that a few more cells add only a little time.
    const int64_t usual = limits_.reduce_part_cols;
    const int64_t parts = greater<int64_t>((problem_.group + usual / 2) / usual, 1);
    const Axis cols =
        cut(problem_.cols, problem_.group, round_up(ceil_div(problem_.group, parts), 4));
    const int lanes = lanes_for(ceil_div(cols.part, width_ * kPieces * kReducedPatches), kWarp);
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
  static bool choose(bool wanted, bool forced, bool barred) {
    return forced || (wanted && !barred);
  }
  bool splits(int64_t useful) const {
    return choose(useful > 1, forces(Algorithm::split), forces(Algorithm::direct));
  }
  static int64_t parts_of_split(int64_t useful) { return useful > 1 ? useful : kForcedParts; }

  // The parts into which to cut each tile for every multiprocessor to have `per_sm`.
  int64_t to_fill(int64_t per_sm, int64_t tiles) const {
    return ceil_div(per_sm * tuning_.card.multiprocessors, tiles);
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

  // The shared memory of a bisect or window block. The card sets 1 KiB aside for each, and a small
  // card holds only one.
  int shared_room() const {
    const int shared = tuning_.card.shared_bytes;
    return shared > 64 << 10 ? (shared + 1024) / kSelectBlocks - 1024 : shared;
  }

  bool fills_the_card(const Plan& plan) const {
    return 2 * plan.blocks() >= 3 * tuning_.card.multiprocessors;
  }

  // The fewest lanes to a column that hold it and fill the card, in a tile at most a warp of pieces
  // wide. None will do for a long column.
  std::optional<Plan> bisect() const {
    const int64_t rows = problem_.rows;
    const int64_t fewest =
        greater(ceil_div(rows, kBisectPatches * kPieces * width_), kBlock / kWarp / width_);
    for (int lanes = lanes_for(fewest, 2 * kWarp); lanes <= kWarp; lanes *= 2) {
      const int slots = kBlock / lanes;
      const int across = static_cast<int>(slots / width_);
      Plan plan{Algorithm::bisect,
                {cut(rows, rows), cut(problem_.cols, slots), kBlock, across, false}};
      const int64_t bytes = patches_of(plan.grid) * kBisectLine * kPieces * kPieceBytes;
      if (bytes > shared_room() || (lanes < kWarp && !fills_the_card(plan))) continue;
      plan.shared_bytes = static_cast<int>(bytes);
      plan.slots = slots;
      return plan;
    }
    return {};
  }

  int64_t patch_entries() const { return kBlock * kPieces * width_; }

  // The most that a thread reads of a tile.
  int64_t patches_of(const Grid& grid) const {
    return ceil_div(grid.rows.tile, grid.lanes / grid.across * (grid.along_row ? 1 : kPieces)) *
           ceil_div(grid.cols.tile, grid.across * width_ * (grid.along_row ? kPieces : 1));
  }

  WindowLayout layout_of(int slots, int patches) const {
    return {static_cast<int>(bytes_), problem_.weighted, slots, patches};
  }

  // Pools lie side by side where they can. A thread has the registers for one pool's weighted sums.
  bool shares_teams() const { return !problem_.per_row && !problem_.weighted; }

  // Tiles of `slots` pools, with the largest store that leaves room for the other blocks.
  Plan window_tiles(int slots) const {
    const int64_t rows = problem_.rows, cols = problem_.cols, group = problem_.group;
    const Axis down = cut(rows, problem_.per_row ? 1 : rows);
    Plan plan{Algorithm::window, shares_teams() ? arrange(down, cut(cols, slots * group), kBlock)
                                                : arrange(down, cut(cols, group), kBlock / slots)};
    plan.slots = slots;
    while (layout_of(slots, plan.store_patches + 1).end <= shared_room()) ++plan.store_patches;
    const int64_t sample = patches_of(plan.grid) / limits_.window_sample_step;
    plan.sample_patches = lesser<int64_t>(greater<int64_t>(sample, 1), plan.store_patches);
    return plan;
  }

  // How many stores it takes to hold a tile's windows, with room for chance.
  int64_t stores_needed(const Plan& plan) const {
    const int64_t patches = patches_of(plan.grid);
    if (patches <= plan.store_patches) return 1;
    const double size = 1.0 * problem_.group * (problem_.per_row ? 1 : problem_.rows);
    const double share = lesser(problem_.depth / size, 0.5);
    const double drawn = size * plan.sample_patches / patches;
    const int64_t cluster = sample_cluster(problem_.group, width_, plan.side_by_side());
    const double inside = 2 * sample_margin(drawn * share * (1 - share), cluster) / drawn;
    const double room = plan.store_patches * patch_entries() / plan.slots;
    return static_cast<int64_t>(std::ceil(1.5 * lesser(inside, 1.0) * size / room));
  }

  // What a block of a split keeps in the workspace: its store, and how full that is.
  int64_t saved_bytes(const Plan& plan) const {
    const WindowLayout layout = layout_of(plan.slots, plan.store_patches);
    return layout.end - layout.keys + 8;
  }

  // Parts for whole waves of blocks, and enough for each store to hold its windows; 1 for no split.
  int64_t window_parts(const Plan& plan) const {
    const int64_t tiles = plan.grid.tiles(), entries = tile_entries(plan.grid);
    const int64_t wave = kSelectBlocks * tuning_.card.multiprocessors;
    const int64_t most = kMaxSavedBytes / saved_bytes(plan) / tiles, needed = stores_needed(plan);
    const int64_t waves = needed <= most ? ceil_div(needed * tiles, wave) : 1;
    const int64_t parts = std::min({waves * wave / tiles, most, entries / patch_entries()});
    // A split repays its launches with the time of idle multiprocessors, or with a pass it saves.
    const int64_t sms = tuning_.card.multiprocessors, least = limits_.window_split_entries;
    const bool repays = (tiles < sms && entries > least * sms / (sms - tiles)) ||
                        (needed > 1 && entries > least * wave / tiles);
    const bool split =
        most >= kForcedParts &&
        choose(parts > 1 && repays, forces(Algorithm::window_split), forces(Algorithm::window));
    return split || entries > kMaxPartEntries ? parts_of_split(parts) : 1;
  }

  // The most pools to a tile with which its windows fit and every multiprocessor has work.
  Plan best_window_tiles() const {
    const int64_t group = problem_.group;
    int slots = lanes_for(problem_.cols / group * (problem_.per_row ? problem_.rows : 1), kLists);
    while (shares_teams() && slots > 1 && slots * group > kMaxTileCols) slots /= 2;
    for (;; slots /= 2) {
      const Plan plan = window_tiles(slots);
      if (slots == 1) return plan;
      if (plan.store_patches == 0) continue;
      if (shares_teams() && slots / 2 * group * bytes_ < limits_.window_min_tile_bytes) return plan;
      // A sample of one patch is too much of a tile of fewer than window_sample_step.
      const int64_t patches = patches_of(plan.grid);
      const bool fits =
          patches <= plan.store_patches ||
          (shares_teams() && patches >= limits_.window_sample_step && stores_needed(plan) == 1);
      if (fits && fills_the_card(plan)) return plan;
    }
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
      return planner.window();
    case Operation::keep_largest:
      return planner.keep_largest();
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
