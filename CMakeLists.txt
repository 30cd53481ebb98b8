cmake_minimum_required(VERSION 3.18...3.31)
project(outlast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # there are none, and clang would need clang-scan-deps
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP
  csrc/bindings.cpp csrc/experts.cpp csrc/program.cpp csrc/sampling.cpp
  csrc/fault_origin.cpp csrc/instruction_sets.cpp csrc/memory_file.cpp csrc/thread_pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, compiled once for each instruction set. Nothing else gets these flags.
function(add_kernels name)
  add_library(${name} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(${name} PRIVATE OUTLAST_TABLE=${name}_kernels)
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# The compiler knows its target. CMAKE_SYSTEM_PROCESSOR names the host on a Mac, also under Rosetta.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" for_x86)
check_cxx_symbol_exists(__aarch64__ "" for_arm)

add_kernels(portable)
if(for_x86)
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DOUTLAST_VECTOR_512)
  add_kernels(avx2 ${avx2} -DOUTLAST_VECTOR_256)
  add_kernels(avxvnni ${avx2} -DOUTLAST_VECTOR_256 -DOUTLAST_VNNI)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512vnni ${avx512} -mavx512vnni -DOUTLAST_VNNI)
elseif(for_arm)
  add_kernels(neon -march=armv8.2-a+dotprod -DOUTLAST_NEON)
endif()

install(TARGETS _native LIBRARY DESTINATION outlast)
