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
using CacheView = nb::ndarray<int32_t, nb::ndim<4>, nb::device::cpu>;

LayerCache layer_cache(const CacheView& view, int head_dim) {
  const int padded_dim = (head_dim + kCacheDimMultiple - 1) / kCacheDimMultiple * kCacheDimMultiple;
  const int cell_bytes = 4 * (int(view.shape(3)) / kCacheBlockTokens - 1) / padded_dim;
  return {view.data(), size_t(view.stride(0)), int(view.shape(1)), head_dim, padded_dim, cell_bytes};
}

struct LoadedNorm {
  In weight;
  std::optional<In> bias;
  Norm norm;

  LoadedNorm(In weight, std::optional<In> bias, float eps, bool centered)
      : weight(weight), bias(bias), norm{weight.data(), data_or_null(bias), eps, centered} {}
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
    for (const auto& [kind, operation] : operations_) clock_.time(kind, [&] { operation(rows); });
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

  // A gate needs a single segment.
  void linear(In x, Segments segments, std::optional<In> bias, std::optional<Activation> gated, Out out) {
    record(
        out,
        [=, this](int rows) {
          const Gate gate{gated.value_or(Activation{}), {}};
          matmuls_.clear();
          for (const auto& [weights, column] : segments) {
            const Columns columns{out.data() + column, size_t(width(out)), bias ? bias->data() + column : nullptr, 0};
            matmuls_.push_back({&weights.matrix, rows, x.data(), nullptr, columns, gated ? &gate : nullptr});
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

  void experts(In x, In routes, std::vector<LoadedLinear> up, std::vector<LoadedLinear> down, Activation activation,
               float steepness, float limit, Out out) {
    Experts experts{
        expert_linears(up), expert_linears(down), width(x), 0, width(routes) / 2, {activation, {steepness, limit}}};
    experts.inner = experts.down[0].segments[0].matrix.inputs;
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
      const int size = width(norm.weight);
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

  void attention(In queries, CacheView cache, int head_dim, Indices row_starts, Indices context_lengths,
                 Indices block_tables, AttentionParams rule, std::optional<Indices> visible_ends,
                 std::optional<In> sinks, Out out) {
    rule.visible_ends = data_or_null(visible_ends), rule.sinks = data_or_null(sinks);
    record(
        out,
        [=, this, kept = std::pair(visible_ends, sinks)](int rows) {
          const Sequences sequences{row_starts.data(), context_lengths.data(), block_tables.data(),
                                    width(block_tables)};
          kernels_.attention(pool_, rows, width(queries) / head_dim, queries.data(), layer_cache(cache, head_dim),
                             sequences, rule, out.data());
        },
        Work::kAttention);
  }

  void convolve(In x, In weights, StepStates step, Out out) {
    record(
        out,
        [=, this](int rows) {
          kernels_.convolve(pool_, rows, width(x), width(weights) / width(x), x.data(), weights.data(), step.states(),
                            out.data());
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
  void record(const Out& out, std::function<void(int)> operation, Work kind = Work::kOther) {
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
  std::vector<float> narrow_;  // between a LoRA adapter's two matmuls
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
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<AttentionParams>(module, "AttentionParams").def(nb::init<float, float, int>());
  nb::class_<StepStates>(module, "StepStates").def(nb::init<decltype(StepStates::slots), Indices, Indices, Indices>());
  nb::class_<LoadedNorm>(module, "Norm")
      .def(nb::init<In, std::optional<In>, float, bool>(), given, optional, given, given);
  nb::class_<LoraSlots>(module, "LoraSlots")
      .def(nb::init<>())
      .def("assign", [](LoraSlots& self, int slot, std::vector<LoraSlots::Term> terms) { self.by_slot[slot] = terms; });

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, bool>(), given, nb::arg("eager"), nb::keep_alive<1, 2>())
      .def("run", &Program::run)
      .def("embed", &Program::embed)
      .def("gather", &Program::gather)
      .def("columns", &Program::columns)
      .def("overlay", &Program::overlay)
      .def("linear", &Program::linear, given, given, optional, optional, given)
      .def("adapt", &Program::adapt, nb::keep_alive<1, 3>())
      .def("route", &Program::route, given, given, optional, given)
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
      .def("attention", &Program::attention, given, given, given, given, given, given, given, optional, optional, given)
      .def("convolve", &Program::convolve)
      .def("delta_rule", &Program::delta_rule);
}

}  // namespace outlast
