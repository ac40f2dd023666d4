// The contents of the _cuda module. The tests' emulated module has the same.
#pragma once

#include <map>
#include <string>
#include <type_traits>

#include "bindings/layers.h"
#include "bindings/operations.h"
#include "bindings/parts.h"
#include "bindings/tables.h"
#include "cuda/device.h"
#include "cuda/operations.h"
#include "cuda/tables.h"

namespace cpfast::bindings {

using Overrides = std::map<std::string, int64_t>;
// The device, its stream, allocate(bytes) -> address, the algorithm and the thresholds.
using CudaContext = std::tuple<int, Address, py::object, std::string, Overrides>;

template <class T>
const T& look_up(const std::map<std::string, T>& known, const std::string& name, const char* kind) {
  const auto found = known.find(name);
  if (found != known.end()) return found->second;
  std::string names;
  for (const auto& entry : known) names += (names.empty() ? "" : ", ") + entry.first;
  throw py::value_error("The CUDA planner has no " + std::string(kind) + " '" + name +
                        "'. It has " + names + ".");
}

inline void require_within(const std::string& name, int64_t value, int64_t most,
                           int64_t least = 1) {
  if (value >= least && value <= most) return;
  throw py::value_error("The CUDA planner's " + name + " is " + std::to_string(value) +
                        ". It must be from " + std::to_string(least) + " to " +
                        std::to_string(most) + ".");
}

inline cuda::Thresholds thresholds_with(const Overrides& overrides) {
  cuda::Thresholds thresholds;
  for (const auto& [name, value] : overrides) {
    thresholds.*look_up(cuda::thresholds_by_name(), name, "threshold") = value;
    require_within(name, value, INT32_MAX);
  }
  return thresholds;
}

// A kernel with one algorithm and no workspace needs no plan, and takes the stream alone.
template <class Args, class = void>
constexpr bool kNeedsNoPlan = false;
template <class Args>
constexpr bool kNeedsNoPlan<Args, decltype(cuda::run(std::declval<Args>(), at(0)))> = true;

struct CudaBackend {
  template <class Args>
  static const char* run(const Args& args, py::handle context) {
    const auto [device, stream, allocate, algorithm, overrides] = context.cast<CudaContext>();
    cuda::use_device(device);
    if constexpr (kNeedsNoPlan<Args>) {
      const py::gil_scoped_release release;
      cuda::run(args, at(stream));
      return "auto";
    } else {
      const cuda::Tuning tuning{cuda::current_card(), algorithm, thresholds_with(overrides)};
      const cuda::Plan plan = cuda::make_plan(cuda::problem_of(args), tuning);
      const Address workspace =
          plan.workspace_bytes ? py::cast<Address>(allocate(plan.workspace_bytes)) : 0;
      const py::gil_scoped_release release;
      cuda::run(args, {plan, at(workspace), at(stream)});
      return cuda::name_of(plan.algorithm);
    }
  }
};

inline bool chain_fits(int64_t width, const std::vector<PyStage>& chain) {
  const std::vector<Stage> stages = unpack(chain);
  PointwiseArgs args{};
  args.width = width;
  args.stage_count = static_cast<int64_t>(stages.size());
  args.stages = stages.data();
  return cuda::fits(args);
}

inline py::dict describe_plan(const std::string& operation, int64_t rows, int64_t cols,
                              bool float64, int64_t depth, int64_t group, bool per_row,
                              bool weighted, bool column_major, int multiprocessors,
                              int shared_bytes, const std::string& algorithm,
                              const Overrides& overrides) {
  using namespace py::literals;
  require_within("rows", rows, int64_t{1} << 48);
  require_within("cols", cols, (int64_t{1} << 48) / rows);
  require_within("depth", depth, int64_t{1} << 48);
  require_within("group", group, cols);
  require_within("multiprocessors", multiprocessors, 1 << 16);
  require_within("shared_bytes", shared_bytes, 1 << 20, 64 << 10);
  if (cols % group) throw py::value_error("The CUDA planner's group must divide cols.");
  const cuda::Problem problem{look_up(cuda::operations_by_name(), operation, "operation"),
                              rows,
                              cols,
                              float64 ? DType::float64 : DType::float32,
                              depth,
                              group,
                              per_row,
                              weighted,
                              column_major};
  const cuda::Plan plan = cuda::make_plan(
      problem, {{multiprocessors, shared_bytes}, algorithm, thresholds_with(overrides)});
  const cuda::Grid& grid = plan.grid;
  return py::dict("algorithm"_a = cuda::name_of(plan.algorithm), "blocks"_a = plan.blocks(),
                  "threads"_a = plan.threads, "lanes"_a = grid.lanes,
                  "tile"_a = std::pair(grid.rows.tile, grid.cols.tile),
                  "part"_a = std::pair(grid.rows.part, grid.cols.part), "parts"_a = grid.parts(),
                  "workspace_bytes"_a = plan.workspace_bytes, "shared_bytes"_a = plan.shared_bytes,
                  "sampled"_a = plan.sample_patches > 0, "transposed"_a = plan.transposed);
}

inline std::map<std::string, std::vector<std::string>> forceable_algorithms() {
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [name, operation] : cuda::operations_by_name()) {
    for (const auto algorithm : cuda::algorithms_of(operation)) {
      names[name].push_back(cuda::name_of(algorithm));
    }
  }
  return names;
}

inline Overrides default_thresholds() {
  Overrides values;
  for (const auto& [name, member] : cuda::thresholds_by_name()) {
    values[name] = cuda::Thresholds{}.*member;
  }
  return values;
}

template <class Backend>
void bind_cuda(py::module_& module) {
  using namespace py::literals;
  bind_operations<Backend>(module);
  bind_parts<Backend>(module);
  bind_tables<Backend>(module);
  bind_dropout<Backend>(module);
  bind_pointwise<Backend>(module);
  bind_mix_modes<Backend>(module);
  bind_truncated_dft<Backend>(module);
  bind_line_dft<Backend>(module);
  bind_group_norm<Backend>(module);
  module.def("chain_fits", chain_fits);
  module.def("longest_columns", [](int compute) {
    const DType dtype = static_cast<DType>(compute);
    return py::dict("sort"_a = cuda::longest_sort(dtype), "crps"_a = cuda::longest_crps(dtype));
  });
  module.def("plan", describe_plan, "operation"_a, "rows"_a, "cols"_a, py::kw_only(),
             "float64"_a = false, "depth"_a = 1, "group"_a = 1, "per_row"_a = false,
             "weighted"_a = false, "column_major"_a = false, "multiprocessors"_a = 132,
             "shared_bytes"_a = 227 << 10, "algorithm"_a = "auto", "thresholds"_a = Overrides{});
  module.def("algorithms", forceable_algorithms);
  module.def("thresholds", default_thresholds);
  module.def("obstacle", cuda::obstacle, "index"_a);
  module.def("architectures", [] { return py::str(cuda::architectures()).attr("split")(); });
  module.def("runtime_version", cuda::runtime_version);
  module.def("driver_version", cuda::driver_version);
}

}  // namespace cpfast::bindings
