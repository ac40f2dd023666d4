// Checks the threads under the kernels, which are OpenMP's or those of cpu/pool.h.
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "cpu/runtime.h"
#include "expect.h"

namespace check {
namespace {

using cpfast::parallel_for;

// Each part waits until all have started, which they never do on one thread.
bool parts_run_at_once() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  std::atomic<int> started = 0, met = 0;
  parallel_for(kThreads, kThreads, [&](int64_t, int64_t, int) {
    ++started;
    while (started < kThreads && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    met += started == kThreads;
  });
  return met == kThreads;
}

bool each_part_runs_once_and_a_failure_arrives(int parts, int failing) {
  std::vector<int> runs(parts);
  int thrown = -1;
  try {
    parallel_for(parts, parts, [&](int64_t, int64_t, int part) {
      ++runs[part];
      if (part == failing) throw part;
    });
  } catch (int part) {
    thrown = part;
  }
  return runs == std::vector<int>(parts, 1) && thrown == (failing < parts ? failing : -1);
}

}  // namespace

bool threads_pass() {
  std::atomic<int> failed = !parts_run_at_once();
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&] {
      for (int i = 0; i < 70; ++i) {
        failed += !each_part_runs_once_and_a_failure_arrives(1 + i % 5, i % 7);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  std::printf("threads: %d failed\n", failed.load());
  return failed == 0;
}

}  // namespace check
