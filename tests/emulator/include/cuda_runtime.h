// Stands in for CUDA's header, so that a C++ compiler builds the kernels and their launch code
// unchanged. It holds the part of CUDA that they use; anything else fails to compile.
#pragma once

#include <math.h>
#include <string.h>

#include <tuple>
#include <type_traits>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Only `extern __shared__` is emulated: it names the array that memory.cpp defines.
#define __shared__

using dim3 = emulator::Dim3;
using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return emulator::last_error(); }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters must fit in 4 KiB");
  const std::tuple<Parameters...> parameters(arguments...);
  const auto thread = [kernel, parameters] { std::apply(kernel, parameters); };
  const emulator::Kernel erased{
      [](const void* closure) { (*static_cast<decltype(&thread)>(closure))(); }, &thread,
      sizeof thread, reinterpret_cast<const void*>(kernel)};
  return emulator::launch(erased, config->gridDim, config->blockDim, config->dynamicSmemBytes)
             ? cudaSuccess
             : cudaErrorLaunchFailure;
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(false, line); }
inline void __syncwarp(int line = __builtin_LINE()) { emulator::warp_barrier(line); }
inline bool __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  return emulator::block_barrier(vote, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return emulator::lanes_with(1, mask, emulator::exchange(mask, vote, line));
}
inline unsigned __match_any_sync(unsigned mask, unsigned value, int line = __builtin_LINE()) {
  return emulator::lanes_with(value, mask, emulator::exchange(mask, value, line));
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(mask, bits, source & 31, line);
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, emulator::lane() ^ flip, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const int lane = emulator::lane();
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const int lane = emulator::lane();
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane, line);
}
inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}
inline bool __all_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) == mask;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << (shift & 31) >> 32;
}
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// These report their own accesses: the compiler's hooks cannot tell an atomic from a plain access,
// and may see a wide one in pieces.
#define EMULATOR_UNWATCHED __attribute__((no_sanitize("thread")))

template <class T>
EMULATOR_UNWATCHED T __ldg(const T* address) {
  emulator::access(address, sizeof(T), sizeof(T), emulator::Access::read);
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}
template <class T>
EMULATOR_UNWATCHED void __stwb(T* address, T value) {
  emulator::access(address, sizeof(T), sizeof(T), emulator::Access::write);
  memcpy(address, &value, sizeof value);
}

namespace emulator {
// Applies `combine` to the word, and returns what it held.
template <class T, class Combine>
EMULATOR_UNWATCHED T atomic(T* address, Combine combine) {
  static_assert(std::is_integral_v<T>, "an atomic sum of floats would differ from run to run");
  access(address, sizeof(T), sizeof(T), Access::atomic);
  const T old = *address;
  *address = combine(old);
  return old;
}
}  // namespace emulator

template <class T>
T atomicAdd(T* address, T value) {
  return emulator::atomic(address, [=](T old) { return old + value; });
}
template <class T>
T atomicMin(T* address, T value) {
  return emulator::atomic(address, [=](T old) { return value < old ? value : old; });
}
template <class T>
T atomicMax(T* address, T value) {
  return emulator::atomic(address, [=](T old) { return value > old ? value : old; });
}
