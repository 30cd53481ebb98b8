// The Python module.
#include "bindings.h"

#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "fault_origin.h"
#include "memory_file.h"

namespace outlast {
namespace {

int or_os_error(int result) {
  if (result >= 0) return result;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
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

void init_format(WeightFormat* self, int bits, int group, ScaleKind scale, std::vector<int> table, bool has_minimums) {
  new (self) WeightFormat{bits, group, scale, has_minimums, !table.empty()};
  if (table.size() == std::size(self->table)) std::copy(table.begin(), table.end(), self->table);
}

void pack(Device& device, const PackedMatrix& packed, int first_row, In source) {
  nb::gil_scoped_release released;
  device.kernels.pack(device.pool, packed.matrix, first_row, int(source.shape(0)), source.data());
}

void pack_integers(Device& device, const PackedMatrix& packed, int first_row,
                   nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu> values,
                   std::optional<Array<const uint8_t>> zeros, In scales, std::optional<In> minimums,
                   std::optional<In> scale_factors, std::optional<In> minimum_factors) {
  nb::gil_scoped_release released;
  const IntegerRows source{values.data(),
                           values.stride(0),
                           values.stride(1),
                           data_or_null(zeros),
                           scales.data(),
                           data_or_null(minimums),
                           data_or_null(scale_factors),
                           data_or_null(minimum_factors)};
  device.kernels.pack_integers(device.pool, packed.matrix, first_row, int(values.shape(0)), source);
}

void round_rows(Device& device, In source, int bits, Array<uint8_t> values, Array<uint8_t> zeros, Out scales) {
  nb::gil_scoped_release released;
  device.kernels.round_rows(device.pool, int(source.shape(0)), width(source), bits, source.data(), values.data(),
                            zeros.data(), scales.data());
}

void trace(Device& device, std::optional<Out> into) {
  device.pool.trace(data_or_null(into), into ? into->data() + into->size() : nullptr);
}

nb::dict take_kernel_seconds(Device& device) {
  nb::dict seconds;
  for (size_t kind = 0; kind < std::size(kWorkNames); kind++) seconds[kWorkNames[kind]] = device.clock.seconds[kind];
  device.clock = {};
  return seconds;
}

}  // namespace
}  // namespace outlast

NB_MODULE(_native, module) {
  using namespace outlast;
  module.attr("CACHE_BLOCK_TOKENS") = kCacheBlockTokens;
  module.attr("CACHE_DIM_MULTIPLE") = kCacheDimMultiple;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("STATE_STRIP") = kStateStrip;
  module.attr("INT4_GROUP") = kRoundedGroup;
  module.attr("GATED_MULTIPLE") = kGatedMultiple;
  module.attr("NON_FINITE_LOGITS") = kNonFiniteLogits;
  module.attr("NO_TOKEN_ALLOWED") = kNoTokenAllowed;
  module.def("instruction_sets", [] {
    nb::dict supported;
    for (const InstructionSet& set : instruction_sets()) supported[set.name.c_str()] = set.supported;
    return supported;
  });
  module.attr("HUGE_PAGE_BYTES") = kHugePageBytes;
  module.def("create_memory_file", [](const char* name) { return or_os_error(create_memory_file(name)); });
  module.def("seal_memory_file", [](int fd) { or_os_error(seal_memory_file(fd)); });
  module.def("map_file", map_file, nb::arg(), nb::arg(), nb::arg("writable"));
  module.def("allocate_huge_page", [](Array<uint8_t> memory) {
    nb::gil_scoped_release released;
    return allocate_huge_page(memory.data());
  });
  module.def("record_signal_origin",
             [](int signal, Array<uint64_t> cell) { record_signal_origin(signal, cell.data()); });

  nb::enum_<ScaleKind>(module, "ScaleKind")
      .value("FLOAT", ScaleKind::kFloat)
      .value("SHORT", ScaleKind::kShort)
      .value("HALF", ScaleKind::kHalf)
      .value("EXPONENT", ScaleKind::kExponent)
      .value("INTEGER", ScaleKind::kInteger)
      .value("FP8", ScaleKind::kFp8);
  nb::class_<WeightFormat>(module, "WeightFormat")
      .def("__init__", init_format, nb::arg(), nb::arg() = 0, nb::arg() = ScaleKind::kFloat,
           nb::arg() = std::vector<int>{}, nb::arg() = false);
  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def(nb::init<Array<const uint8_t>, int, int, WeightFormat, std::optional<Indices>, std::optional<In>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg() = nb::none(), nb::arg() = nb::none());

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, Array<uint64_t>>())
      .def("matrix_bytes",
           [](Device& device, int outputs, int inputs, WeightFormat format) {
             return device.kernels.matrix_bytes({nullptr, outputs, inputs, format});
           })
      .def("pack", pack)
      .def("pack_integers", pack_integers, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def("round_rows", round_rows)
      .def("trace", trace, nb::arg().none(), nb::keep_alive<1, 2>())
      .def("take_kernel_seconds", take_kernel_seconds)
      .def("sample", sample);

  bind_program(module);
}
