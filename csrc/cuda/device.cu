#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/device.h"

namespace cpfast::cuda {
namespace {

// Compiled for the same architectures as every kernel, so it loads exactly where they do.
__global__ void probe() {}

void check(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(error));
}

}  // namespace

void use_device(int index) { check(cudaSetDevice(index)); }

Card current_card() {
  int index = 0;
  Card card{};
  check(cudaGetDevice(&index));
  check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, index));
  check(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
  return card;
}

std::string obstacle(int index) {
  cudaFuncAttributes attributes;
  cudaError_t error = cudaSetDevice(index);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, probe);
  return error == cudaSuccess ? "" : cudaGetErrorName(error);
}

const char* architectures() { return CPFAST_ARCHITECTURES; }

int runtime_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace cpfast::cuda
