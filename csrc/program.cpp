// Operations recorded on fixed buffers, and replayed in one call for any number of rows.
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <functional>
#include <map>

#include "bindings.h"
#include "experts.h"

namespace outlast {
namespace {

// One layer's view of the KV cache: [blocks, kv_heads, keys and values, 32-bit units]. Each token has a scale.
// A latent cache has its two halves in one run of units.
using CacheView = nb::ndarray<int32_t, nb::ndim<4>, nb::device::cpu>;

LayerCache layer_cache(const CacheView& view, int head_dim, int rotated_dim = 0) {
  const auto padded = [](int dim) { return (dim + kCacheDimMultiple - 1) / kCacheDimMultiple * kCacheDimMultiple; };
  const int cell_units = int(view.shape(3)) / kCacheBlockTokens - (rotated_dim ? 2 : 1);
  const int cell_bytes = 4 * cell_units / (padded(head_dim) + padded(rotated_dim));
  return {view.data(), size_t(view.stride(0)), int(view.shape(1)), head_dim, padded(head_dim), cell_bytes, rotated_dim};
}

struct LoadedNorm {
  In weight;
  std::optional<In> bias;
  Norm norm;

  LoadedNorm(In weight, std::optional<In> bias, float eps, bool centered, int groups)
      : weight(weight), bias(bias), norm{weight.data(), data_or_null(bias), eps, centered, groups} {}
};

const Norm* norm_or_null(const std::optional<LoadedNorm>& loaded) { return loaded ? &loaded->norm : nullptr; }

// One layer's recurrent states, as [slots, floats], with the step's buffers that map sequences to slots.
struct StepStates {
  nb::ndarray<float, nb::ndim<2>, nb::device::cpu> slots;
  Indices row_starts, sources, saves;

  States states() const {
    return {slots.data(), size_t(slots.stride(0)), row_starts.data(), sources.data(), saves.data()};
  }
};

// The step's buffers that locate each sequence in the KV cache.
struct StepSequences {
  Indices row_starts, context_lengths, block_tables;

  Sequences sequences() const {
    return {row_starts.data(), context_lengths.data(), block_tables.data(), width(block_tables)};
  }
};

using PooledKeys = nb::ndarray<int32_t, nb::ndim<2>, nb::device::cpu>;  // one layer's, as [blocks, 32-bit units]

using Segments = std::vector<std::tuple<PackedMatrix, int>>;   // of a matrix, each with its first output
using LoadedLinear = std::tuple<Segments, std::optional<In>>;  // with its bias

std::vector<ExpertLinear> expert_linears(const std::vector<LoadedLinear>& loaded) {
  std::vector<ExpertLinear> linears;
  for (const auto& [segments, bias] : loaded) {
    linears.push_back({{}, data_or_null(bias)});
    for (const auto& [packed, first_output] : segments)
      linears.back().segments.push_back({packed.matrix, first_output});
  }
  return linears;
}

// What the LoRA adapter in each slot adds to one matrix's output: x * down^T * up^T, from a given column on.
struct LoraSlots {
  using Term = std::tuple<PackedMatrix, PackedMatrix, int>;
  std::map<int, std::vector<Term>> by_slot;
};

class Program {
 public:
  // An eager program records nothing: it runs each operation at once, on all the rows of its output.
  Program(Device& device, bool eager)
      : kernels_(device.kernels), pool_(device.pool), clock_(device.clock), eager_(eager) {}

  void run(int rows) {
    nb::gil_scoped_release released;
    for (const auto& operation : operations_) clock_.time(operation.first, [&] { operation.second(rows); });
  }

  void run_only(size_t index, int rows) {
    nb::gil_scoped_release released;
    const auto& operation = operations_.at(index);
    clock_.time(operation.first, [&] { operation.second(rows); });
  }

  void embed(PackedMatrix table, Indices token_ids, float scale, Out out) {
    record(out,
           [=, this](int rows) { kernels_.embed(pool_, rows, table.matrix, token_ids.data(), scale, out.data()); });
  }

  void gather(In x, Indices indices, Out out) {
    record(out, [=](int rows) {
      const size_t size = width(x);
      for (size_t at = 0; at < size_t(rows) * width(out) / size; at++)
        std::copy_n(x.data() + indices.data()[at] * size, size, out.data() + at * size);
    });
  }

  // Each run is a first column and a count.
  void columns(In x, std::vector<std::tuple<int, int>> runs, Out out) {
    record(out, [=, this](int rows) {
      parallel_rows(pool_, rows, width(out), [&](size_t row) {
        float* to = out.data() + row * width(out);
        for (const auto& [first, count] : runs) to = std::copy_n(x.data() + row * width(x) + first, count, to);
      });
    });
  }

