#include "bindings/cuda.h"

PYBIND11_MODULE(_cuda, module) {
  cpfast::bindings::bind_cuda<cpfast::bindings::CudaBackend>(module);
}
