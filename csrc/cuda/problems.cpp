// What the planner needs to know of each operation, and the names by which Python knows its terms.
#include "core/rank.h"
#include "cuda/planner.h"

namespace cpfast::cuda {
namespace {

template <class Shaped>
Problem shaped_like(Operation operation, const Shaped& input, int64_t group = 1) {
  Problem problem{operation, input.rows, input.cols, input.compute};
  problem.group = group;
  return problem;
}

}  // namespace

Problem problem_of(const ScoresArgs& args) { return shaped_like(Operation::scores, args.source); }

Problem problem_of(const SelectArgs& args) {
  Problem problem = shaped_like(Operation::select, args.source);
  problem.depth = depth_needed(args);
  problem.column_major = args.source.truth.row_stride == 1;
  return problem;
}

Problem problem_of(const SelectPooledArgs& args) {
  Problem problem = shaped_like(Operation::select_pooled, args.source, args.group);
  // Ranks that lie on the device are planned for as medians, whose windows are the widest.
  const int64_t size = args.group * (args.per_row ? 1 : args.source.rows);
  problem.depth = args.ranks ? size : greater<int64_t>(size + 1 - rank_among(args.rank, size), 1);
  problem.per_row = args.per_row;
  problem.weighted = args.cell_weights || args.row_weights;
  return problem;
}

Problem problem_of(const KeepLargestArgs& args) {
  Problem problem = shaped_like(Operation::keep_largest, args.source);
  problem.depth = args.depth;
  return problem;
}

Problem problem_of(const ReduceGroupsArgs& args) {
  return shaped_like(Operation::reduce_groups, args.source, args.group);
}

Problem problem_of(const BoundsArgs& args) {
  return shaped_like(Operation::bounds, args.intervals);
}

Problem problem_of(const CoverageArgs& args) {
  return shaped_like(Operation::coverage, args.intervals, args.group);
}

Problem problem_of(const UpdateMomentsArgs& args) {
  return {Operation::update_moments, args.rows, args.cols};
}

Problem problem_of(const GaussianSumsArgs& args) {
  Problem problem{Operation::gaussian_sums, args.rows, args.cols, DType::float32};
  for (const Matrix& operand : {args.mean, args.std, args.truth}) {
    if (operand.dtype == DType::float64) problem.compute = DType::float64;
  }
  problem.group = args.group;
  return problem;
}

const char* name_of(Algorithm algorithm) {
  constexpr const char* names[] = {"direct", "split",  "top",         "top_split",
                                   "bisect", "window", "window_split"};
  return names[static_cast<int>(algorithm)];
}

std::vector<Algorithm> algorithms_of(Operation operation) {
  switch (operation) {
    case Operation::select:
      return {Algorithm::top, Algorithm::bisect, Algorithm::window, Algorithm::window_split};
    case Operation::select_pooled:
      return {Algorithm::window, Algorithm::window_split};
    case Operation::keep_largest:
      return {Algorithm::top, Algorithm::top_split};
    case Operation::coverage:
    case Operation::gaussian_sums:
      return {Algorithm::direct, Algorithm::split};
    default:
      return {};
  }
}

const std::map<std::string, Operation>& operations_by_name() {
  static const std::map<std::string, Operation> operations = {
      {"scores", Operation::scores},
      {"select", Operation::select},
      {"select_pooled", Operation::select_pooled},
      {"keep_largest", Operation::keep_largest},
      {"reduce_groups", Operation::reduce_groups},
      {"bounds", Operation::bounds},
      {"coverage", Operation::coverage},
      {"update_moments", Operation::update_moments},
      {"gaussian_sums", Operation::gaussian_sums},
  };
  return operations;
}

const std::map<std::string, int64_t Thresholds::*>& thresholds_by_name() {
  static const std::map<std::string, int64_t Thresholds::*> thresholds = {
      {"top_cols_per_sm", &Thresholds::top_cols_per_sm},
      {"bisect_max_rows", &Thresholds::bisect_max_rows},
      {"top_blocks_per_sm", &Thresholds::top_blocks_per_sm},
      {"top_rows_per_kept", &Thresholds::top_rows_per_kept},
      {"top_part_rows", &Thresholds::top_part_rows},
      {"window_split_entries", &Thresholds::window_split_entries},
      {"window_min_tile_bytes", &Thresholds::window_min_tile_bytes},
      {"window_sample_step", &Thresholds::window_sample_step},
      {"warps_per_sm", &Thresholds::warps_per_sm},
      {"coverage_part_rows", &Thresholds::coverage_part_rows},
      {"gaussian_part_entries", &Thresholds::gaussian_part_entries},
      {"reduce_part_cols", &Thresholds::reduce_part_cols},
  };
  return thresholds;
}

}  // namespace cpfast::cuda