  void join(std::vector<In> parts, Out out) {
    record(out, [=, this](int rows) {
      parallel_rows(pool_, rows, width(out), [&](size_t row) {
        float* to = out.data() + row * width(out);
        for (const In& part : parts) to = std::copy_n(part.data() + row * width(part), width(part), to);
      });
    });
  }

  void overlay(Out x, In features, Indices chosen, bool adds) {
    record(x, [=, this](int rows) {
      const size_t size = width(x);
      for (int row = 0; row < rows; row++)
        if (chosen.data()[row] && adds)
          kernels_.add(pool_, 1, width(x), x.data() + row * size, features.data() + row * size);
        else if (chosen.data()[row])
          std::copy_n(features.data() + row * size, size, x.data() + row * size);
    });
  }

  // The activation is a gate's if `out` has half the matrix's outputs. A gate needs a single segment.
  void linear(In x, Segments segments, std::optional<In> bias, std::optional<Activation> activation, Out out) {
    const bool gated = activation && width(out) < std::get<0>(segments[0]).matrix.outputs;
    record(
        out,
        [=, this](int rows) {
          const Gate gate{activation.value_or(Activation{}), {}};
          matmuls_.clear();
          for (const auto& [weights, column] : segments) {
            const Columns columns{out.data() + column, size_t(width(out)), bias ? bias->data() + column : nullptr, 0};
            matmuls_.push_back({&weights.matrix, rows, x.data(), nullptr, columns, gated ? &gate : nullptr,
                                activation && !gated ? &*activation : nullptr});
          }
          kernels_.matmuls(pool_, int(matmuls_.size()), matmuls_.data());
        },
        Work::kMatmul);
  }

  // Multiplies each head of `x` by its own matrix. A head of `out` may have more columns than that fills.
  void head_linear(In x, std::vector<PackedMatrix> heads, Out out) {
    std::vector<int32_t> sources(x.shape(0));
    for (size_t row = 0; row < sources.size(); row++) sources[row] = int32_t(row * heads.size());
    record(
        out,
        [=, this](int rows) {
          matmuls_.clear();
          for (size_t head = 0; head < heads.size(); head++) {
            const Matrix& matrix = heads[head].matrix;
            const Columns columns{out.data() + head * width(out) / heads.size(), size_t(width(out)), nullptr, 0};
            matmuls_.push_back({&matrix, rows, x.data() + head * matrix.inputs, sources.data(), columns});
          }
          kernels_.matmuls(pool_, int(matmuls_.size()), matmuls_.data());
        },
        Work::kMatmul);
  }

  // Applies LoRA. Adjacent rows with the same slot share their matmuls.
  void adapt(In x, const LoraSlots* low_ranks, Indices slots, Out out) {
    record(
        out,
        [=, this](int rows) {
          for (int first = 0, end = 0; first < rows; first = end) {
            while (end < rows && slots.data()[end] == slots.data()[first]) end++;
            const auto terms = low_ranks->by_slot.find(slots.data()[first]);
            if (terms == low_ranks->by_slot.end()) continue;
            for (const auto& [down, up, column] : terms->second) {
              const size_t rank = down.matrix.outputs, stride = width(out);
              narrow_.resize(std::max(narrow_.size(), (end - first) * rank));
              kernels_.linear(pool_, end - first, x.data() + size_t(first) * width(x), down.matrix,
                              {narrow_.data(), rank, nullptr, 0});
              float* columns = out.data() + first * stride + column;
              kernels_.linear(pool_, end - first, narrow_.data(), up.matrix, {columns, stride, columns, stride});
            }
          }
        },
        Work::kMatmul);
  }

  void route(In logits, bool renormalizes, std::optional<In> scales, Out routes) {
    record(routes, [=, this](int rows) {
      outlast::route(pool_, rows, width(logits), logits.data(), width(routes) / 2, renormalizes, data_or_null(scales),
                     routes.data());
    });
  }

  void route_by_sigmoid(In logits, SigmoidRouting rule, std::optional<In> bias, Out routes) {
    rule.bias = data_or_null(bias);
    record(routes, [=, this, kept = bias](int rows) {
      outlast::route_by_sigmoid(pool_, rows, width(logits), logits.data(), width(routes) / 2, rule, routes.data());
    });
  }

