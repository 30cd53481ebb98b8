// Hyper-connections, whose residual is several streams side by side. `width` is that of one stream.
#pragma once

#include "recurrence.h"

namespace outlast {
namespace {

void mix_streams(ThreadPool& pool, int rows, int count, int width, const float* logits, const float* streams,
                 float* out) {
  parallel_rows(pool, rows, count * width, [&](size_t row) {
    for (int at = 0; at < width; at += kLanes) {
      Floats sum{};
      for (size_t stream = row * count; stream < (row + 1) * count; stream++)
        sum = fma(sigmoid(load_first(logits + stream * width + at, width - at)),
                  load_first(streams + stream * width + at, width - at), sum);
      store_first(out + row * width + at, sum, width - at);
    }
  });
}

void add_to_streams(ThreadPool& pool, int rows, int count, int width, float* streams, const float* logits,
                    const float* update) {
  parallel_rows(pool, rows * count, width, [&](size_t stream) {
    const Floats weight = 2.f * sigmoid(splat(logits[stream]));
    const float* from = update + stream / count * width;
    float* to = streams + stream * width;
    for (int at = 0; at < width; at += kLanes)
      store_first(to + at, fma(load_first(from + at, width - at), weight, load_first(to + at, width - at)), width - at);
  });
}

void gate_by_match(ThreadPool& pool, int rows, int count, int width, const float* queries, const float* keys,
                   const float* values, float* out) {
  parallel_rows(pool, rows * count, width, [&](size_t stream) {
    const float match = dot(queries + stream * width, keys + stream * width, width) / __builtin_sqrtf(float(width));
    const float root = __builtin_sqrtf(max(__builtin_fabsf(match), 1e-6f)) * float((match > 0) - (match < 0));
    std::memcpy(out + stream * width, values + stream / count * width, width * sizeof(float));
    scale_row(out + stream * width, width, sigmoid(splat(root))[0]);
  });
}

}  // namespace
}  // namespace outlast
