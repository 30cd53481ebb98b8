// Operations recorded on fixed buffers, and replayed in one call for any number of rows.
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <functional>
#include <map>

#include "bindings.h"

namespace outlast {
namespace {

// One layer's view of the pool: [blocks, kv_heads, keys and values, units].
using CacheView = nb::ndarray<int32_t, nb::ndim<4>, nb::device::cpu>;

LayerCache layer_cache(const CacheView& view, int head_dim) {
  const int padded_dim = 2 * (int(view.shape(3)) / kCacheBlockTokens - 1);
  return {view.data(), size_t(view.stride(0)), int(view.shape(1)), head_dim, padded_dim};
}

struct LoadedNorm {
  In weight;
  std::optional<In> bias;
  Norm norm;

  LoadedNorm(In weight, std::optional<In> bias, float eps, bool centered)
      : weight(weight), bias(bias), norm{weight.data(), data_or_null(bias), eps, centered} {}
};

// What the adapter in each slot adds to one matrix: x * down^T * up^T, from a column on.
struct LowRanks {
  using Term = std::tuple<PackedMatrix, PackedMatrix, int>;
  std::map<int, std::vector<Term>> by_slot;
};

class Program {
 public:
  // An eager program keeps nothing: it runs each operation at once, on all the rows of its output.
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

  void overlay(Out x, In replacements, Indices chosen) {
    record(x, [=](int rows) {
      const size_t size = width(x);
      for (int row = 0; row < rows; row++)
        if (chosen.data()[row]) std::copy_n(replacements.data() + row * size, size, x.data() + row * size);
    });
  }

  void linear(In x, PackedMatrix weights, std::optional<In> bias, Out out, int column) {
    record(
        out,
        [=, this](int rows) {
          const Columns columns{out.data() + column, size_t(width(out)), bias ? bias->data() + column : nullptr, 0};
          kernels_.linear(pool_, rows, x.data(), weights.matrix, columns);
        },
        Work::kProducts);
  }

  // Neighbouring rows with the same slot share their products.
  void adapt(In x, const LowRanks* low_ranks, Indices slots, Out out) {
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
        Work::kProducts);
  }

  void add(Out residual, In update) {
    record(residual,
           [=, this](int rows) { kernels_.add(pool_, rows, width(residual), residual.data(), update.data()); });
  }

  void add_norm(Out residual, std::optional<In> update, LoadedNorm norm, Out out) {
    record(out, [=, this](int rows) {
      kernels_.add_norm(pool_, rows, width(out), residual.data(), data_or_null(update), norm.norm, out.data());
    });
  }

  void activate(In x, Activation kind, Out out) {
    record(out, [=, this](int rows) {
      kernels_.activate(pool_, rows, width(out), x.data(), kind, width(x) > width(out), out.data());
    });
  }

  void soft_cap(Out x, float cap) {
    record(x, [=, this](int rows) { kernels_.soft_cap(pool_, rows, width(x), x.data(), cap); });
  }

  void rotary_angles(Indices positions, In frequencies, Indices axes, float amplitude, Out out) {
    record(out, [=, this](int rows) {
      const Rotary rotary{frequencies.data(), axes.data(), width(frequencies), amplitude};
      kernels_.rotary_angles(pool_, rows, positions.data(), rotary, out.data());
    });
  }

  void rotate_and_store(In qkv, std::optional<LoadedNorm> query_norm, std::optional<LoadedNorm> key_norm,
                        std::optional<In> angles, CacheView cache, int head_dim, Indices slots, Out queries) {
    record(queries, [=, this](int rows) {
      const HeadTransform transform{query_norm ? &query_norm->norm : nullptr, key_norm ? &key_norm->norm : nullptr,
                                    data_or_null(angles), angles ? width(*angles) / 2 : 0};
      kernels_.rotate_and_store(pool_, rows, width(queries) / head_dim, qkv.data(), transform,
                                layer_cache(cache, head_dim), slots.data(), queries.data());
    });
  }

  void attention(In queries, CacheView cache, int head_dim, Indices row_starts, Indices context_lengths,
                 Indices block_tables, AttentionRule rule, Out out) {
    record(
        out,
        [=, this](int rows) {
          const Sequences sequences{row_starts.data(), context_lengths.data(), block_tables.data(),
                                    width(block_tables)};
          kernels_.attention(pool_, rows, width(queries) / head_dim, queries.data(), layer_cache(cache, head_dim),
                             sequences, rule, out.data());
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
  std::vector<float> narrow_;  // between an adapter's two products
};

}  // namespace

void bind_program(nb::module_& module) {
  const nb::arg given;
  const auto optional = nb::arg().none();

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu);
  nb::class_<AttentionRule>(module, "AttentionRule").def(nb::init<float, float, int, bool>());
  nb::class_<LoadedNorm>(module, "Norm")
      .def(nb::init<In, std::optional<In>, float, bool>(), given, optional, given, given);
  nb::class_<LowRanks>(module, "LowRanks")
      .def(nb::init<>())
      .def("assign", [](LowRanks& self, int slot, std::vector<LowRanks::Term> terms) { self.by_slot[slot] = terms; });

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, bool>(), given, nb::arg("eager"), nb::keep_alive<1, 2>())
      .def("run", &Program::run)
      .def("embed", &Program::embed)
      .def("gather", &Program::gather)
      .def("overlay", &Program::overlay)
      .def("linear", &Program::linear, given, given, optional, given, given)
      .def("adapt", &Program::adapt, nb::keep_alive<1, 3>())
      .def("add", &Program::add)
      .def("add_norm", &Program::add_norm, given, optional, given, given)
      .def("activate", &Program::activate)
      .def("soft_cap", &Program::soft_cap)
      .def("rotary_angles", &Program::rotary_angles)
      .def("rotate_and_store", &Program::rotate_and_store, given, optional, optional, optional, given, given, given,
           given)
      .def("attention", &Program::attention);
}

}  // namespace outlast
