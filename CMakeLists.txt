cmake_minimum_required(VERSION 3.22)
project(allrail LANGUAGES CXX)

option(ALLRAIL_PYTHON "Build the Python extension" ON)
option(ALLRAIL_TESTS "Build the C++ tests" OFF)
option(ALLRAIL_EMULATOR "Build the CUDA library for host threads, as the tests need" OFF)
option(ALLRAIL_GPU_TESTS "Build what the tests and benchmarks need on a real GPU" OFF)
option(ALLRAIL_COMPLETE "Fail if verbs or CUDA cannot be built" OFF)
option(ALLRAIL_WERROR "Treat warnings as errors" OFF)
set(ALLRAIL_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(missing WARNING)
if(ALLRAIL_COMPLETE)
  set(missing FATAL_ERROR)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of the time of a build, and of clang-tidy, goes to headers that every file includes.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)

# A fused multiply-add would round differently from one instruction set to the next.
add_compile_options(-ffp-contract=off)
if(ALLRAIL_SANITIZE)
  add_compile_options(-fsanitize=${ALLRAIL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${ALLRAIL_SANITIZE})
endif()

add_library(allrail_options INTERFACE)
target_include_directories(allrail_options INTERFACE csrc)
target_compile_options(allrail_options INTERFACE
  -Wall -Wextra -Wconversion -Wshadow $<$<BOOL:${ALLRAIL_WERROR}>:-Werror>)

if(ALLRAIL_PYTHON)
  set(python_headers Development.Module)
endif()
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter ${python_headers})
function(run_python output_variable)
  execute_process(COMMAND ${Python_EXECUTABLE} ${ARGN}
    OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${output_variable} ${output} PARENT_SCOPE)
endfunction()

# Only the header is needed, so the host's copy serves a cross build too. It is copied because
# /usr/include cannot be on a cross compiler's path.
find_file(XXHASH_HEADER xxhash.h PATHS /usr/include NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
set(XXHASH_INCLUDE_DIR ${PROJECT_BINARY_DIR}/xxhash)
if(XXHASH_HEADER)
  configure_file(${XXHASH_HEADER} ${XXHASH_INCLUDE_DIR}/xxhash.h COPYONLY)
else()
  run_python(arrow_include_dir -c "print(__import__('pyarrow').get_include())")
  if(NOT arrow_include_dir)
    message(FATAL_ERROR "xxhash.h not found: install libxxhash-dev")
  endif()
  file(CONFIGURE OUTPUT ${XXHASH_INCLUDE_DIR}/xxhash.h CONTENT "#include <arrow/vendored/xxhash.h>\n")
  list(APPEND XXHASH_INCLUDE_DIR ${arrow_include_dir})
endif()

find_package(Threads REQUIRED)
add_library(allrail_core STATIC)
set_target_properties(allrail_core PROPERTIES UNITY_BUILD_MODE GROUP)

# Compiles the sources of these directories of csrc/ as one translation unit.
function(add_core_sources group)
  list(TRANSFORM ARGN REPLACE "^(.+)$" "csrc/\\1/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "_kernels?\\.cpp$")  # See add_kernels.
  target_sources(allrail_core PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()

add_core_sources(link base net link link/tcp array codec)
add_core_sources(fabric control fabric fabric/failover fabric/relay mesh)
add_core_sources(collective collective experts bulk gpu context)
target_link_libraries(allrail_core PUBLIC allrail_options Threads::Threads ${CMAKE_DL_LIBS})

function(add_kernels name)
  add_library(allrail_${name} OBJECT
    csrc/array/reduce_kernels.cpp csrc/array/rms_norm_kernels.cpp csrc/bulk/digest_kernel.cpp
    csrc/codec/codec_kernels.cpp)
  target_include_directories(allrail_${name} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
  target_compile_definitions(allrail_${name} PRIVATE
    ALLRAIL_GET_REDUCE_KERNEL=get_${name}_reduce_kernel ALLRAIL_GET_RMS_NORM_KERNEL=get_${name}_rms_norm_kernel
    ALLRAIL_GET_WEIGHTED_SUM_KERNEL=get_${name}_weighted_sum_kernel ALLRAIL_DIGEST=compute_${name}_digest
    ALLRAIL_GET_CODEC=get_${name}_codec)
  target_compile_options(allrail_${name} PRIVATE ${ARGN})
  target_link_libraries(allrail_${name} PRIVATE allrail_options)
  target_sources(allrail_core PRIVATE $<TARGET_OBJECTS:allrail_${name}>)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  message(FATAL_ERROR "allrail runs on Linux on x86_64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

# Only the header is needed: the library is loaded at run time.
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h)
if(VERBS_INCLUDE_DIR)
  add_core_sources(link link/verbs)
  target_include_directories(allrail_core SYSTEM PUBLIC ${VERBS_INCLUDE_DIR})
  target_compile_definitions(allrail_core PUBLIC ALLRAIL_VERBS)
else()
  message(${missing} "infiniband/verbs.h not found (libibverbs-dev): building without verbs")
endif()

if(ALLRAIL_PYTHON)
  find_package(pybind11 CONFIG REQUIRED)
  run_python(dlpack_include_dir -m tvm_ffi.config --dlpack-includedir)
  pybind11_add_module(_core NO_EXTRAS
    csrc/bindings/async_transfer.cpp
    csrc/bindings/bulk.cpp
    csrc/bindings/calls.cpp
    csrc/bindings/codec.cpp
    csrc/bindings/errors.cpp
    csrc/bindings/experts.cpp
    csrc/bindings/gpu.cpp
    csrc/bindings/links.cpp
    csrc/bindings/module.cpp
    csrc/bindings/native_group.cpp
    csrc/bindings/operand.cpp
    csrc/bindings/profiler.cpp
    csrc/bindings/tensor_type.cpp
    $<$<BOOL:${VERBS_INCLUDE_DIR}>:${CMAKE_CURRENT_SOURCE_DIR}/csrc/bindings/verbs.cpp>)
  target_include_directories(_core SYSTEM PRIVATE ${dlpack_include_dir})
  target_link_libraries(_core PRIVATE allrail_core)
  install(TARGETS _core DESTINATION allrail)
endif()

include(cmake/cuda.cmake)

if(ALLRAIL_EMULATOR OR ALLRAIL_TESTS)
  add_subdirectory(tests/emulator)
endif()
if(ALLRAIL_EMULATOR)
  add_subdirectory(tests/simulation)
endif()
if(ALLRAIL_TESTS)
  add_subdirectory(tests/native)
endif()
