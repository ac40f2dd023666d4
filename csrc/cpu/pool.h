// Threads for builds without OpenMP. They sleep between jobs, since starting a thread takes longer
// than a small kernel does.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace cpfast::cpu {

class Pool {
 public:
  // It is never destroyed, because its threads wait on it until the process ends.
  static Pool& shared() {
    static Pool* const pool = new Pool;
    return *pool;
  }

  // Calls `work`, which must not throw, for each part. The caller takes parts too, so a job never
  // waits for a thread that is busy with another.
  void run(int parts, const std::function<void(int)>& work) {
    Job job{work, parts, parts};
    Lock lock(mutex_);
    for (; threads_ < parts - 1; ++threads_) std::thread([this] { serve(); }).detach();
    jobs_.push_back(&job);
    for (int part = 1; part < parts; ++part) posted_.notify_one();
    while (job.unstarted > 0) run_part(job, lock);
    finished_.wait(lock, [&] { return job.unfinished == 0; });
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Job {
    const std::function<void(int)>& work;
    int unstarted, unfinished;
  };

  void serve() {
    Lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return !jobs_.empty(); });
      run_part(*jobs_.front(), lock);
    }
  }

  void run_part(Job& job, Lock& lock) {
    const int part = --job.unstarted;
    if (part == 0) jobs_.remove(&job);
    lock.unlock();
    job.work(part);
    lock.lock();
    if (--job.unfinished == 0) finished_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::list<Job*> jobs_;  // those with parts that nobody has started
  int threads_ = 0;
};

}  // namespace cpfast::cpu
