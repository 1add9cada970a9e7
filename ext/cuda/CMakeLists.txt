# nvcc builds only the kernels. The host code needs cuda.h, and no CUDA library.

file(GLOB from_pip ${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/nvidia/cu*/bin)
find_program(ANYBIT_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda ${from_pip} PATH_SUFFIXES bin
             REQUIRED)
file(REAL_PATH ${ANYBIT_NVCC} nvcc)
get_filename_component(nvcc_dir ${nvcc} DIRECTORY)
find_path(ANYBIT_CUDA_INCLUDE_DIR cuda.h HINTS ${nvcc_dir}/../include REQUIRED)
execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
set(architectures 75 80 90)
if(known MATCHES sm_120)
  list(APPEND architectures 100 120)
endif()
set(ANYBIT_CUDA_ARCHITECTURES "${architectures}" CACHE STRING
    "Compute capabilities to build for. Newer GPUs compile the last one's PTX.")

add_library(anybit_cuda_driver STATIC attention.cpp driver.cpp packing.cpp products.cpp tuner.cpp)
target_include_directories(anybit_cuda_driver SYSTEM PUBLIC ${ANYBIT_CUDA_INCLUDE_DIR})
target_link_libraries(anybit_cuda_driver PRIVATE ${CMAKE_DL_LIBS})

function(anybit_add_cuda_program target)
  set(text ${CMAKE_CURRENT_BINARY_DIR}/${target}.cu)
  anybit_join(${text} ${ext_dir}/cuda/atomics.cuh ${ext_dir}/cuda/dialect.cuh
              ${ext_dir}/gpu/atomic_words.hpp ${ARGN})
  file(GLOB own CONFIGURE_DEPENDS ${ext_dir}/cuda/kernels/*)
  set(flags -std=c++20 --expt-relaxed-constexpr --fmad=false
       $<$<BOOL:${ANYBIT_WERROR}>:--Werror=all-warnings>)
  if(target STREQUAL anybit_cuda)
    set(source -x cu -I${CMAKE_CURRENT_BINARY_DIR} ${ext_dir}/cuda/kernels/program.cuh)
  else()
    set(source -I${ext_dir} ${text})
  endif()
  # No kernel uses anything newer than 9.0, so the later cards share its PTX, and the build is quicker.
  foreach(architecture IN LISTS ANYBIT_CUDA_ARCHITECTURES)
    set(newest compute_${architecture})
    if(architecture GREATER 90)
      set(newest compute_90)
    endif()
    list(APPEND flags -gencode=arch=${newest},code=sm_${architecture})
  endforeach()
  add_custom_command(OUTPUT ${text}.fatbin DEPENDS ${text} ${own} VERBATIM COMMAND_EXPAND_LISTS
    COMMAND ${nvcc} -fatbin --threads=0 -Xfatbin=-compress-all ${flags} -gencode=arch=${newest},code=${newest}
            ${source} -o ${text}.fatbin)
  anybit_embed(${target} ${text}.fatbin)
endfunction()

anybit_add_gpu_plugin(cuda anybit_add_cuda_program)

if(ANYBIT_BUILD_TESTS)
  add_executable(cuda_limits EXCLUDE_FROM_ALL tests/limits.cpp)
  anybit_set_options(cuda_limits)
  target_link_libraries(cuda_limits PRIVATE anybit_cuda_driver)
  set_target_properties(cuda_limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  anybit_add_cuda_program(cuda_limits ${ext_dir}/gpu/kernels/elements.cl ${ext_dir}/cuda/tests/limits.cuh)
endif()
