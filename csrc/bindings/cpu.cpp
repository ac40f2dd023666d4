#include <algorithm>
#include <map>
#include <string>
#include <type_traits>

#include "bindings/layers.h"
#include "bindings/operations.h"
#include "bindings/parts.h"
#include "bindings/tables.h"
#include "cpu/kernels.h"

namespace {

namespace py = pybind11;
using namespace cpfast;
using cpu::Algorithm;
using cpu::Kernels;

// In the order of Algorithm.
constexpr std::array kAlgorithms{"auto", "network", "bytes", "bisect", "bracket", "radix"};

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* const* found = cpu::supported_kernels(); *found; ++found) {
    if (name == (*found)->name) return **found;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

Algorithm algorithm_named(const std::string& name) {
  const auto found = std::find(kAlgorithms.begin(), kAlgorithms.end(), name);
  return static_cast<Algorithm>(found == kAlgorithms.end() ? 0 : found - kAlgorithms.begin());
}

auto kernel_for(const Kernels& k, const ScoresArgs&) { return k.scores; }
auto kernel_for(const Kernels& k, const SelectArgs&) { return k.select; }
auto kernel_for(const Kernels& k, const SelectPooledArgs&) { return k.select_pooled; }
auto kernel_for(const Kernels& k, const KeepLargestArgs&) { return k.keep_largest; }
auto kernel_for(const Kernels& k, const SortArgs&) { return k.sort; }
auto kernel_for(const Kernels& k, const LookUpArgs&) { return k.look_up; }
auto kernel_for(const Kernels& k, const CrpsArgs&) { return k.crps; }
auto kernel_for(const Kernels& k, const ReduceGroupsArgs&) { return k.reduce_groups; }
auto kernel_for(const Kernels& k, const BoundsArgs&) { return k.bounds; }
auto kernel_for(const Kernels& k, const CoverageArgs&) { return k.coverage; }
auto kernel_for(const Kernels& k, const UpdateMomentsArgs&) { return k.update_moments; }
auto kernel_for(const Kernels& k, const GaussianSumsArgs&) { return k.gaussian_sums; }
auto kernel_for(const Kernels& k, const ReduceMeshesArgs&) { return k.reduce_meshes; }
auto kernel_for(const Kernels& k, const BinMeshesArgs&) { return k.bin_meshes; }
auto kernel_for(const Kernels& k, const PickDigitsArgs&) { return k.pick_digits; }
auto kernel_for(const Kernels& k, const EnsembleSumsArgs&) { return k.ensemble_sums; }
auto kernel_for(const Kernels& k, const DropoutArgs&) { return k.dropout; }
auto kernel_for(const Kernels& k, const PointwiseArgs&) { return k.pointwise; }
auto kernel_for(const Kernels& k, const SpectralArgs&) { return k.spectral; }
auto kernel_for(const Kernels& k, const GroupNormArgs&) { return k.group_norm; }

struct Backend {
  template <class Args>
  static const char* run(const Args& args, py::handle context) {
    const auto [isa, threads, wanted] = context.cast<std::tuple<std::string, int, std::string>>();
    const auto kernel = kernel_for(kernels_named(isa), args);
    py::gil_scoped_release release;
    if constexpr (std::is_invocable_v<decltype(kernel), Args, Algorithm, int>) {
      const Algorithm algorithm = cpu::plan(args, algorithm_named(wanted));
      kernel(args, algorithm, threads);
      return kAlgorithms[static_cast<int>(algorithm)];
    } else {
      kernel(args, threads);
      return "auto";
    }
  }
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  if (!*cpu::supported_kernels()) {
    throw py::import_error(
        "this build of cpfast needs an instruction set that this processor lacks. `make demo` "
        "builds for one processor only, and `pip install .` for all.");
  }
  bindings::bind_operations<Backend>(module);
  bindings::bind_parts<Backend>(module);
  bindings::bind_tables<Backend>(module);
  bindings::bind_dropout<Backend>(module);
  bindings::bind_pointwise<Backend>(module);
  bindings::bind_spectral<Backend>(module);
  bindings::bind_group_norm<Backend>(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* const* found = cpu::supported_kernels(); *found; ++found) {
      names.emplace_back((*found)->name);
    }
    return names;
  });
  module.def("algorithms", [] {
    return std::map<std::string, std::vector<std::string>>{
        {"select", {"network", "bytes", "bisect", "bracket", "radix"}},
        {"select_pooled", {"bisect", "bracket", "radix"}}};
  });
  module.attr("threaded") = true;
}
