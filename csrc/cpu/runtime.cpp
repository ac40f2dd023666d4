#include "cpu/runtime.h"

#include <pthread.h>

#include <exception>
#include <new>

namespace cpfast::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

// GNU OpenMP hangs in a child whose parent had started its threads.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_parts(int parts, void (*work)(const void*, int), const void* closure) {
  std::exception_ptr failure;
#ifdef _OPENMP
#pragma omp parallel for num_threads(parts) schedule(static, 1) if (!forked)
#endif
  for (int part = 0; part < parts; ++part) {
    try {
      work(closure, part);
    } catch (...) {
#ifdef _OPENMP
#pragma omp critical(cpfast_failure)
#endif
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void* allocate(size_t bytes) { return ::operator new(bytes, kCacheLine); }

void release(void* memory) { ::operator delete(memory, kCacheLine); }

}  // namespace cpfast::cpu
