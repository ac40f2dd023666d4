// One pass over the values, so there is nothing to plan: a block takes a run of one row.
#include "core/masks.h"
#include "cuda/activation.cuh"
#include "cuda/launch.cuh"
#include "cuda/operations.h"

namespace cpfast::cuda {
namespace {

constexpr int kDropoutThreads = 256;
constexpr int kValuesPerThread = 4;
constexpr int kRun = kDropoutThreads * kValuesPerThread;

__global__ void __launch_bounds__(kDropoutThreads)
    dropout_kernel(const DropoutArgs args, const MaskRule rule, const unsigned runs_per_row) {
  const int64_t row = blockIdx.x / runs_per_row, size = args.points * args.channels;
  const int64_t first = int64_t{blockIdx.x % runs_per_row} * kRun + threadIdx.x;
  const uint32_t points = args.points, channels = args.channels;
  const Mask mask(args.keys[row], rule);
  // All loads come before the first store, so that they are in flight together.
  float values[kValuesPerThread];
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    const int64_t at = first + i * kDropoutThreads;
    values[i] = at < size ? args.values[row * size + at] : 0;
  }
  activate<kValuesPerThread>(args.activation, values);
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    const int64_t at = first + i * kDropoutThreads;
    if (at >= size) return;
    const uint32_t index = at, place = index % channels * points + index / channels;
    args.result[row * size + at] = values[i] * mask.factor<float>(place);
  }
}

}  // namespace

void run(const DropoutArgs& args, void* stream) {
  const int64_t runs = ceil_div(args.points * args.channels, kRun);
  launch({"dropout", args.rows * runs, kDropoutThreads}, stream, dropout_kernel, args,
         MaskRule(args.dropout), static_cast<unsigned>(runs));
}

}  // namespace cpfast::cuda
