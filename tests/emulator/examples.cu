// Small kernels, sound and faulty, that test the emulator itself.
// `emulator_examples NAME SEED` prints the 64 values that one writes, or the emulator's complaint.
#include <stdio.h>

#include <map>

#include "cuda/launch.cuh"

namespace cpfast::cuda {

// A card that has no more shared memory to give.
Card current_card() { return {2, kPlainSharedBytes}; }

namespace {

constexpr int kThreads = 64;
using Values = int[kThreads];

__global__ void reverse(const int* in, int* out) {
  Values& stage = shared_memory<Values>();
  stage[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = stage[kThreads - 1 - threadIdx.x];
}

// Reads what thread `threadIdx.x ^ kFlip` wrote, which is in the same warp if kFlip is under 32.
template <int kFlip, bool kWarpBarrier>
__global__ void swap(const int* in, int* out) {
  Values& stage = shared_memory<Values>();
  stage[threadIdx.x] = 0;
  __syncthreads();
  stage[threadIdx.x] = in[threadIdx.x];
  if (kWarpBarrier) __syncwarp();
  out[threadIdx.x] = stage[threadIdx.x ^ kFlip];
}

__global__ void warp_sums(const int* in, int* out) {
  int sum = in[threadIdx.x];
  for (int flip = 16; flip > 0; flip /= 2) sum += __shfl_xor_sync(kAllLanes, sum, flip);
  out[threadIdx.x] = sum;
}

__global__ void warp_scan(const int* in, int* out) {
  int sum = in[threadIdx.x];
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += below;
  }
  out[threadIdx.x] = sum;
}

__global__ void votes(const int* in, int* out) {
  out[threadIdx.x] = __popc(__ballot_sync(kAllLanes, in[threadIdx.x] < 40));
}

__global__ void matches(const int* in, int* out) {
  out[threadIdx.x] = __ffs(__match_any_sync(kAllLanes, in[threadIdx.x] / 5));
}

__global__ void block_votes(const int* in, int* out) {
  const bool some = __syncthreads_or(in[threadIdx.x] == 50);
  const bool none = __syncthreads_or(in[threadIdx.x] < 0);
  out[threadIdx.x] = 2 * some + none;
}

// The order in which the threads of 8 blocks ran.
__global__ void arrivals(const int*, int* out) {
  static_assert(kThreads == 8 * 8);
  const int place = atomicAdd(out + kThreads, 1);
  out[place] = blockIdx.x * 8 + threadIdx.x;
}

__global__ void no_barrier_before_reuse(const int* in, int* out) {
  Values& stage = shared_memory<Values>();
  stage[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = stage[0];
  if (threadIdx.x == 0) stage[0] = -1;
}

__global__ void no_barrier_after_atomics(const int*, int* out) {
  int& count = shared_memory<int>();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  if (threadIdx.x == 0) out[0] = count;
}

__global__ void early_return(const int*, int*) {
  if (threadIdx.x == 7) return;
  __syncthreads();
}

__global__ void two_barriers(const int*, int*) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void absent_lane(const int*, int* out) {
  if (threadIdx.x != 7) out[threadIdx.x] = __shfl_sync(kAllLanes, 1, 0);
}

__global__ void unset_shared(const int*, int* out) { out[0] = shared_memory<Values>()[3]; }
__global__ void past_shared(const int*, int*) { (&shared_memory<int>())[threadIdx.x + 1] = 1; }
__global__ void read_past_end(const int* in, int* out) { out[threadIdx.x] = in[threadIdx.x + 1]; }
__global__ void write_before_start(const int*, int* out) { (out - 1)[threadIdx.x] = 1; }
__global__ void write_to_input(const int* in, int*) { const_cast<int*>(in)[threadIdx.x] = 1; }
__global__ void misaligned_load(const int* in, int* out) {
  out[0] = __ldg(reinterpret_cast<const uint4*>(in + 2)).x;
}

struct Example {
  void (*kernel)(const int*, int*);
  Launch shape = {"example", 1, kThreads, sizeof(Values)};
};

void run(const std::string& name) {
  const std::map<std::string, Example> examples = {
      {"reverse", {reverse}},
      {"reverse_each_warp", {swap<31, true>}},
      {"warp_sums", {warp_sums}},
      {"warp_scan", {warp_scan}},
      {"votes", {votes}},
      {"matches", {matches}},
      {"block_votes", {block_votes}},
      {"arrivals", {arrivals, {"example", 8, 8}}},
      {"no_barrier_before_read", {swap<63, false>}},
      {"no_warp_barrier", {swap<31, false>}},
      {"warp_barrier_between_warps", {swap<32, true>}},
      {"no_barrier_before_reuse", {no_barrier_before_reuse}},
      {"no_barrier_after_atomics", {no_barrier_after_atomics}},
      {"early_return", {early_return}},
      {"two_barriers", {two_barriers}},
      {"absent_lane", {absent_lane}},
      {"unset_shared", {unset_shared}},
      {"past_shared", {past_shared}},
      {"read_past_end", {read_past_end}},
      {"write_before_start", {write_before_start}},
      {"write_to_input", {write_to_input}},
      {"misaligned_load", {misaligned_load}},
      {"many_blocks", {reverse, {"example", int64_t{1} << 31, 1}}},
      {"many_threads", {reverse, {"example", 1, 1025}}},
      {"much_shared", {reverse, {"example", 1, kThreads, 49 << 10}}},
  };
  alignas(16) int in[kThreads + 4], padded_out[kThreads + 8] = {};
  int* const out = padded_out + 4;
  for (int i = 0; i < kThreads; ++i) in[i] = i;
  emulator::declare_buffer(in, sizeof(Values), false);
  emulator::declare_buffer(out, sizeof(Values) + sizeof(int), true);
  const Example& example = examples.at(name);
  launch(example.shape, nullptr, example.kernel, &in[0], out);
  for (int i = 0; i < kThreads; ++i) printf("%d ", out[i]);
}

}  // namespace
}  // namespace cpfast::cuda

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  emulator::seed(std::stoull(argv[2]));
  try {
    cpfast::cuda::run(argv[1]);
  } catch (const std::runtime_error& error) {
    fputs(error.what(), stderr);
    return 1;
  }
}
