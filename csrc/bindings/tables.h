// Binds the operations of core/tables.h.
#pragma once

#include "bindings/operations.h"
#include "core/tables.h"

namespace cpfast::bindings {

template <class Backend>
void bind_tables(py::module_& module) {
  module.def("sort", [](py::handle context, const PySource& source, int64_t rank_count,
                        Address ranks, Address values, Address counts) {
    const SortArgs args{unpack(source), rank_count, at<Rank>(ranks), at(values),
                        at<int64_t>(counts)};
    return Backend::run(args, context);
  });
  module.def("look_up", [](py::handle context, const PySource& source, int64_t table_rows,
                           Address entries, Address counts, Address below, Address through) {
    const Table table{table_rows, at(entries), at<int64_t>(counts)};
    const LookUpArgs args{unpack(source), table, at<int32_t>(below), at<int32_t>(through)};
    return Backend::run(args, context);
  });
  module.def("crps",
             [](py::handle context, const PySource& source, int64_t table_rows, Address entries,
                Address counts, double low, double high, Address cell_weights, int64_t part_cols,
                Address by_cell, Address by_sample) {
               if (part_cols % kCrpsPartStep || part_cols > kMaxCrpsPart) {
                 throw std::length_error("crps: a part cannot have this many columns");
               }
               const Table table{table_rows, at(entries), at<int64_t>(counts)};
               const CrpsArgs args{unpack(source),
                                   table,
                                   low,
                                   high,
                                   at<double>(cell_weights),
                                   part_cols,
                                   at<double>(by_cell),
                                   at<double>(by_sample)};
               return Backend::run(args, context);
             });
}

}  // namespace cpfast::bindings
