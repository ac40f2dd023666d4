// Runs a CUDA kernel on the CPU: one block at a time, with a fibre for each of its threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace emulator {

struct Dim3 {
  unsigned x, y, z;
  constexpr Dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Those of the running fibre.
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Kernel {
  void (*run)(const void* closure);
  const void* closure;
  size_t closure_bytes;
  const void* function;
};

// Lets a function have more than 48 KiB of shared memory.
void allow_shared(const void* function, size_t bytes);

// Runs the whole grid. Returns false at the first fault, which `last_error` then describes.
bool launch(const Kernel& kernel, Dim3 grid, Dim3 block, size_t shared_bytes);
const char* last_error();

// Restarts the random order in which blocks and threads run.
void seed(uint64_t value);

// While a buffer is declared, a kernel may touch no global memory but the declared buffers.
void declare_buffer(const void* begin, size_t bytes, bool writable);
void forget_buffers();

// The rest is called by a running thread. `line` tells one call in the source from another.

int lane();
// Waits for the whole block, and returns whether any thread voted true.
bool block_barrier(bool vote, int line);
// Waits for the whole warp, and orders its accesses to shared memory.
void warp_barrier(int line);
// Waits for the lanes in `mask`, and returns what each of them passed, by lane.
const uint64_t* exchange(unsigned mask, uint64_t value, int line);
uint64_t shuffle(unsigned mask, uint64_t value, int source, int line);
unsigned lanes_with(uint64_t value, unsigned mask, const uint64_t* values);

enum class Access { read, write, atomic };
void access(const void* address, size_t bytes, size_t alignment, Access kind);

}  // namespace emulator
