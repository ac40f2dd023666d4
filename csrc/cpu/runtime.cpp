#include "cpu/runtime.h"

#include <pthread.h>

#include <atomic>
#include <exception>
#include <new>

#ifndef _OPENMP
#include "cpu/pool.h"
#endif

namespace cpfast::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

// A child has none of its parent's threads, and would wait for them forever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_parts(int parts, void (*work)(const void*, int), const void* closure) {
  std::exception_ptr failure;
  std::atomic<bool> failed = false;
  const auto run = [&](int part) {
    try {
      work(closure, part);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (forked) {
    for (int part = 0; part < parts; ++part) run(part);
  } else {
#ifdef _OPENMP
#pragma omp parallel for num_threads(parts) schedule(static, 1)
    for (int part = 0; part < parts; ++part) run(part);
#else
    Pool::shared().run(parts, run);
#endif
  }
  if (failure) std::rethrow_exception(failure);
}

void* allocate(size_t bytes) { return ::operator new(bytes, kCacheLine); }

void release(void* memory) { ::operator delete(memory, kCacheLine); }

}  // namespace cpfast::cpu
