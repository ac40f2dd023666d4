// The one way to start a kernel, and to reach its shared memory.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#include <stdexcept>
#include <string>

#include "cuda/device.h"

namespace cpfast::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFF;
// A kernel has to ask for more than this.
constexpr size_t kPlainSharedBytes = 48 << 10;

// All shared memory is dynamic, which lets the emulator watch it.
extern __shared__ __attribute__((aligned(16))) unsigned char block_memory[];

template <class T>
__device__ __forceinline__ T& shared_memory() {
  return *reinterpret_cast<T*>(block_memory);
}

struct Launch {
  const char* name;
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// Queues `kernel` on `stream` without waiting for it. An empty grid has nothing to do.
template <class... Parameters, class... Arguments>
void launch(const Launch& shape, void* stream, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  const auto failure = [&](const char* cause) {
    return std::runtime_error(std::string("CUDA kernel ") + shape.name + " failed: " + cause);
  };
  if (shape.blocks > INT32_MAX) throw failure("it needs more than 2^31 - 1 blocks");
  if (shape.shared_bytes > kPlainSharedBytes) {
    // Always the card's limit, so that launches from other threads cannot lower it in between.
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, current_card().shared_bytes);
    if (error != cudaSuccess) throw failure(cudaGetErrorString(error));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) throw failure(cudaGetErrorString(error));
}

}  // namespace cpfast::cuda
