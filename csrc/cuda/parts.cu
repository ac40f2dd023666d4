#include "cuda/entry.cuh"
#include "cuda/parts.h"

namespace cpfast::cuda {
namespace {

__global__ void __launch_bounds__(kBlock) clear_kernel(uint64_t* words, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (index < count) words[index] = 0;
}

template <class T>
using WarpResults = T[kBlock / kWarp];

// `lanes` threads share a result: one, a warp or the block.
template <class T, class Combine>
__global__ void __launch_bounds__(kBlock)
    combine_kernel(const T* partial, int64_t parts, int64_t size, int lanes, T nothing,
                   Combine combine, T* results) {
  constexpr int kInFlight = 8;
  const int64_t index = (int64_t{blockIdx.x} * kBlock + threadIdx.x) >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  T value = nothing;
#pragma unroll 1
  for (int64_t first = lane; index < size && first < parts; first += kInFlight * lanes) {
    T loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t part = first + i * lanes;
      loaded[i] = part < parts ? __ldg(partial + part * size + index) : nothing;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) value = combine(value, loaded[i]);
  }
  value = lanes == kBlock ? combine_block<kBlock>(value, shared_memory<WarpResults<T>>(), combine)
                          : combine_lanes(value, lanes, combine);
  if (index < size && lane == 0) results[index] = value;
}

template <class T, class Combine>
void combine_parts(const T* partial, int64_t parts, int64_t size, T nothing, Combine combine,
                   T* results, void* stream) {
  // A thread for each result coalesces, but many parts mean few results and a long chain.
  const int lanes = parts <= kWarp ? 1 : parts <= kWarp * kWarp ? kWarp : kBlock;
  launch({"combine", ceil_div(size * lanes, kBlock), kBlock, sizeof(WarpResults<T>)}, stream,
         combine_kernel<T, Combine>, partial, parts, size, lanes, nothing, combine, results);
}

}  // namespace

void clear(void* words, int64_t count, void* stream) {
  launch({"clear", ceil_div(count, kBlock), kBlock}, stream, clear_kernel,
         static_cast<uint64_t*>(words), count);
}

void sum_parts(const double* partial, int64_t parts, int64_t size, double* sums, void* stream) {
  combine_parts(partial, parts, size, 0.0, Sum{}, sums, stream);
}

void sum_parts(const int32_t* partial, int64_t parts, int64_t size, int32_t* sums, void* stream) {
  combine_parts(partial, parts, size, 0, Sum{}, sums, stream);
}

void reduce_parts(const double* partial, int64_t parts, int64_t size, ReduceObserved reduce,
                  double* values, void* stream) {
  combine_parts(partial, parts, size, not_a_number<OneLane<double>>(), reduce, values, stream);
}

}  // namespace cpfast::cuda
