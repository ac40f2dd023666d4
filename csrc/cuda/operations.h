// The operations of core/args.h on the current CUDA device. Each queues its kernels and returns;
// none allocates or waits.
#pragma once

#include "core/ensembles.h"
#include "core/layers.h"
#include "core/meshes.h"
#include "cuda/planner.h"

namespace cpfast::cuda {

struct Job {
  Plan plan;
  void* workspace;  // plan.workspace_bytes, uninitialised, aligned to 16
  void* stream;
};

void run(const ScoresArgs& args, const Job& job);
void run(const SelectArgs& args, const Job& job);
void run(const SelectPooledArgs& args, const Job& job);
void run(const KeepLargestArgs& args, const Job& job);
void run(const ReduceGroupsArgs& args, const Job& job);
void run(const BoundsArgs& args, const Job& job);
void run(const CoverageArgs& args, const Job& job);
void run(const UpdateMomentsArgs& args, const Job& job);
void run(const GaussianSumsArgs& args, const Job& job);
void run(const ReduceMeshesArgs& args, void* stream);
void run(const BinMeshesArgs& args, void* stream);
void run(const PickDigitsArgs& args, void* stream);
void run(const EnsembleSumsArgs& args, void* stream);
void run(const DropoutArgs& args, void* stream);
void run(const PointwiseArgs& args, void* stream);
void run(const MixModesArgs& args, void* stream);
void run(const TruncatedDftArgs& args, void* stream);
void run(const LineDftArgs& args, void* stream);
void run(const GroupNormArgs& args, void* stream);

// Whether the pointwise kernel can hold this chain in shared memory. Only sizes are looked at.
bool fits(const PointwiseArgs& args);

}  // namespace cpfast::cuda
