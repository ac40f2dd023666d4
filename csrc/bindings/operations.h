// Binds the operations of core/args.h for any back end. Python passes addresses as integers.
//
// A Backend has `static const char* run(const Args&, pybind11::handle context)` for each struct.
// It is called with the GIL, releases it for the work, and returns the algorithm's name.
// `context` is whatever python/cpfast/kernels/backends.py gives that back end.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/args.h"

namespace cpfast::bindings {

namespace py = pybind11;

using Address = uintptr_t;
using PyMatrix = std::tuple<Address, int, int64_t, int64_t>;
using PySource = std::tuple<int64_t, int64_t, int, int, std::array<PyMatrix, 5>>;
using PyIntervals = std::tuple<int64_t, int64_t, int, std::array<PyMatrix, 3>, Address, Address>;
using PyRank = std::array<int64_t, 4>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Matrix unpack(const PyMatrix& matrix) {
  const auto& [data, dtype, row_stride, col_stride] = matrix;
  return {at(data), static_cast<DType>(dtype), row_stride, col_stride};
}

inline Source unpack(const PySource& source) {
  const auto& [rows, cols, compute, score, m] = source;
  return {rows,
          cols,
          static_cast<DType>(compute),
          static_cast<Score>(score),
          unpack(m[0]),
          unpack(m[1]),
          unpack(m[2]),
          unpack(m[3]),
          unpack(m[4])};
}

inline Intervals unpack(const PyIntervals& intervals) {
  const auto& [rows, cols, compute, m, below, above] = intervals;
  return {rows,         cols,         static_cast<DType>(compute),
          unpack(m[0]), unpack(m[1]), unpack(m[2]),
          at(below),    at(above)};
}

inline Rank unpack(const PyRank& rank) { return {rank[0], rank[1], rank[2], rank[3]}; }

template <class Backend>
void bind_operations(py::module_& module) {
  module.def("scores", [](py::handle context, const PySource& source, Address scores) {
    return Backend::run(ScoresArgs{unpack(source), at(scores)}, context);
  });
  module.def("select", [](py::handle context, const PySource& source,
                          const std::vector<PyRank>& ranks, Address values, Address counts) {
    if (ranks.size() > kMaxRanks) throw std::length_error("select: too many ranks for one call");
    SelectArgs args{unpack(source), 0, {}, at(values), at<int64_t>(counts)};
    for (const PyRank& rank : ranks) args.ranks[args.rank_count++] = unpack(rank);
    return Backend::run(args, context);
  });
  module.def("select_pooled",
             [](py::handle context, const PySource& source, int64_t group, bool per_row,
                const PyRank& rank, Address ranks, Address cell_weights, Address row_weights,
                Address values, Address totals) {
               const SelectPooledArgs args{unpack(source),
                                           group,
                                           per_row,
                                           unpack(rank),
                                           at<int64_t>(ranks),
                                           at<int64_t>(cell_weights),
                                           at<int64_t>(row_weights),
                                           at(values),
                                           at<int64_t>(totals)};
               return Backend::run(args, context);
             });
  module.def("keep_largest", [](py::handle context, const PySource& source, int64_t depth,
                                Address kept, Address counts) {
    const KeepLargestArgs args{unpack(source), depth, at(kept), at<int64_t>(counts)};
    return Backend::run(args, context);
  });
  module.def("reduce_groups", [](py::handle context, const PySource& source, int64_t group,
                                 int reduction, Address weights, Address values, Address totals) {
    const ReduceGroupsArgs args{unpack(source),
                                group,
                                static_cast<Reduction>(reduction),
                                at<double>(weights),
                                at<double>(values),
                                at<double>(totals)};
    return Backend::run(args, context);
  });
  module.def("bounds",
             [](py::handle context, const PyIntervals& intervals, Address lower, Address upper) {
               return Backend::run(BoundsArgs{unpack(intervals), at(lower), at(upper)}, context);
             });
  module.def("coverage", [](py::handle context, const PyIntervals& intervals, const PyMatrix& truth,
                            const PyMatrix& mask, int64_t group, Address cell_weights,
                            Address by_cell, Address widths, Address by_group) {
    const CoverageArgs args{
        unpack(intervals),         unpack(truth),        unpack(mask),       group,
        at<int64_t>(cell_weights), at<int32_t>(by_cell), at<double>(widths), at<int64_t>(by_group)};
    return Backend::run(args, context);
  });
  module.def("update_moments",
             [](py::handle context, int64_t rows, int64_t cols, const PyMatrix& values,
                int64_t seen, Address mean, Address squares) {
               const UpdateMomentsArgs args{
                   rows, cols, unpack(values), seen, at<double>(mean), at<double>(squares)};
               return Backend::run(args, context);
             });
  module.def("gaussian_sums",
             [](py::handle context, int64_t rows, int64_t cols, const std::array<PyMatrix, 4>& m,
                int64_t group, int edge_count, Address edges, Address table, Address sums,
                Address counts, Address invalid) {
               if (edge_count > kMaxEdges) throw std::length_error("gaussian_sums: too many edges");
               const GaussianSumsArgs args{rows,
                                           cols,
                                           unpack(m[0]),
                                           unpack(m[1]),
                                           unpack(m[2]),
                                           unpack(m[3]),
                                           group,
                                           edge_count,
                                           at<double>(edges),
                                           at<double>(table),
                                           at<double>(sums),
                                           at<int64_t>(counts),
                                           at<int64_t>(invalid)};
               return Backend::run(args, context);
             });
}

}  // namespace cpfast::bindings
