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

inline int64_t owner_count(const Meshes& meshes) {
  return meshes.parts[meshes.count - 1].owner + 1;
}

inline void declare(const ReduceMeshesArgs& args) {
  declare(args.meshes);
  output(args.by_part, args.meshes.count * sizeof(Reduced));
  output(args.values, 8 * owner_count(args.meshes));
  output(args.totals, 8 * owner_count(args.meshes));
}

inline void declare(const BinMeshesArgs& args) {
  const MeshDigit& digit = args.digit;
  declare(args.meshes);
  input(args.units, 8 * owner_count(args.meshes));
  input(digit.prefixes, 8 * digit.pools);
  updated(digit.histograms, 8 * digit.pools * digit.bins);
}

inline void declare(const PickDigitsArgs& args) {
  const MeshDigit& digit = args.digit;
  input(args.ranks, 8 * digit.pools);
  input(args.totals, 8 * digit.pools);
  updated(digit.prefixes, 8 * digit.pools);
  updated(digit.passed, 8 * digit.pools);
  updated(digit.histograms, 8 * digit.pools * digit.bins);
  output(args.values, element_size(args.compute) * digit.pools);
}

inline void declare(const EnsembleSumsArgs& args) {
  for (int64_t group = 0; group < args.groups; ++group) {
    inputs(args, {group_of(args.truth, group), group_of(args.mask, group),
                  group_of(args.weights, group)});
    for (int k = 0; k < args.member_count; ++k) {
      inputs(args, {moved_by(group_of(args.members, group), k * args.member_stride)});
    }
  }
  output(args.sums, 8 * args.groups * args.parts * kEnsembleSums);
  output(args.rank_steps, 8 * args.groups * args.parts * (args.member_count + 2));
}

}  // namespace cpfast::emulated
