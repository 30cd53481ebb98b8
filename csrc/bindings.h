// What the Python module's files share. Shapes and indices are not checked, since the only caller is backends/cpu.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "instruction_sets.h"

namespace nb = nanobind;

namespace outlast {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using In = Array<const float>;
using Out = Array<float>;
using Indices = Array<const int32_t>;

template <class T>
int width(const Array<T>& array) {
  return int(array.shape(array.ndim() - 1));
}

template <class T>
T* data_or_null(const std::optional<Array<T>>& array) {
  return array ? array->data() : nullptr;
}

// A Matrix that keeps its memory alive.
struct PackedMatrix {
  Array<const uint8_t> memory;
  std::optional<Indices> order;
  std::optional<In> input_scales;
  Matrix matrix;

  PackedMatrix(Array<const uint8_t> memory, int outputs, int inputs, WeightFormat format, std::optional<Indices> order,
               std::optional<In> input_scales)
      : memory(memory),
        order(order),
        input_scales(input_scales),
        matrix{const_cast<uint8_t*>(memory.data()), outputs, inputs, format, data_or_null(order),
               data_or_null(input_scales)} {}
};

enum class Work { kMatmul, kAttention, kSampling, kOther };
constexpr const char* kWorkNames[] = {"products", "attention", "sampling", "other_kernels"};

struct KernelClock {
  double seconds[std::size(kWorkNames)] = {};

  template <class Body>
  void time(Work kind, Body body) {
    const auto start = std::chrono::steady_clock::now();
    body();
    seconds[int(kind)] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
};

// The threads and one instruction set's kernels.
struct Device {
  Array<uint64_t> progress;
  const Kernels& kernels;
  ThreadPool pool;
  KernelClock clock;

  Device(const std::string& instruction_set, int threads, Array<uint64_t> progress)
      : progress(progress), kernels(kernels_for(instruction_set)), pool(threads, progress.data()) {}
};

nb::list sample(Device& device, In logits, nb::list sources);

void bind_program(nb::module_& module);

}  // namespace outlast
