// Prints this machine's read bandwidth in bytes/s, then its int16 and int8 operations/s. ceilings.py runs it.
#if defined(__AVX512BW__)
#define OUTLAST_VECTOR_512
#elif defined(__AVX2__)
#define OUTLAST_VECTOR_256
#elif defined(__ARM_FEATURE_DOTPROD)
#define OUTLAST_NEON
#endif
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512BW__))
#define OUTLAST_VNNI
#endif

#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../csrc/kernels/vector.h"

using namespace outlast;

namespace {

constexpr size_t kBytes = size_t(1) << 30;
constexpr int kChains = 12, kRounds = 10'000'000;
int threads;
volatile int32_t sink;

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 5; attempt++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; thread++) running.emplace_back(work, thread);
    for (std::thread& each : running) each.join();
    best = min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Some processors read faster from several places at once.
template <int Places>
double read_rate(const char* memory) {
  const size_t share = kBytes / threads / Places / 4096 * 4096;
  return double(share) * threads * Places / best_seconds([=](int thread) {
           Ints seen{};
           for (const char *at = memory + thread * Places * share, *end = at + share; at < end; at += kCacheLine)
             for (int place = 0; place < Places; place++) {
               __builtin_prefetch(at + place * share + 2048, 0, 2);
               seen |= load<Ints>(at + place * share);
             }
           sink = sum_lanes(seen);
         });
}

template <class Dot>
double operation_rate(int products_per_lane, Dot dot) {
  return 2.0 * products_per_lane * kLanes * kChains * kRounds * threads / best_seconds([=](int thread) {
           Ints sums[kChains], input = lane_numbers() + thread;
           OUTLAST_UNROLL
           for (int chain = 0; chain < kChains; chain++) sums[chain] = splat(chain);
           for (int round = 0; round < kRounds; round++) {
             OUTLAST_UNROLL
             for (int chain = 0; chain < kChains; chain++) dot(sums[chain], input);
           }
           OUTLAST_UNROLL
           for (int chain = 0; chain < kChains; chain++) sink = sum_lanes(sums[chain]);
         });
}

}  // namespace

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  const double read =
      max(max(read_rate<1>(memory), read_rate<2>(memory)), max(read_rate<4>(memory), read_rate<8>(memory)));
  const double words = operation_rate(2, [](Ints& sum, Ints x) { dot_words(sum, x, x); });
#if defined(OUTLAST_NIBBLE_DOT)
  const double bytes = words * 4 / 3;  // three instructions for twice the products of two, if they may saturate
#else
  const double bytes = operation_rate(4, [](Ints& sum, Ints x) { dot_bytes(sum, x, x); });
#endif
  std::printf("%g %g %g\n", read, words, bytes);
}