  void experts(In x, In routes, std::vector<LoadedLinear> up, std::vector<LoadedLinear> down, Activation activation,
               float steepness, float limit, Out out) {
    Experts experts{
        expert_linears(up), expert_linears(down), width(x), 0, width(routes) / 2, {activation, {steepness, limit}}};
    experts.inner = experts.down[0].segments[0].matrix.inputs;
    const auto& [last, first_output] = experts.up[0].segments.back();
    experts.is_gated = first_output + last.outputs > experts.inner;
    record(
        out,
        [=, this, kept = std::pair(up, down)](int rows) {
          expert_runner_.run(kernels_, pool_, rows, x.data(), routes.data(), experts, out.data());
        },
        Work::kMatmul);
  }

  void add(Out residual, In update) {
    record(residual,
           [=, this](int rows) { kernels_.add(pool_, rows, width(residual), residual.data(), update.data()); });
  }

  void add_norm(Out residual, std::optional<In> update, LoadedNorm norm, Out out) {
    record(out, [=, this](int rows) {
      const int size = width(norm.weight) / norm.norm.groups;
      kernels_.add_norm(pool_, rows * (width(out) / size), size, residual.data(), data_or_null(update), norm.norm,
                        out.data());
    });
  }

  void activate(In x, Activation kind, Out out) {
    record(out, [=, this](int rows) {
      const StridedRows values{width(x) > width(out) ? x.data() + width(out) : nullptr, width(x)};
      kernels_.activate(pool_, rows, width(out), kind, {x.data(), width(x)}, values, out.data());
    });
  }

  void gate(In x, Activation kind, In values, Out out) {
    record(out, [=, this](int rows) {
      kernels_.activate(pool_, rows, width(out), kind, {x.data(), width(x)}, {values.data(), width(out)}, out.data());
    });
  }

  void scale(Out x, float factor) {
    record(x, [=, this](int rows) { kernels_.scale(pool_, rows, width(x), x.data(), factor); });
  }

  void soft_cap(Out x, float cap) {
    record(x, [=, this](int rows) { kernels_.soft_cap(pool_, rows, width(x), x.data(), cap); });
  }

  void rotary_angles(Indices positions, In frequencies, Indices axes, float amplitude, float query_growth,
                     int query_period, Out out) {
    record(out, [=, this](int rows) {
      const Rotary rotary{frequencies.data(), axes.data(), width(frequencies), amplitude, query_growth, query_period};
      kernels_.rotary_angles(pool_, rows, positions.data(), rotary, out.data());
    });
  }

  void rotate_and_store(In qkv, std::optional<LoadedNorm> query_norm, std::optional<LoadedNorm> key_norm,
                        std::optional<LoadedNorm> value_norm, std::optional<In> angles, CacheView cache, int head_dim,
                        Indices slots, Out queries) {
    record(queries, [=, this](int rows) {
      const HeadTransform transform{norm_or_null(query_norm),        norm_or_null(key_norm),
                                    norm_or_null(value_norm),        data_or_null(angles),
                                    angles ? width(*angles) / 2 : 0, angles && width(*angles) % 2};
      kernels_.rotate_and_store(pool_, rows, width(queries) / head_dim, qkv.data(), transform,
                                layer_cache(cache, head_dim), slots.data(), queries.data());
    });
  }

  void store_latents(In queries, In latents, LoadedNorm norm, In angles, bool is_interleaved, CacheView cache,
                     Indices slots, Out absorbed) {
    record(absorbed, [=, this](int rows) {
      const int rank = width(norm.weight), heads = width(absorbed) / width(latents), dim = width(queries) / heads;
      kernels_.store_latents(pool_, rows, heads, {queries.data() + dim - width(angles), dim}, latents.data(),
                             {norm.norm, angles.data(), is_interleaved}, layer_cache(cache, rank, width(angles)),
                             slots.data(), absorbed.data());
    });
  }

  void attention(In queries, CacheView cache, int head_dim, StepSequences step, AttentionParams rule,
                 std::optional<Indices> visible_ends, std::optional<In> sinks, Out out) {
    rule.visible_ends = data_or_null(visible_ends), rule.sinks = data_or_null(sinks);
    record(
        out,
        [=, this, kept = std::pair(visible_ends, sinks)](int rows) {
          const int heads = width(out) / head_dim, rotated_dim = width(queries) / heads - head_dim;
          kernels_.attention(pool_, rows, heads, queries.data(), layer_cache(cache, head_dim, rotated_dim),
                             step.sequences(), rule, out.data());
        },
        Work::kAttention);
  }

