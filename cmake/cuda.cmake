# The CUDA library: kernels for each architecture, and the static runtime. It holds no PTX, so
# nothing is compiled at run time. nvcc is called directly, since CMake's own support finds neither
# the layout of NVIDIA's wheels nor, before 3.25.2, C++20.
set(ALLRAIL_ARCHITECTURES 80 90 100 120 121 CACHE STRING "GPU architectures, without sm_")

run_python(NVIDIA_DIR -c "print(__import__('nvidia').__path__[0])")
find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda ${NVIDIA_DIR}
  PATH_SUFFIXES bin cu13/bin NO_CMAKE_FIND_ROOT_PATH)
if(NVCC)
  execute_process(COMMAND ${NVCC} --dryrun -x cu -c none OUTPUT_QUIET ERROR_VARIABLE nvcc_plan)
  string(REGEX MATCH "__CUDACC_VER_MAJOR__=([0-9]+)" match "${nvcc_plan}")
  set(nvcc_major ${CMAKE_MATCH_1})
endif()
if(NOT nvcc_major GREATER_EQUAL 13)
  message(${missing} "nvcc 13 or later not found (set CUDA_HOME): building without CUDA")
  return()
endif()
string(REGEX MATCH "TOP=([^\n]+)" match "${nvcc_plan}")
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h PATHS ${CMAKE_MATCH_1}/include
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)
find_library(CUDART cudart_static PATHS ${CMAKE_MATCH_1} PATH_SUFFIXES lib64 lib
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)

add_library(allrail_cuda_host OBJECT csrc/cuda/device.cpp csrc/cuda/ordered_stream.cpp)
target_include_directories(allrail_cuda_host SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
target_link_libraries(allrail_cuda_host PUBLIC allrail_options)

# A library of the kernels in `source`. `name`.log has each kernel's registers and spills.
function(add_cuda_library name source)
  list(TRANSFORM ALLRAIL_ARCHITECTURES REPLACE "^(.+)$" "-gencode=arch=compute_\\1,code=sm_\\1"
    OUTPUT_VARIABLE targets)
  add_custom_command(OUTPUT ${name}.o BYPRODUCTS ${name}.log DEPFILE ${name}.d DEPENDS ${source}
    COMMAND sh -c [["$@" 2> "$0" || ! cat "$0"]] ${name}.log
      ${NVCC} -std=c++20 -O3 --expt-relaxed-constexpr --fmad=false --threads 0 ${targets}
      -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC,-fvisibility=hidden -Xptxas=-v
      $<$<BOOL:${ALLRAIL_WERROR}>:-Werror=all-warnings> -MD -MF ${name}.d
      -I${PROJECT_SOURCE_DIR}/csrc -c ${PROJECT_SOURCE_DIR}/${source} -o ${name}.o
    COMMENT "Compiling ${source}" VERBATIM COMMAND_EXPAND_LISTS)
  add_library(${name} MODULE ${name}.o)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE ${ARGN} ${CUDART} Threads::Threads ${CMAKE_DL_LIBS} rt)
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
endfunction()

if(ALLRAIL_PYTHON)
  add_cuda_library(allrail_cuda csrc/cuda/kernels.cu allrail_cuda_host)
  install(TARGETS allrail_cuda DESTINATION allrail)
endif()
if(ALLRAIL_GPU_TESTS)
  add_cuda_library(gpu_benchmark benchmarks/gpu/kernels.cu)
  cmake_path(REPLACE_FILENAME CUDART libcudart.so.13 OUTPUT_VARIABLE shared_runtime)
  configure_file(${shared_runtime} libcudart.so.13 COPYONLY)
endif()
