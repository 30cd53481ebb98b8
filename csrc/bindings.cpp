// The Python module. Callers are trusted with shapes and indices: backends/cpu is the only one.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

#include "fault_origin.h"
#include "huge_pages.h"
#include "instruction_sets.h"

namespace nb = nanobind;

namespace outlast {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using In = Array<const float>;
using Out = Array<float>;
using Indices = Array<const int32_t>;
// One layer's view of the pool: [blocks, kv_heads, keys and values, padded_dim * tokens].
using CacheView = nb::ndarray<uint16_t, nb::ndim<4>, nb::device::cpu>;

template <class T>
int width(const Array<T>& array) {
  return int(array.shape(array.ndim() - 1));
}

const float* data_or_null(const std::optional<In>& array) { return array ? array->data() : nullptr; }

LayerCache layer_cache(const CacheView& view, int head_dim) {
  return {view.data(), size_t(view.stride(0)), int(view.shape(1)), head_dim, int(view.shape(3)) / kCacheBlockTokens};
}

// The mapping lasts as long as any view of the array.
nb::ndarray<nb::numpy, uint8_t> map_file(int fd, size_t bytes, bool writable) {
  using Mapping = std::span<uint8_t>;
  auto* mapping = new Mapping(static_cast<uint8_t*>(map_aligned(fd, bytes, writable)), bytes);
  const nb::capsule owner(mapping, [](void* pointer) noexcept {
    auto* mapping = static_cast<Mapping*>(pointer);
    munmap(mapping->data(), mapping->size());
    delete mapping;
  });
  return {mapping->data(), {bytes}, owner};
}

struct PackedMatrix {
  Array<const uint8_t> memory;
  Matrix matrix;

  PackedMatrix(Array<const uint8_t> memory, int outputs, int inputs, int bits)
      : memory(memory), matrix{const_cast<uint8_t*>(memory.data()), outputs, inputs, bits} {}
};

// The threads and one instruction set's kernels.
struct Device {
  Array<uint64_t> progress;
  const Kernels& kernels;
  ThreadPool pool;

  Device(const std::string& instruction_set, int threads, Array<uint64_t> progress)
      : progress(progress), kernels(kernels_for(instruction_set)), pool(threads, progress.data()) {}
};

// Operations recorded on fixed buffers, and replayed in one call for any number of rows.
class Program {
 public:
  explicit Program(Device& device) : kernels_(device.kernels), pool_(device.pool) {}

  void run(int rows) {
    nb::gil_scoped_release released;
    for (const auto& operation : operations_) operation(rows);
  }

  void embed(PackedMatrix table, Indices token_ids, Out out) {
    record([=, this](int rows) { kernels_.embed(pool_, rows, table.matrix, token_ids.data(), out.data()); });
  }

  void gather(In x, Indices indices, Out out) {
    record([=](int rows) {
      const size_t size = width(x);
      for (int row = 0; row < rows; row++)
        std::copy_n(x.data() + indices.data()[row] * size, size, out.data() + row * size);
    });
  }

  void linear(In x, PackedMatrix weights, std::optional<In> bias, Out out) {
    record([=, this](int rows) {
      kernels_.linear(pool_, rows, x.data(), weights.matrix, data_or_null(bias), out.data());
    });
  }

  void add_rms_norm(Out residual, std::optional<In> update, In weight, float eps, Out out) {
    record([=, this](int rows) {
      kernels_.add_rms_norm(pool_, rows, width(out), residual.data(), data_or_null(update), weight.data(), eps,
                            out.data());
    });
  }

  void gated_silu(In gate_up, Out out) {
    record([=, this](int rows) { kernels_.gated_silu(pool_, rows, width(out), gate_up.data(), out.data()); });
  }

  void rotary_angles(Indices positions, In frequencies, Out out) {
    record([=, this](int rows) {
      kernels_.rotary_angles(pool_, rows, width(frequencies), positions.data(), frequencies.data(), out.data());
    });
  }

  void rotate_and_store(In qkv, In angles, CacheView cache, int head_dim, Indices slots, Out queries) {
    record([=, this](int rows) {
      kernels_.rotate_and_store(pool_, rows, width(queries) / head_dim, qkv.data(), angles.data(),
                                layer_cache(cache, head_dim), slots.data(), queries.data());
    });
  }

  void attention(In queries, CacheView cache, int head_dim, Indices row_starts, Indices context_lengths,
                 Indices block_tables, float scale, Out out) {
    record([=, this](int rows) {
      const Sequences sequences{row_starts.data(), context_lengths.data(), block_tables.data(), width(block_tables)};
      kernels_.attention(pool_, rows, width(queries) / head_dim, queries.data(), layer_cache(cache, head_dim),
                         sequences, scale, out.data());
    });
  }

