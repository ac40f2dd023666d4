// Checks every load and store of a kernel. The kernels are compiled with -fsanitize=thread, which
// puts a call before each access, and linked to the hooks below in place of that sanitizer.
#include <string.h>

#include <vector>

#include "state.h"

// What `extern __shared__` names in csrc/cuda/launch.cuh. The half that no launch can ask for
// catches overruns.
namespace cpfast::cuda {
alignas(16) unsigned char block_memory[2 * emulator::kMaxSharedBytes];
}

// The linker's bounds of this module, where the kernels' constants and threadIdx lie.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emulator {
namespace {

using cpfast::cuda::block_memory;

struct Range {
  const void* begin;
  size_t bytes;
  bool writable;

  bool holds(const void* address, size_t size) const {
    const size_t offset = reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(begin);
    return offset < bytes && size <= bytes - offset;
  }
};

// Who has touched a word of shared memory in one way, since one barrier.
struct Touch {
  uint64_t epoch;
  int thread, warp;  // kSeveral, if more than one has.
  uint64_t warp_epoch;
};
constexpr int kSeveral = -1;

struct Word {
  Touch read, write, atomic;
};

Word words[kMaxSharedBytes / 4];
uint64_t epoch = 0;  // Advances at every barrier and every block.
uint64_t first_epoch_of_block;
uint64_t warp_epochs[kMaxThreads];  // The warp barriers that each thread has passed.
Range shared, parameters;
thread_local std::vector<Range> buffers;

bool by_another(const Touch& touch) {
  const bool ordered =
      touch.warp == running_thread / 32 && touch.warp_epoch < warp_epochs[running_thread];
  return touch.epoch == epoch && touch.thread != running_thread && !ordered;
}

void touch_word(size_t index, Access kind) {
  Word& word = words[index];
  const auto fail = [&](const char* what) {
    fault(what + std::string(" at byte ") + std::to_string(4 * index) + " of shared memory");
  };
  if (by_another(word.write) || (kind != Access::read && by_another(word.read)) ||
      (kind != Access::atomic && by_another(word.atomic)))
    fail("missing barrier: a race");
  if (kind != Access::write && word.write.epoch < first_epoch_of_block) fail("uninitialised read");
  Touch& touch = kind == Access::read    ? word.read
                 : kind == Access::write ? word.write
                                         : word.atomic;
  const bool several = by_another(touch);
  const int warp = running_thread / 32;
  touch = {epoch, several ? kSeveral : running_thread,
           several && touch.warp != warp ? kSeveral : warp, warp_epochs[running_thread]};
}

void touch_shared(const void* address, size_t bytes, Access kind) {
  if (!shared.holds(address, bytes)) fault("out of bounds in shared memory");
  const size_t offset = static_cast<const unsigned char*>(address) - block_memory;
  for (size_t word = offset / 4; word * 4 < offset + bytes; ++word) touch_word(word, kind);
}

void touch_global(const void* address, size_t bytes, Access kind) {
  if (buffers.empty()) return;
  for (const Range& buffer : buffers) {
    if (buffer.holds(address, bytes) && (buffer.writable || kind == Access::read)) return;
  }
  fault(std::string("out of bounds in global memory: a ") +
        (kind == Access::read ? "read" : "write") + " of " + std::to_string(bytes) + " bytes");
}

}  // namespace

void begin_block(const Kernel& kernel, size_t shared_bytes) {
  shared = {block_memory, shared_bytes, true};
  parameters = {kernel.closure, kernel.closure_bytes, false};
  first_epoch_of_block = ++epoch;
  memset(warp_epochs, 0, sizeof warp_epochs);
  memset(block_memory, 0xA5, shared_bytes);
}

void pass_barrier() { ++epoch; }

void warp_barrier(int line) {
  exchange(0xFFFFFFFF, 0, line);
  ++warp_epochs[running_thread];
}

void declare_buffer(const void* begin, size_t bytes, bool writable) {
  buffers.push_back({begin, bytes, writable});
}

void forget_buffers() { buffers.clear(); }

void access(const void* address, size_t bytes, size_t alignment, Access kind) {
  // Host code is instrumented too, and is told from a kernel by its stack.
  const Range all_stacks{stacks, kMaxThreads * kStackBytes, true};
  if (all_stacks.holds(address, bytes) || !all_stacks.holds(__builtin_frame_address(0), 1)) return;
  if (reinterpret_cast<size_t>(address) & (alignment - 1))
    fault("misaligned access of " + std::to_string(bytes) + " bytes");
  if (Range{block_memory, sizeof block_memory, true}.holds(address, 1))
    return touch_shared(address, bytes, kind);
  const Range module{__ehdr_start, static_cast<size_t>(_end - __ehdr_start), false};
  if (kind == Access::read && (module.holds(address, bytes) || parameters.holds(address, bytes)))
    return;
  touch_global(address, bytes, kind);
}

}  // namespace emulator

// The compiler uses the 16-byte hooks from an alignment of 8.
#define EMULATOR_HOOK(kind, bytes)                                                   \
  void __tsan_##kind##bytes(void* address) {                                         \
    emulator::access(address, bytes, bytes < 8 ? bytes : 8, emulator::Access::kind); \
  }
#define EMULATOR_HOOKS(kind)                                     \
  EMULATOR_HOOK(kind, 1)                                         \
  EMULATOR_HOOK(kind, 2)                                         \
  EMULATOR_HOOK(kind, 4)                                         \
  EMULATOR_HOOK(kind, 8)                                         \
  EMULATOR_HOOK(kind, 16)                                        \
  void __tsan_##kind##_range(void* address, size_t bytes) {      \
    emulator::access(address, bytes, 1, emulator::Access::kind); \
  }

extern "C" {
EMULATOR_HOOKS(read)
EMULATOR_HOOKS(write)
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
}
