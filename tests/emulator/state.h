// What the scheduler and the memory checks know of each other.
#pragma once

#include <string>

#include "emulator.h"

namespace emulator {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 227 << 10;  // of any card
constexpr size_t kStackBytes = 128 << 10;

extern char* stacks;        // kMaxThreads of kStackBytes each.
extern int running_thread;  // Its index in the block, or -1 outside a kernel.

// Ends the launch from within a thread.
[[noreturn]] void fault(const std::string& what);

void begin_block(const Kernel& kernel, size_t shared_bytes);
void pass_barrier();

}  // namespace emulator
