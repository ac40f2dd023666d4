// The CPU kernels as their callers see them: one table of functions for each instruction set.
#pragma once

#include "core/args.h"
#include "core/ensembles.h"
#include "core/layers.h"
#include "core/meshes.h"
#include "core/tables.h"

namespace cpfast::cpu {

enum class Algorithm : int {
  automatic,
  network,  // select: each cell's largest scores, kept by sorting networks
  bytes,    // select: a byte for each score, counted in the cache
  bisect,   // select, select_pooled: the answer's bits, one count of all keys each
  bracket,  // select, select_pooled: one pass that keeps what lies between two sampled pivots
  radix,    // select, select_pooled: histograms of the keys' digits
};

// The most scores of a cell that `network` keeps.
constexpr int kNetworkDepth = 16;

struct Kernels {
  const char* name;
  void (*scores)(const ScoresArgs&, int threads);
  void (*select)(const SelectArgs&, Algorithm, int threads);
  void (*select_pooled)(const SelectPooledArgs&, Algorithm, int threads);
  void (*keep_largest)(const KeepLargestArgs&, int threads);
  void (*sort)(const SortArgs&, int threads);
  void (*look_up)(const LookUpArgs&, int threads);
  void (*crps)(const CrpsArgs&, int threads);
  void (*reduce_groups)(const ReduceGroupsArgs&, int threads);
  void (*bounds)(const BoundsArgs&, int threads);
  void (*coverage)(const CoverageArgs&, int threads);
  void (*update_moments)(const UpdateMomentsArgs&, int threads);
  void (*gaussian_sums)(const GaussianSumsArgs&, int threads);
  void (*reduce_meshes)(const ReduceMeshesArgs&, int threads);
  void (*bin_meshes)(const BinMeshesArgs&, int threads);
  void (*pick_digits)(const PickDigitsArgs&, int threads);
  void (*ensemble_sums)(const EnsembleSumsArgs&, int threads);
  void (*dropout)(const DropoutArgs&, int threads);
  void (*pointwise)(const PointwiseArgs&, int threads);
  void (*spectral)(const SpectralArgs&, int threads);
  void (*group_norm)(const GroupNormArgs&, int threads);
};

// The builds that this processor can run, slowest first, and then null.
const Kernels* const* supported_kernels();

// The algorithm to pass to a kernel: `wanted` if it can serve these arguments, else the fastest.
Algorithm plan(const SelectArgs& args, Algorithm wanted);
Algorithm plan(const SelectPooledArgs& args, Algorithm wanted);

}  // namespace cpfast::cpu
