// Fibres, barriers and warp exchanges. A thread runs until it waits or ends, and the next is drawn
// at random from those that can run.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <numeric>
#include <random>
#include <vector>

#include "state.h"

namespace emulator {

Dim3 threadIdx, blockIdx, blockDim, gridDim;
char* stacks = nullptr;
int running_thread = -1;

namespace {

enum class State { fresh, ready, at_barrier, at_exchange, ended };

// ucontext only puts a fibre on its stack. Switches use _longjmp, which makes no system call.
struct Fibre {
  jmp_buf start, resume;
  State state;
  int line;
  unsigned mask;
  uint64_t offered, received[32];
};

Fibre fibres[kMaxThreads];
jmp_buf scheduler;
Kernel kernel;
int threads;
bool any_vote;  // at the last barrier
std::vector<int> runnable;
std::mt19937_64 generator;
thread_local std::string error;
std::mutex device;

void fibre_main(int thread) {
  if (!_setjmp(fibres[thread].start)) _longjmp(scheduler, 1);
  kernel.run(kernel.closure);
  fibres[running_thread].state = State::ended;
  _longjmp(scheduler, 1);
}

[[gnu::noinline]] void create_fibre(int thread) {
  ucontext_t context;
  getcontext(&context);
  char* const stack = stacks + thread * kStackBytes;
  mprotect(stack, 4096, PROT_NONE);
  context.uc_stack.ss_sp = stack;
  // Stacks that began at the same offset would all fall in the same cache sets.
  context.uc_stack.ss_size = kStackBytes - thread % 64 * 320;
  context.uc_link = nullptr;
  makecontext(&context, reinterpret_cast<void (*)()>(fibre_main), 1, thread);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void create_fibres() {
  void* const memory = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  stacks = static_cast<char*>(memory);
  for (unsigned thread = 0; thread < kMaxThreads; ++thread) create_fibre(thread);
}

[[gnu::noinline]] void run_thread(int thread) {
  Fibre& fibre = fibres[thread];
  running_thread = thread;
  threadIdx = Dim3(thread % blockDim.x, thread / blockDim.x % blockDim.y,
                   thread / (blockDim.x * blockDim.y));
  if (!_setjmp(scheduler)) _longjmp(fibre.state == State::fresh ? fibre.start : fibre.resume, 1);
  running_thread = -1;
}

[[gnu::noinline]] void wait(State state, int line) {
  Fibre& fibre = fibres[running_thread];
  fibre.state = state;
  fibre.line = line;
  if (!_setjmp(fibre.resume)) _longjmp(scheduler, 1);
}

void wake(int thread) {
  fibres[thread].state = State::ready;
  runnable.push_back(thread);
}

// Completes the exchange at which `thread` has just arrived, if it was the last to come.
void try_exchange(int thread) {
  const Fibre& last = fibres[thread];
  const int first = thread & ~31;
  uint64_t values[32] = {};
  for (int lane = 0; lane < 32; ++lane) {
    if (!(last.mask >> lane & 1)) continue;
    const Fibre& other = fibres[first + lane];
    if (first + lane >= threads || other.state != State::at_exchange) return;
    if (other.mask != last.mask || other.line != last.line) return;
    values[lane] = other.offered;
  }
  for (int lane = 0; lane < 32; ++lane) {
    if (!(last.mask >> lane & 1)) continue;
    std::copy_n(values, 32, fibres[first + lane].received);
    wake(first + lane);
  }
}

std::string describe(int thread) {
  const Fibre& fibre = fibres[thread];
  const std::string who = "thread " + std::to_string(thread);
  if (fibre.state == State::ended) return who + " has ended";
  return who + " waits at line " + std::to_string(fibre.line);
}

// Once no thread can run, all must have ended or be at one barrier.
std::string divergence() {
  for (int thread = 0; thread < threads; ++thread) {
    if (fibres[thread].state == State::at_exchange)
      return "divergent warp: " + describe(thread) + " for lanes that never come";
  }
  for (int thread = 1; thread < threads; ++thread) {
    const Fibre &a = fibres[0], &b = fibres[thread];
    if (a.state != b.state || (a.state == State::at_barrier && a.line != b.line))
      return "divergent barrier: " + describe(0) + " but " + describe(thread);
  }
  return "";
}

bool run_block(size_t shared_bytes) {
  begin_block(kernel, shared_bytes);
  runnable.resize(threads);
  std::iota(runnable.begin(), runnable.end(), 0);
  for (int thread = 0; thread < threads; ++thread) fibres[thread].state = State::fresh;
  for (;;) {
    while (!runnable.empty()) {
      std::swap(runnable[generator() % runnable.size()], runnable.back());
      const int thread = runnable.back();
      runnable.pop_back();
      run_thread(thread);
      if (!error.empty()) return false;
      if (fibres[thread].state == State::at_exchange) try_exchange(thread);
    }
    error = divergence();
    if (!error.empty() || fibres[0].state == State::ended) return error.empty();
    pass_barrier();
    any_vote = std::any_of(fibres, fibres + threads, [](const Fibre& f) { return f.offered; });
    for (int thread = 0; thread < threads; ++thread) wake(thread);
  }
}

std::map<const void*, size_t> shared_limits;

uint64_t volume(Dim3 size) { return uint64_t{size.x} * size.y * size.z; }

const char* broken_limit(const void* function, Dim3 grid, Dim3 block, size_t shared_bytes) {
  if (volume(grid) == 0 || volume(block) == 0) return "invalid launch: an empty grid or block";
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    return "invalid launch: too many blocks";
  if (volume(block) > kMaxThreads || block.z > 64) return "invalid launch: too many threads";
  const size_t allowed = shared_limits.count(function) ? shared_limits[function] : 48 << 10;
  if (shared_bytes > allowed) return "invalid launch: too much shared memory";
  return "";
}

}  // namespace

bool launch(const Kernel& launched, Dim3 grid, Dim3 block, size_t shared_bytes) {
  const std::lock_guard lock(device);
  error = broken_limit(launched.function, grid, block, shared_bytes);
  if (!error.empty()) return false;
  if (!stacks) create_fibres();
  kernel = launched;
  gridDim = grid;
  blockDim = block;
  threads = static_cast<int>(volume(block));
  std::vector<uint64_t> order(volume(grid));
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (const uint64_t index : order) {
    blockIdx = Dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    if (!run_block(shared_bytes)) return false;
  }
  return true;
}

void allow_shared(const void* function, size_t bytes) {
  const std::lock_guard lock(device);
  shared_limits[function] = std::min(bytes, kMaxSharedBytes);
}

const char* last_error() { return error.c_str(); }

void seed(uint64_t value) {
  const std::lock_guard lock(device);
  generator.seed(value);
}

void fault(const std::string& what) {
  error = what + ", by thread " + std::to_string(running_thread) + " of block (" +
          std::to_string(blockIdx.x) + ", " + std::to_string(blockIdx.y) + ")";
  _longjmp(scheduler, 1);
}

int lane() { return running_thread & 31; }

bool block_barrier(bool vote, int line) {
  fibres[running_thread].offered = vote;
  wait(State::at_barrier, line);
  return any_vote;
}

const uint64_t* exchange(unsigned mask, uint64_t value, int line) {
  if (!(mask >> lane() & 1)) fault("divergent warp: a mask leaves out its own lane");
  Fibre& fibre = fibres[running_thread];
  fibre.mask = mask;
  fibre.offered = value;
  wait(State::at_exchange, line);
  return fibre.received;
}

uint64_t shuffle(unsigned mask, uint64_t value, int source, int line) {
  if (!(mask >> source & 1)) fault("divergent warp: a shuffle reads a lane outside its mask");
  return exchange(mask, value, line)[source];
}

unsigned lanes_with(uint64_t value, unsigned mask, const uint64_t* values) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned{values[lane] == value} << lane;
  return lanes & mask;
}

}  // namespace emulator
