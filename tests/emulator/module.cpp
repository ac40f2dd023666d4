// _emulated: the _cuda module for CPU tensors, with every access checked.
#include "bindings/cuda.h"
#include "buffers.h"
#include "buffers_pointwise.h"
#include "buffers_spectral.h"
#include "buffers_sums.h"
#include "buffers_tables.h"

namespace cpfast::cuda {

// Few enough multiprocessors that small shapes get both split and unsplit plans.
static Card card{2, 227 << 10};

void use_device(int) {}
Card current_card() { return card; }
std::string obstacle(int) { return ""; }
const char* architectures() { return "emulated"; }
int runtime_version() { return 0; }
int driver_version() { return 0; }

}  // namespace cpfast::cuda

namespace cpfast::emulated {
namespace {

using namespace bindings;

struct WatchedBackend {
  template <class Args>
  static const char* run(const Args& args, py::handle context) {
    emulator::forget_buffers();
    declare(args);
    CudaContext watched = context.cast<CudaContext>();
    py::object& allocate = std::get<py::object>(watched);
    allocate = py::cpp_function([inner = allocate](int64_t bytes) {
      const Address address = py::cast<Address>(inner(bytes));
      output(at(address), bytes);
      return address;
    });
    return CudaBackend::run(args, py::cast(watched));
  }
};

}  // namespace
}  // namespace cpfast::emulated

PYBIND11_MODULE(_emulated, module) {
  cpfast::bindings::bind_cuda<cpfast::emulated::WatchedBackend>(module);
  module.def("seed", emulator::seed);
  module.def("set_card", [](int multiprocessors, int shared_bytes) {
    cpfast::cuda::card = {multiprocessors, shared_bytes};
  });
}
