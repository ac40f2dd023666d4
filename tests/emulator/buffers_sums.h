// The memory that the operations for metrics and meshes may touch.
#pragma once

#include "buffers.h"
#include "core/ensembles.h"
#include "core/meshes.h"

namespace cpfast::emulated {

inline void declare(const GaussianSumsArgs& args) {
  const int64_t groups = args.cols / args.group, bins = args.edge_count + 1;
  inputs(args, {args.mean, args.std, args.truth, args.mask});
  input(args.edges, 8 * args.edge_count);
  input(args.table, 2 * 8 * bins);
  output(args.sums, 8 * groups * kGaussianSums);
  output(args.counts, 8 * groups * bins);
  output(args.invalid, 8 * groups);
}

inline void declare(const Meshes& meshes) {
  input(meshes.parts, meshes.count * sizeof(MeshPart));
  for (const MeshPart* part = meshes.parts; part < meshes.parts + meshes.count; ++part) {
    const Source source = source_of(meshes, *part);
    declare(source);
    inputs(source, {operand_of(meshes, *part, kWeights)});
  }
}

inline void declare(const ReduceMeshesArgs& args) {
  declare(args.meshes);
  output(args.values, 8 * args.meshes.count);
  output(args.totals, 8 * args.meshes.count);
}

inline void declare(const BinMeshesArgs& args) {
  declare(args.meshes);
  input(args.units, 8 * args.meshes.count);
  input(args.lows, 8 * args.meshes.count);
  output(args.histograms, 8 * args.meshes.count * args.bins);
}

inline void declare(const EnsembleSumsArgs& args) {
  for (int64_t group = 0; group < args.groups; ++group) {
    inputs(args, {group_of(args.truth, group), group_of(args.mask, group),
                  group_of(args.weights, group)});
    for (int k = 0; k < args.member_count; ++k) {
      inputs(args, {moved_by(group_of(args.members, group), k * args.member_stride)});
    }
  }
  output(args.sums, 8 * part_count(args) * kEnsembleSums);
  output(args.rank_steps, 8 * part_count(args) * (args.member_count + 2));
}

}  // namespace cpfast::emulated
