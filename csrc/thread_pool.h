// Runs the tasks of one operation on several threads, and owns their scratch memory.
//
// Each thread starts on a contiguous range of tasks, so that it streams through memory, and then
// steals from the far end of the others. The caller waits for claimed tasks only: a thread that lost
// its core to another process before it claimed anything holds nobody up.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outlast {

class ThreadPool {
 public:
  using Task = void (*)(const void* context, int task, int thread);

  // `progress` is advanced after each task of the calling thread.
  ThreadPool(int threads, uint64_t* progress);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const;
  void run(int tasks, Task task, const void* context);

  // Scratch is 64-byte aligned, and valid until the next call that takes a size.
  void* shared_scratch(size_t bytes);
  void reserve_thread_scratch(size_t bytes);
  void* thread_scratch(int thread) const;

 private:
  // Hidden, so that code built for a wider instruction set instantiates no standard template that the
  // linker might then hand to every caller.
  struct State;
  State* state_;
};

}  // namespace outlast
