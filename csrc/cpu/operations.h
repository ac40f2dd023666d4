// The kernels of one instruction set. Each is defined in the file of its name.
#pragma once

#include "cpu/kernels.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

void scores(const ScoresArgs& args, int threads);
void select(const SelectArgs& args, cpu::Algorithm algorithm, int threads);
void select_by_network(const SelectArgs& args, int threads);
void select_by_bytes(const SelectArgs& args, int threads);
void select_by_bisection(const SelectArgs& args, int64_t first_col, int64_t cols, int threads);
void select_pooled(const SelectPooledArgs& args, cpu::Algorithm algorithm, int threads);
void keep_largest(const KeepLargestArgs& args, int threads);
void sort(const SortArgs& args, int threads);
void look_up(const LookUpArgs& args, int threads);
void crps(const CrpsArgs& args, int threads);
void reduce_groups(const ReduceGroupsArgs& args, int threads);
void bounds(const BoundsArgs& args, int threads);
void coverage(const CoverageArgs& args, int threads);
void update_moments(const UpdateMomentsArgs& args, int threads);
void gaussian_sums(const GaussianSumsArgs& args, int threads);
void reduce_meshes(const ReduceMeshesArgs& args, int threads);
void bin_meshes(const BinMeshesArgs& args, int threads);
void pick_digits(const PickDigitsArgs& args, int threads);
void ensemble_sums(const EnsembleSumsArgs& args, int threads);
void dropout(const DropoutArgs& args, int threads);
void pointwise(const PointwiseArgs& args, int threads);
void spectral(const SpectralArgs& args, int threads);
void group_norm(const GroupNormArgs& args, int threads);

// Cuts columns into tiles of at most `widest`, a multiple of `unit`, evenly over the threads.
struct Tiling {
  Tiling(int64_t cols, int64_t widest, int64_t unit, int threads)
      : cols(cols),
        width(round_up(ceil_div(cols, round_up(ceil_div(cols, widest), threads)), unit)),
        count(ceil_div(cols, width)) {}

  Segment segment(int64_t row, int64_t tile) const {
    return {row, tile * width, lesser(width, cols - tile * width)};
  }

  int64_t cols;
  int64_t width;
  int64_t count;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
