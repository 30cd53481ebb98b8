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

  // For profiling. Until this is called with null, all tasks run on the calling thread. Each call of `run` then writes
  // its number of tasks and their seconds from `first` on, as far as they fit.
  void trace(float* first, float* end);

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

template <class Body>
static void parallel_for(ThreadPool& pool, int tasks, const Body& body) {
  pool.run(
      tasks, [](const void* context, int task, int thread) { (*static_cast<const Body*>(context))(task, thread); },
      &body);
}

// Calls `body` once for each row, in tasks large enough to be worth sending to another thread.
template <class Body>
static void parallel_rows(ThreadPool& pool, int rows, int width, const Body& body, int task_values = 4096) {
  const int task_rows = (task_values + width - 1) / width;
  parallel_for(pool, (rows + task_rows - 1) / task_rows, [&](int task, int) {
    for (int row = task * task_rows; row < rows && row < (task + 1) * task_rows; row++) body(size_t(row));
  });
}

}  // namespace outlast
