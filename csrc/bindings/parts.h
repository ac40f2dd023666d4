// Binds the operations whose work Python cuts into parts: core/meshes.h and core/ensembles.h.
#pragma once

#include "bindings/operations.h"
#include "core/ensembles.h"
#include "core/meshes.h"

namespace cpfast::bindings {

using PyMeshes = std::tuple<int64_t, int, int, std::array<int, kMeshOperands>>;

inline Meshes unpack(const PyMeshes& given, Address parts) {
  const auto& [count, compute, score, dtypes] = given;
  Meshes meshes{
      count, at<MeshPart>(parts), static_cast<DType>(compute), static_cast<Score>(score), {}};
  for (int i = 0; i < kMeshOperands; ++i) meshes.dtypes[i] = static_cast<DType>(dtypes[i]);
  return meshes;
}

// The pools, the shift, the bins, and the address of the arrays, which follow one another.
using PyMeshDigit = std::tuple<int64_t, int, int, Address>;

inline MeshDigit unpack(const PyMeshDigit& given) {
  const auto& [pools, shift, bins, address] = given;
  if (bins > kMaxMeshBins) throw std::length_error("A digit of a mesh's scores has too many bins.");
  int64_t* const arrays = at<int64_t>(address);
  return {pools, shift, bins, at<uint64_t>(address), arrays + pools, arrays + 2 * pools};
}

template <class Backend>
void bind_parts(py::module_& module) {
  module.def("reduce_meshes", [](py::handle context, const PyMeshes& meshes, Address parts,
                                 int reduction, Address by_part, Address values, Address totals) {
    const ReduceMeshesArgs args{unpack(meshes, parts), static_cast<Reduction>(reduction),
                                at<Reduced>(by_part), at<double>(values), at<double>(totals)};
    return Backend::run(args, context);
  });
  module.def("bin_meshes", [](py::handle context, const PyMeshes& meshes, Address parts,
                              Address units, const PyMeshDigit& digit) {
    const BinMeshesArgs args{unpack(meshes, parts), at<double>(units), unpack(digit)};
    return Backend::run(args, context);
  });
  module.def("pick_digits", [](py::handle context, int compute, const PyMeshDigit& digit,
                               Address ranks, Address totals, Address values) {
    const PickDigitsArgs args{static_cast<DType>(compute), unpack(digit), at<int64_t>(ranks),
                              at<int64_t>(totals), at(values)};
    return Backend::run(args, context);
  });
  module.def("ensemble_sums",
             [](py::handle context, const std::array<int64_t, 4>& sizes, int compute, int count,
                int64_t stride, const std::array<PyMatrix, 4>& matrices,
                const std::array<int64_t, 4>& group_strides, Address sums, Address rank_steps) {
               const auto& [groups, rows, cols, parts] = sizes;
               if (count > kMaxMembers || rows * cols > parts * kMaxEnsemblePart) {
                 throw std::length_error("ensemble_sums: too many members, or too large a part");
               }
               const auto volume = [&](int i) {
                 return Volume{unpack(matrices[i]), group_strides[i]};
               };
               const EnsembleSumsArgs args{groups,
                                           rows,
                                           cols,
                                           parts,
                                           static_cast<DType>(compute),
                                           count,
                                           stride,
                                           volume(0),
                                           volume(1),
                                           volume(2),
                                           volume(3),
                                           at<double>(sums),
                                           at<int64_t>(rank_steps)};
               return Backend::run(args, context);
             });
}

}  // namespace cpfast::bindings