  // A row of `biases` has the distance 0 in its middle.
  void encoder_attention(Out qkv, std::optional<LoadedNorm> query_norm, std::optional<LoadedNorm> key_norm,
                         std::optional<In> angles, EncoderAttention rule, std::optional<In> biases, Indices row_starts,
                         Out out) {
    if (biases) rule.biases = biases->data() + width(*biases) / 2, rule.bias_stride = width(*biases);
    record(
        out,
        [=, this, kept = biases](int rows) {
          const HeadTransform transform{norm_or_null(query_norm), norm_or_null(key_norm), nullptr, data_or_null(angles),
                                        angles ? width(*angles) / 2 : 0};
          kernels_.encoder_attention(pool_, rows, rule, transform, row_starts.data(), qkv.data(), out.data());
        },
        Work::kAttention);
  }

  void select_groups(In projected, LoadedNorm query_norm, LoadedNorm key_norm, In angles, int group_tokens,
                     PooledKeys keys, Indices slots, StepStates history, StepSequences step, Array<int32_t> groups) {
    record(
        groups,
        [=, this](int rows) {
          const int dim = width(key_norm.weight), heads = width(projected) / dim - 1, top_k = width(groups) - 1;
          const Indexer rule{heads,           dim,           width(angles) / 2, top_k,       group_tokens,
                             query_norm.norm, key_norm.norm, angles.data(),     keys.data(), size_t(keys.stride(0))};
          kernels_.select_groups(pool_, rows, rule, projected.data(), slots.data(), history.states(), step.sequences(),
                                 groups.data());
        },
        Work::kAttention);
  }

  void sparse_attention(In queries, CacheView cache, int head_dim, StepSequences step, float scale, Indices groups,
                        int group_tokens, Out out) {
    record(
        out,
        [=, this](int rows) {
          AttentionParams rule{scale, 0, 0};
          rule.selection = {groups.data(), width(groups) - 1, group_tokens};
          kernels_.attention(pool_, rows, width(out) / head_dim, queries.data(), layer_cache(cache, head_dim),
                             step.sequences(), rule, out.data());
        },
        Work::kAttention);
  }

  void embed_ngrams(PackedMatrix table, Indices token_ids, Array<const int64_t> multipliers, Array<const int64_t> sizes,
                    int boundary_id, StepStates history, Out out) {
    record(out, [=, this](int rows) {
      const NgramHash rule{width(multipliers), width(sizes), boundary_id, multipliers.data(), sizes.data()};
      hashes_.resize(std::max(hashes_.size(), size_t(rows) * rule.heads));
      kernels_.hash_ngrams(pool_, rows, rule, token_ids.data(), history.states(), hashes_.data());
      kernels_.embed(pool_, rows * rule.heads, table.matrix, hashes_.data(), 1, out.data());
    });
  }

  void mix_streams(In logits, In streams, Out out) {
    record(out, [=, this](int rows) {
      kernels_.mix_streams(pool_, rows, width(streams) / width(out), width(out), logits.data(), streams.data(),
                           out.data());
    });
  }

  void add_to_streams(Out streams, In logits, In update) {
    record(streams, [=, this](int rows) {
      kernels_.add_to_streams(pool_, rows, width(logits), width(update), streams.data(), logits.data(), update.data());
    });
  }

  void gate_by_match(In queries, In keys, In values, Out out) {
    record(out, [=, this](int rows) {
      kernels_.gate_by_match(pool_, rows, width(out) / width(values), width(values), queries.data(), keys.data(),
                             values.data(), out.data());
    });
  }

  // The input starts at column `first`. If gated, the gates before and after the convolution precede it.
  void convolve(In x, int first, bool is_gated, In weights, std::optional<In> bias, int dilation, StepStates step,
                Out out) {
    record(
        out,
        [=, this](int rows) {
          const int channels = width(out);
          const float* input = x.data() + first;
          Convolution rule{channels, width(weights) / channels, weights.data(), data_or_null(bias)};
          rule.dilation = dilation;
          if (is_gated) rule.before = input - 2 * channels, rule.after = input - channels;
          kernels_.convolve(pool_, rows, rule, {input, width(x)}, step.states(), out.data());
        },
        Work::kAttention);
  }

  void selective_scan(In xbc, In projected, In a_log, In dt_bias, In skips, std::tuple<float, float> step_range,
                      int groups, StepStates step, Out out) {
    record(
        out,
        [=, this](int rows) {
          const int heads = width(a_log), state_dim = (width(xbc) - width(out)) / (2 * groups),
                    stride = width(projected);
          const auto [least, largest] = step_range;
          const StridedRows gates{projected.data(), stride}, steps{projected.data() + stride - heads, stride};
          const SelectiveScan rule{groups,       heads,          state_dim,    width(out) / heads,
                                   a_log.data(), dt_bias.data(), skips.data(), least,
                                   largest,      gates,          steps};
          kernels_.selective_scan(pool_, rows, rule, xbc.data(), step.states(), out.data());
        },
        Work::kAttention);
  }

