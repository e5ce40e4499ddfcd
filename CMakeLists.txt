cmake_minimum_required(VERSION 3.18...4.0)
project(blockdraft LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

include(CheckCXXCompilerFlag)
include_directories(csrc)

# Contraction would let the compiler round one sum differently in different loops.
set(EXACT_FLAGS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

nanobind_add_module(_kernels NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/bindings/module.cpp csrc/runtime/attention.cpp csrc/runtime/experts.cpp
  csrc/runtime/pool.cpp csrc/runtime/program.cpp csrc/runtime/recurrent.cpp
  csrc/sampling/cutoff.cpp csrc/sampling/screen.cpp)
target_compile_options(_kernels PRIVATE ${EXACT_FLAGS})
target_link_libraries(_kernels PRIVATE Threads::Threads)

# One build of the kernels per instruction set. The module picks among them at run time.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/kernels.cpp)
  target_compile_options(kernels_${name} PRIVATE ${EXACT_FLAGS} ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE BLOCKDRAFT_${name})
  target_compile_definitions(_kernels PRIVATE BLOCKDRAFT_HAS_${name})
  target_link_libraries(_kernels PRIVATE kernels_${name})
endfunction()

add_kernels(PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # As fast as the aligned moves, and proof against a compiler that misjudges an alignment.
  check_cxx_compiler_flag(-Wa,-muse-unaligned-vector-move HAS_UNALIGNED_MOVES)
  if(HAS_UNALIGNED_MOVES)
    list(APPEND EXACT_FLAGS -Wa,-muse-unaligned-vector-move)
  endif()
  set(AVX2_FLAGS -mavx2 -mfma -mprfchw -mf16c)
  add_kernels(AVX2 ${AVX2_FLAGS})
  check_cxx_compiler_flag(-mavxvnni HAS_AVXVNNI)
  if(HAS_AVXVNNI)
    add_kernels(AVXVNNI ${AVX2_FLAGS} -mavxvnni)
  endif()
  set(AVX512_FLAGS -mavx512f -mavx512bw -mfma -mprfchw -mprefer-vector-width=512)
  add_kernels(AVX512BW ${AVX512_FLAGS})
  add_kernels(AVX512 ${AVX512_FLAGS} -mavx512vnni)
  check_cxx_compiler_flag(-mamx-int8 HAS_AMX)
  if(HAS_AMX)
    add_kernels(AMX ${AVX512_FLAGS} -mavx512vnni -mamx-tile -mamx-int8)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(NEON -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm HAS_I8MM)
  if(HAS_I8MM)
    add_kernels(I8MM -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()

install(TARGETS _kernels LIBRARY DESTINATION blockdraft)
