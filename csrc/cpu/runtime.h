// Threads and scratch memory. They are compiled once, for the baseline, so that the kernels
// instantiate nothing from the standard library that the linker could share between them.
#pragma once

#include <cstddef>

#include "core/lanes.h"

namespace cpfast {
namespace cpu {

// Calls work(closure, part) for each part in [0, parts), on as many threads. An exception from
// any of them is rethrown afterwards.
void run_parts(int parts, void (*work)(const void* closure, int part), const void* closure);

// Aligned to a cache line. Throws std::bad_alloc.
void* allocate(size_t bytes);
void release(void* memory);

}  // namespace cpu

inline namespace CPFAST_TARGET {

template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : data_(static_cast<T*>(cpu::allocate(size * sizeof(T)))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cpu::release(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

template <class T>
CPFAST_INLINE void fill(T* data, int64_t size, T value) {
  for (int64_t i = 0; i < size; ++i) data[i] = value;
}

// Waking a thread costs about as much as this many values.
constexpr int64_t kValuesPerThread = 1 << 15;

CPFAST_INLINE int threads_for(int64_t values, int threads) {
  return static_cast<int>(greater<int64_t>(1, lesser<int64_t>(threads, values / kValuesPerThread)));
}

// Cuts [0, items) into even ranges, at most one a thread, and calls work(begin, end, part) on each.
template <class Work>
void parallel_for(int64_t items, int threads, const Work& work) {
  const int parts = static_cast<int>(lesser<int64_t>(threads, items));
  if (parts <= 1) return work(0, items, 0);
  const auto run = [&](int part) { work(items * part / parts, items * (part + 1) / parts, part); };
  cpu::run_parts(
      parts, [](const void* closure, int part) { (*static_cast<decltype(&run)>(closure))(part); },
      &run);
}

// Calls work(begin, end, inner_threads) over independent problems of `size` values each. Threads
// share out the problems if there are enough of them, and otherwise work on each together.
template <class Work>
void parallel_problems(int64_t problems, int64_t size, int threads, const Work& work) {
  const int inner = threads_for(size, threads);
  if (inner > 1 && problems < 4 * threads) return work(0, problems, inner);
  parallel_for(problems, threads_for(problems * size, threads),
               [&](int64_t begin, int64_t end, int) { work(begin, end, 1); });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
