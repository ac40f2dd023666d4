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

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index));
  return value;
}

std::string dotted(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string old_driver() {
  return "the NVIDIA driver supports CUDA " + dotted(driver_version()) +
         ", but the kernels were built with CUDA " + dotted(runtime_version()) +
         ". Update the driver, or install a cpfast built with an older CUDA";
}

std::string unsupported_card(int index) {
  const std::string card = std::to_string(10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                                          attribute(cudaDevAttrComputeCapabilityMinor, index));
  return "the card is sm_" + card + ", but the kernels were built for " + architectures() +
         ". Reinstall from source with CUDAARCHS=" + card + " and an nvcc that supports it";
}

}  // namespace

int use_device(int index) {
  check(cudaSetDevice(index));
  return attribute(cudaDevAttrMultiProcessorCount, index);
}

std::string obstacle(int index) {
  if (driver_version() == 0) return "no NVIDIA driver was found. Install one";
  cudaFuncAttributes attributes;
  cudaError_t error = cudaSetDevice(index);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, probe);
  switch (error) {
    case cudaSuccess:
      return "";
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
      return old_driver();
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return unsupported_card(index);
    default:
      return std::string("CUDA reports \"") + cudaGetErrorString(error) +
             "\". Check the driver and the device with nvidia-smi";
  }
}

const char* architectures() { return CPFAST_ARCHITECTURES; }

int runtime_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace cpfast::cuda
