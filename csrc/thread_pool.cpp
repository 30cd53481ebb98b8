#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace outlast {
namespace {

#if defined(__APPLE__) && defined(__aarch64__)
constexpr size_t kCacheLine = 128;
#else
constexpr size_t kCacheLine = 64;
#endif
// Longer than the gap between two operations of a step, shorter than the gap between two steps.
constexpr std::chrono::microseconds kSpin{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// A place to wait for a condition on atomics: spins briefly, then sleeps.
class Signal {
 public:
  template <class Condition>
  void await(Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (int spins = 1; !holds(); spins++) {
      relax();
      if (spins % 16 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        sleepers_++;
        wake_.wait(lock, holds);
        sleepers_--;
        return;
      }
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
};

// Unclaimed tasks [begin, end), in one word so that a claim is one exchange.
class alignas(kCacheLine) TaskRange {
 public:
  void assign(uint64_t begin, uint64_t end) { bounds_.store(begin << 32 | end, std::memory_order_release); }

  // The claimed task, or -1.
  int claim(bool from_front) {
    uint64_t bounds = bounds_.load(std::memory_order_relaxed);
    while (true) {
      const int begin = int(bounds >> 32), end = int(uint32_t(bounds));
      if (begin == end) return -1;
      const uint64_t rest = from_front ? bounds + (uint64_t{1} << 32) : bounds - 1;
      if (bounds_.compare_exchange_weak(bounds, rest, std::memory_order_acquire)) return from_front ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> bounds_{0};
};

class Scratch {
 public:
  void* data() const { return lines_.get(); }

  void reserve(size_t bytes) {
    if (bytes <= bytes_) return;
    lines_.reset(new Line[bytes / kCacheLine + 1]);
    bytes_ = bytes;
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> lines_;
  size_t bytes_ = 0;
};

}  // namespace

struct ThreadPool::State {
  State(int threads, uint64_t* progress) : ranges(threads), scratch(threads), progress(progress) {}

  void advance() { __atomic_store_n(progress, *progress + 1, __ATOMIC_RELAXED); }

  // `task` and `context` are read only while a claim is held, and then they cannot change. Tasks are counted as done
  // before the search for more, which reads a cache line of each other thread.
  void drain(int thread) {
    const int threads = int(ranges.size());
    for (int offset = 0; offset < threads && unfinished.load(std::memory_order_relaxed); offset++) {
      TaskRange& range = ranges[(thread + offset) % threads];
      int done = 0;
      for (int index; (index = range.claim(offset == 0)) >= 0; done++) {
        task(context, index, thread);
        if (thread == 0) advance();
      }
      if (done && (unfinished -= done) == 0) finished.notify();
    }
  }

  void run_traced(int tasks, Task traced, const void* given) {
    const bool fits = trace_end - trace_at > tasks;
    if (fits) *trace_at++ = float(tasks);
    for (int index = 0; index < tasks; index++) {
      const auto start = std::chrono::steady_clock::now();
      traced(given, index, 0);
      if (fits) *trace_at++ = std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count();
    }
  }

  void help(int thread) {
    for (uint64_t seen = 0; !stopping; drain(thread)) {
      started.await([&] { return epoch != seen; });
      seen = epoch;
    }
  }

  void stop() {
    stopping = true;
    epoch++;
    started.notify();
    for (std::thread& helper : helpers) helper.join();
  }

  std::vector<TaskRange> ranges;
  std::vector<Scratch> scratch;
  Scratch shared;
  std::vector<std::thread> helpers;
  uint64_t* progress;
  Task task = nullptr;
  const void* context = nullptr;
  float *trace_at = nullptr, *trace_end = nullptr;
  alignas(kCacheLine) std::atomic<uint64_t> epoch{0};
  std::atomic<bool> stopping{false};
  alignas(kCacheLine) std::atomic<int> unfinished{0};
  Signal started, finished;
};

ThreadPool::ThreadPool(int threads, uint64_t* progress) {
  auto state = std::make_unique<State>(threads, progress);
  try {
    for (int thread = 1; thread < threads; thread++) state->helpers.emplace_back(&State::help, state.get(), thread);
  } catch (...) {
    state->stop();
    throw;
  }
  state_ = state.release();
}

ThreadPool::~ThreadPool() {
  state_->stop();
  delete state_;
}

int ThreadPool::threads() const { return int(state_->ranges.size()); }

void ThreadPool::run(int tasks, Task task, const void* context) {
  State& state = *state_;
  if (state.trace_at) return state.run_traced(tasks, task, context);
  if (tasks == 1) {
    task(context, 0, 0);
    state.advance();
    return;
  }
  state.task = task;
  state.context = context;
  state.unfinished = tasks;
  const uint64_t count = state.ranges.size();
  for (uint64_t thread = 0; thread < count; thread++)
    state.ranges[thread].assign(tasks * thread / count, tasks * (thread + 1) / count);
  state.epoch++;
  state.started.notify();
  state.drain(0);
  state.finished.await([&] { return state.unfinished == 0; });
}

void ThreadPool::trace(float* first, float* end) { state_->trace_at = first, state_->trace_end = end; }

void* ThreadPool::shared_scratch(size_t bytes) {
  state_->shared.reserve(bytes);
  return state_->shared.data();
}

void ThreadPool::reserve_thread_scratch(size_t bytes) {
  for (Scratch& scratch : state_->scratch) scratch.reserve(bytes);
}

void* ThreadPool::thread_scratch(int thread) const { return state_->scratch[thread].data(); }

}  // namespace outlast