  void delta_rule(In qkv, In gates, In a_log, In dt_bias, int key_heads, StepStates step, Out out) {
    record(
        out,
        [=, this](int rows) {
          const int heads = width(a_log), key_dim = (width(qkv) - width(out)) / (2 * key_heads);
          const DeltaRule rule{key_heads, heads, key_dim, width(out) / heads, a_log.data(), dt_bias.data()};
          kernels_.delta_rule(pool_, rows, rule, qkv.data(), gates.data(), step.states(), out.data());
        },
        Work::kAttention);
  }

 private:
  // Each closure holds its arrays, and so keeps their memory alive.
  template <class T>
  void record(const Array<T>& out, std::function<void(int)> operation, Work kind = Work::kOther) {
    if (!eager_) return operations_.push_back({kind, std::move(operation)});
    nb::gil_scoped_release released;
    clock_.time(kind, [&] { operation(int(out.shape(0))); });
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
  KernelClock& clock_;
  const bool eager_;
  std::vector<std::pair<Work, std::function<void(int)>>> operations_;
  std::vector<Matmul> matmuls_;
  std::vector<float> narrow_;    // between a LoRA adapter's two matmuls
  std::vector<int32_t> hashes_;  // the rows of an n-gram table
  ExpertRunner expert_runner_;
};

}  // namespace

void bind_program(nb::module_& module) {
  const nb::arg given;
  const auto optional = nb::arg().none();

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("relu2", Activation::kRelu2);
  nb::class_<SigmoidRouting>(module, "SigmoidRouting").def(nb::init<int, int, bool, float, float>());
  nb::class_<AttentionParams>(module, "AttentionParams").def(nb::init<float, float, int>());
  nb::class_<EncoderAttention>(module, "EncoderAttention").def(nb::init<int, int, int, float, int>());
  nb::class_<StepStates>(module, "StepStates").def(nb::init<decltype(StepStates::slots), Indices, Indices, Indices>());
  nb::class_<StepSequences>(module, "StepSequences").def(nb::init<Indices, Indices, Indices>());
  nb::class_<LoadedNorm>(module, "Norm")
      .def(nb::init<In, std::optional<In>, float, bool, int>(), given, optional, given, given, given);
  nb::class_<LoraSlots>(module, "LoraSlots")
      .def(nb::init<>())
      .def("assign", [](LoraSlots& self, int slot, std::vector<LoraSlots::Term> terms) { self.by_slot[slot] = terms; });

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, bool>(), given, nb::arg("eager"), nb::keep_alive<1, 2>())
      .def("run_only", &Program::run_only)
      .def("run", &Program::run)
      .def("embed", &Program::embed)
      .def("gather", &Program::gather)
      .def("columns", &Program::columns)
      .def("join", &Program::join)
      .def("overlay", &Program::overlay)
      .def("linear", &Program::linear, given, given, optional, optional, given)
      .def("head_linear", &Program::head_linear)
      .def("adapt", &Program::adapt, nb::keep_alive<1, 3>())
      .def("route", &Program::route, given, given, optional, given)
      .def("route_by_sigmoid", &Program::route_by_sigmoid, given, given, optional, given)
      .def("experts", &Program::experts)
      .def("add", &Program::add)
      .def("add_norm", &Program::add_norm, given, optional, given, given)
      .def("activate", &Program::activate)
      .def("gate", &Program::gate)
      .def("scale", &Program::scale)
      .def("soft_cap", &Program::soft_cap)
      .def("rotary_angles", &Program::rotary_angles)
      .def("rotate_and_store", &Program::rotate_and_store, given, optional, optional, optional, optional, given, given,
           given, given)
      .def("store_latents", &Program::store_latents)
      .def("attention", &Program::attention, given, given, given, given, given, optional, optional, given)
      .def("encoder_attention", &Program::encoder_attention, given, optional, optional, optional, given, optional,
           given, given)
      .def("select_groups", &Program::select_groups)
      .def("sparse_attention", &Program::sparse_attention)
      .def("embed_ngrams", &Program::embed_ngrams)
      .def("mix_streams", &Program::mix_streams)
      .def("add_to_streams", &Program::add_to_streams)
      .def("gate_by_match", &Program::gate_by_match)
      .def("convolve", &Program::convolve, given, given, given, given, optional, given, given, given)
      .def("selective_scan", &Program::selective_scan)
      .def("delta_rule", &Program::delta_rule);
}

}  // namespace outlast