 private:
  // Each closure holds its arrays, and so keeps their memory alive.
  void record(std::function<void(int)> operation) { operations_.push_back(std::move(operation)); }

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<std::function<void(int)>> operations_;
};

// One backends.protocol.Draw, read into a SampleRow together with the memory that it points to.
class DrawBuffers {
 public:
  SampleRow read(nb::handle draw, int vocab) {
    const nb::object settings = draw.attr("settings");
    const auto number = [&](const char* name) { return nb::cast<double>(settings.attr(name)); };
    const int top_count = std::min(nb::cast<std::optional<int>>(draw.attr("logprobs")).value_or(-1), vocab);
    top_ids_.resize(std::max(top_count, 0));
    top_logprobs_.resize(top_ids_.size());
    allowed_ = nb::cast<std::vector<int32_t>>(settings.attr("allowed_token_ids"));
    banned_ = nb::cast<std::vector<int32_t>>(draw.attr("banned_token_ids"));
    for (auto [token, bias] : nb::cast<std::map<int32_t, float>>(settings.attr("logit_bias"))) {
      biased_.push_back(token);
      biases_.push_back(bias);
    }
    SampleRow row{};
    row.temperature = number("temperature");
    row.top_p = number("top_p");
    row.min_p = number("min_p");
    row.top_k = nb::cast<int>(settings.attr("top_k"));
    row.uniform = nb::cast<double>(draw.attr("uniform"));
    row.repetition_penalty = number("repetition_penalty");
    row.frequency_penalty = number("frequency_penalty");
    row.presence_penalty = number("presence_penalty");
    if (row.repetition_penalty != 1 || row.frequency_penalty != 0 || row.presence_penalty != 0) {
      history_ = nb::cast<Indices>(draw.attr("history"));
      row.history = {history_.data(), int(history_.size())};
      row.prompt_length = nb::cast<int>(draw.attr("prompt_length"));
    }
    row.allowed = ids(allowed_);
    row.banned = ids(banned_);
    row.biased = ids(biased_);
    row.biases = biases_.data();
    row.token = nb::cast<std::optional<int32_t>>(draw.attr("given_token_id")).value_or(-1);
    row.scores_adjusted = nb::cast<bool>(settings.attr("scores_adjusted"));
    row.top_count = top_count;
    row.top_ids = top_ids_.data();
    row.top_logprobs = top_logprobs_.data();
    return row;
  }

  // (token, None) or (token, (logprob, rank, top ids, their logprobs)), the best first.
  nb::tuple result(const SampleRow& row) const {
    if (row.token < 0 || row.top_count < 0) return nb::make_tuple(row.token, nb::none());
    std::vector<size_t> order(top_ids_.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t a, size_t b) { return top_logprobs_[a] > top_logprobs_[b]; });
    nb::list top_ids, top_logprobs;
    for (size_t index : order) {
      top_ids.append(top_ids_[index]);
      top_logprobs.append(top_logprobs_[index]);
    }
    return nb::make_tuple(row.token, nb::make_tuple(row.logprob, row.rank, top_ids, top_logprobs));
  }

 private:
  static TokenIds ids(const std::vector<int32_t>& list) { return {list.data(), int(list.size())}; }

  Indices history_;
  std::vector<int32_t> allowed_, banned_, biased_, top_ids_;
  std::vector<float> biases_, top_logprobs_;
};

nb::list sample(Device& device, In logits, nb::list draws) {
  std::vector<DrawBuffers> buffers(draws.size());
  std::vector<SampleRow> rows;
  for (size_t i = 0; i < buffers.size(); i++) rows.push_back(buffers[i].read(draws[i], width(logits)));
  {
    nb::gil_scoped_release released;
    device.kernels.sample(device.pool, int(rows.size()), width(logits), logits.data(), rows.data());
  }
  nb::list results;
  for (size_t i = 0; i < rows.size(); i++) results.append(buffers[i].result(rows[i]));
  return results;
}

}  // namespace
}  // namespace outlast

NB_MODULE(_native, module) {
  using namespace outlast;
  module.attr("CACHE_BLOCK_TOKENS") = kCacheBlockTokens;
  module.attr("CACHE_DIM_MULTIPLE") = kCacheDimMultiple;
  module.attr("NON_FINITE_LOGITS") = kNonFiniteLogits;
  module.attr("NO_TOKEN_ALLOWED") = kNoTokenAllowed;
  module.def("instruction_sets", [] {
    nb::dict supported;
    for (const InstructionSet& set : instruction_sets()) supported[set.name.c_str()] = set.supported;
    return supported;
  });
  module.attr("HUGE_PAGE_BYTES") = kHugePageBytes;
  module.def("map_file", map_file, nb::arg(), nb::arg(), nb::arg("writable"));
  module.def("request_huge_page", [](Array<uint8_t> memory) { request_huge_page(memory.data()); });
  module.def("note_origin_of", [](int signal, Array<uint64_t> cell) { note_origin_of(signal, cell.data()); });

  nb::class_<PackedMatrix>(module, "PackedMatrix").def(nb::init<Array<const uint8_t>, int, int, int>());

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, Array<uint64_t>>())
      .def("matrix_bytes", [](Device& device, int outputs, int inputs,
                              int bits) { return device.kernels.matrix_bytes(outputs, inputs, bits); })
      .def("pack",
           [](Device& device, const PackedMatrix& packed, int first_row, In source) {
             nb::gil_scoped_release released;
             device.kernels.pack(device.pool, packed.matrix, first_row, int(source.shape(0)), source.data());
           })
      .def("sample", sample);

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("run", &Program::run)
      .def("embed", &Program::embed)
      .def("gather", &Program::gather)
      .def("linear", &Program::linear, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("add_rms_norm", &Program::add_rms_norm, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("gated_silu", &Program::gated_silu)
      .def("rotary_angles", &Program::rotary_angles)
      .def("rotate_and_store", &Program::rotate_and_store)
      .def("attention", &Program::attention);
}
