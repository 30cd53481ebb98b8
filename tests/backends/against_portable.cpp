// Checks the kernels that this processor cannot run from Python against the portable ones, which Python does check.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "../../csrc/experts.h"

namespace outlast {
extern const Kernels tested_kernels, portable_kernels;
}
using namespace outlast;
using Floats = std::vector<float>;

namespace {

#if defined(__x86_64__)
constexpr float kEightBitTolerance = 2e-2f;  // without VNNI, activations are rounded in other steps
#else
constexpr float kEightBitTolerance = 1e-3f;
#endif

uint64_t progress;
ThreadPool pool(2, &progress);
int failures;

Floats normal(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

// `tolerance` is a share of the largest expected value.
void expect(const char* what, const Floats& got, const Floats& expected, float tolerance) {
  float largest = 0;
  for (float value : expected) largest = std::max(largest, std::abs(value));
  const bool agrees = largest > 0 && std::equal(got.begin(), got.end(), expected.begin(), [&](float a, float b) {
                        return std::abs(a - b) <= tolerance * largest;
                      });
  std::printf("%s: %s\n", agrees ? "ok" : "FAILED", what);
  failures += !agrees;
}

template <class Compute>
void compare(const char* what, float tolerance, Compute compute) {
  expect(what, compute(tested_kernels), compute(portable_kernels), tolerance);
}

// With `rows` of 0, returns the embedding of one token instead.
Floats matmul(const Kernels& kernels, WeightFormat format, int rows) {
  constexpr int kOutputs = 77, kInputs = 328;
  Matrix matrix{nullptr, kOutputs, kInputs, format};
  std::vector<uint8_t> memory(kernels.matrix_bytes(matrix)), values(kOutputs * kInputs), zeros(values.size());
  matrix.data = memory.data();
  const Floats weights = normal(values.size(), 1), x = normal(rows * kInputs, 2);
  Floats scales(values.size()), factors(values.size(), 1.f / 64), out(rows ? rows * kOutputs : kInputs);
  if (format.group) {
    for (size_t at = 0; at < values.size(); at++) {
      values[at] = int(weights[at] * 1000) & ((1 << format.bits) - 1),
      zeros[at] = format.bits == 6 ? 16 + at % 32 : at % (1 << format.bits);
      scales[at] = float(1 << at % 4);  // which every kind of scale can hold
    }
    const bool has_zeros = format.scale <= ScaleKind::kShort && !format.has_table;
    const float* minimums = format.has_minimums ? scales.data() + 1 : nullptr;
    kernels.pack_integers(pool, matrix, 0, kOutputs,
                          {values.data(), kInputs, 1, has_zeros ? zeros.data() : nullptr, scales.data(), minimums,
                           factors.data(), factors.data()});
  } else {
    kernels.pack(pool, matrix, 0, kOutputs, weights.data());
  }
  const int32_t token = 41;
  if (rows)
    kernels.linear(pool, rows, x.data(), matrix, {out.data(), kOutputs, nullptr, 0});
  else
    kernels.embed(pool, 1, matrix, &token, 1, out.data());
  return out;
}

Floats attention(const Kernels& kernels, int chunk, int window, int cell_bytes) {
  constexpr int kTokens = 300, kHeads = 6, kKvHeads = 2, kDim = 80, kPadded = 96,
                kWidth = (kHeads + 2 * kKvHeads) * kDim;
  constexpr size_t kBlockUnits = kKvHeads * 2 * kCacheBlockTokens * (kPadded / 2 + 1);
  std::vector<int32_t> units(kBlockUnits * kTokens / 10, -1), numbers(kTokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  const LayerCache cache{units.data(), kBlockUnits, kKvHeads, kDim, kPadded, cell_bytes};
  const Floats qkv = normal(kTokens * kWidth, 3), angles = normal(kTokens * kDim, 4);
  Floats queries(chunk * kHeads * kDim), out(kTokens * kHeads * kDim);
  for (int start = 0; start < kTokens; start += chunk) {
    const int32_t row_starts[] = {0, chunk}, length = start + chunk;
    kernels.rotate_and_store(pool, chunk, kHeads, &qkv[start * kWidth],
                             {nullptr, nullptr, nullptr, &angles[start * kDim], kDim / 2}, cache, &numbers[start],
                             queries.data());
    kernels.attention(pool, chunk, kHeads, queries.data(), cache, {row_starts, &length, numbers.data(), 0},
                      {0.1f, window ? 3.f : 0, window}, &out[start * kHeads * kDim]);
  }
  return out;
}

Floats norm_and_activations(const Kernels& kernels) {
  constexpr int kWidth = 102;
  Floats residual = normal(2 * kWidth, 5), normed(2 * kWidth), out(6 * kWidth);
  const Floats gains = normal(2 * kWidth, 6);
  kernels.add_norm(pool, 2, kWidth, residual.data(), gains.data(), {gains.data(), &gains[kWidth], 1e-5f, true},
                   normed.data());
  for (int kind = 0; kind < 5; kind++)
    kernels.activate(pool, 1, kWidth, Activation(kind), {normed.data(), 0}, {&normed[kWidth], 0}, &out[kind * kWidth]);
  kernels.gate_clamped(pool, 1, kWidth, normed.data(), {1.7f, 1}, &out[5 * kWidth]);
  return out;
}

Floats recurrence(const Kernels& kernels, int chunk) {
  constexpr int kTokens = 12, kHeads = 2, kKeyDim = 19, kValueDim = 41, kWidth = 2 * kKeyDim + kHeads * kValueDim;
  const Floats x = normal(kTokens * kWidth, 8), taps = normal(4 * kWidth, 9), gates = normal(kTokens * 2 * kHeads, 10);
  Floats inputs(3 * kWidth), matrices(kHeads * kKeyDim * 64), qkv(chunk * kWidth), out(kTokens * kHeads * kValueDim);
  std::vector<int32_t> saves(chunk, -1);
  saves.back() = 0;
  for (int start = 0; start < kTokens; start += chunk) {
    const int32_t row_starts[] = {0, chunk}, source = start ? 0 : -1;
    kernels.convolve(pool, chunk, {kWidth, 4, taps.data(), nullptr}, {&x[start * kWidth], kWidth},
                     {inputs.data(), 0, row_starts, &source, saves.data()}, qkv.data());
    kernels.delta_rule(pool, chunk, {1, kHeads, kKeyDim, kValueDim, &taps[0], &taps[kHeads]}, qkv.data(),
                       &gates[start * 2 * kHeads], {matrices.data(), 0, row_starts, &source, saves.data()},
                       &out[start * kHeads * kValueDim]);
  }
  return out;
}

Floats mamba(const Kernels& kernels, int chunk) {
  constexpr int kTokens = 21, kHeads = 4, kStateDim = 19, kHeadDim = 41, kInner = kHeads * kHeadDim;
  constexpr int kChannels = kInner + 4 * kStateDim, kWidth = kInner + kChannels + kHeads;
  const Floats x = normal(kTokens * kWidth, 13), taps = normal(5 * kChannels, 14);
  Floats inputs(3 * kChannels), matrices(kHeads * kStateDim * 64), xbc(chunk * kChannels), out(kTokens * kInner);
  std::vector<int32_t> saves(chunk, -1);
  saves.back() = 0;
  for (int start = 0; start < kTokens; start += chunk) {
    const int32_t row_starts[] = {0, chunk}, source = start ? 0 : -1;
    const float* projected = &x[start * kWidth];
    kernels.convolve(pool, chunk, {kChannels, 4, taps.data(), &taps[4 * kChannels]}, {projected + kInner, kWidth},
                     {inputs.data(), 0, row_starts, &source, saves.data()}, xbc.data());
    const StridedRows gates{projected, kWidth}, steps{projected + kWidth - kHeads, kWidth};
    const SelectiveScan rule{2, kHeads, kStateDim, kHeadDim, &taps[0], &taps[4], &taps[8], 0.1f, 2, gates, steps};
    kernels.selective_scan(pool, chunk, rule, xbc.data(), {matrices.data(), 0, row_starts, &source, saves.data()},
                           &out[start * kInner]);
  }
  return out;
}

Floats latent_attention(const Kernels& kernels, int chunk, int cell_bytes) {
  constexpr int kTokens = 300, kHeads = 7, kRank = 80, kPadded = 96, kRotated = 12, kWidth = kRank + kRotated;
  constexpr size_t kBlockUnits = kCacheBlockTokens * ((kPadded + kCacheDimMultiple) / 2 + 2);
  std::vector<int32_t> units(kBlockUnits * kTokens / 10, -1), numbers(kTokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  const LayerCache cache{units.data(), kBlockUnits, 1, kRank, kPadded, cell_bytes, kRotated};
  const Floats latents = normal(kTokens * kWidth, 15), angles = normal(kTokens * kRotated, 16);
  const Floats queries = normal(kTokens * kHeads * kRotated, 17);
  Floats absorbed = normal(kTokens * kHeads * kWidth, 18), out(kTokens * kHeads * kRank);
  for (int start = 0; start < kTokens; start += chunk) {
    const int32_t row_starts[] = {0, chunk}, length = start + chunk;
    const LatentTransform rule{{angles.data(), nullptr, 1e-6f, false}, &angles[start * kRotated], true};
    float* own = &absorbed[start * kHeads * kWidth];
    kernels.store_latents(pool, chunk, kHeads, {&queries[start * kHeads * kRotated], kRotated},
                          &latents[start * kWidth], rule, cache, &numbers[start], own);
    kernels.attention(pool, chunk, kHeads, own, cache, {row_starts, &length, numbers.data(), 0}, {0.1f, 0, 0},
                      &out[start * kHeads * kRank]);
  }
  return out;
}

Floats moe(const Kernels& kernels, int rows) {
  constexpr int kExperts = 5, kWidth = 70, kInner = 64, kTopK = 2;
  Experts experts{{}, {}, kWidth, kInner, kTopK, {Activation::kSilu, {}}};
  std::vector<std::vector<uint8_t>> memory;
  for (int at = 0; at < 2 * kExperts; at++) {
    Matrix matrix{nullptr, at % 2 ? kWidth : 2 * kInner, at % 2 ? kInner : kWidth, {12}};
    matrix.data = memory.emplace_back(kernels.matrix_bytes(matrix)).data();
    kernels.pack(pool, matrix, 0, matrix.outputs, normal(matrix.outputs * matrix.inputs, at).data());
    (at % 2 ? experts.down : experts.up).push_back({{{matrix, 0}}, nullptr});
  }
  Floats routes(rows * 2 * kTopK), out(rows * kWidth);
  route(pool, rows, kExperts, normal(rows * kExperts, 11).data(), kTopK, true, nullptr, routes.data());
  ExpertRunner().run(kernels, pool, rows, normal(rows * kWidth, 12).data(), routes.data(), experts, out.data());
  return out;
}

Floats sampling(const Kernels& kernels) {
  const Floats logits = normal(517, 7);
  Floats out;
  for (double uniform = 0.01; uniform < 1; uniform += 0.07) {
    SamplingRow row{};
    row.temperature = 0.8, row.top_p = 0.9, row.top_k = 100, row.uniform = uniform, row.token = -1;
    kernels.sample(pool, 1, int(logits.size()), logits.data(), &row);
    out.insert(out.end(), {float(row.token), row.logprob});
  }
  return out;
}

}  // namespace

int main() {
  using enum ScaleKind;
  const auto with_table = [](int group, ScaleKind scale) {
    return WeightFormat{4,     group, scale,
                        false, true,  {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
  };
  const WeightFormat formats[] = {{12},
                                  {8},
                                  {8, 64},
                                  {4, 64},
                                  {5, 64, kShort},
                                  {6, 64, kShort},
                                  {4, 32, kExponent},
                                  {4, 16, kFp8},
                                  {8, 128, kFloat, false, true},
                                  {8, 32, kHalf},
                                  {5, 32, kHalf, true},
                                  {2, 16, kInteger, true},
                                  {3, 16, kInteger},
                                  {4, 32, kInteger, true},
                                  {6, 16, kInteger},
                                  with_table(32, kHalf),
                                  with_table(16, kInteger)};
  for (const WeightFormat& format : formats) {
    compare("an embedding", 1e-5f, [=](const Kernels& kernels) { return matmul(kernels, format, 0); });
    // Some instruction sets give larger integers other activations than the portable kernels do.
    compare("a matmul", format.bits == 8 || format.has_table || format.scale == kShort ? kEightBitTolerance : 1e-3f,
            [=](const Kernels& kernels) { return matmul(kernels, format, 140); });
    for (int rows : {1, 3, 8, 9, 23})
      expect("a row in any batch", matmul(tested_kernels, format, rows), matmul(tested_kernels, format, 140), 0);
  }
  for (const auto& rule : {std::pair(0, 2), std::pair(37, 2), std::pair(0, 1)}) {
    const auto in_chunks = [=](const Kernels& kernels, int chunk) {
      return attention(kernels, chunk, rule.first, rule.second);
    };
    compare("attention", rule.second == 2 ? 3e-4f : 3e-3f,
            [=](const Kernels& kernels) { return in_chunks(kernels, 300); });
    for (int chunk : {1, 25})
      expect("attention in any chunks", in_chunks(tested_kernels, chunk), in_chunks(tested_kernels, 300), 0);
  }
  for (int cell_bytes : {2, 1}) {
    const auto in_chunks = [=](const Kernels& kernels, int chunk) {
      return latent_attention(kernels, chunk, cell_bytes);
    };
    compare("latent attention", cell_bytes == 2 ? 3e-4f : 3e-3f,
            [=](const Kernels& kernels) { return in_chunks(kernels, 300); });
    expect("latent attention in any chunks", in_chunks(tested_kernels, 3), in_chunks(tested_kernels, 300), 0);
  }
  compare("Mamba-2", 1e-5f, [](const Kernels& kernels) { return mamba(kernels, 21); });
  expect("Mamba-2 token by token", mamba(tested_kernels, 1), mamba(tested_kernels, 21), 0);
  compare("experts", 1e-3f, [](const Kernels& kernels) { return moe(kernels, 200); });
  expect("experts in any batch", moe(tested_kernels, 3), moe(tested_kernels, 200), 0);
  compare("a recurrence", 1e-5f, [](const Kernels& kernels) { return recurrence(kernels, 12); });
  expect("a recurrence token by token", recurrence(tested_kernels, 1), recurrence(tested_kernels, 12), 0);
  compare("a norm and the activations", 1e-5f, norm_and_activations);
  compare("sampling", 1e-6f, sampling);
  return failures;
}
