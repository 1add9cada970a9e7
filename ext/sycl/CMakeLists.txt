# oneAPI's compiler builds only the kernels, as SPIR-V that a device's driver finishes. The host code
# needs SYCL's headers and library.

find_program(ANYBIT_ICPX icpx PATHS ENV CMPLR_ROOT ${PROJECT_SOURCE_DIR}/build/oneapi
             PATH_SUFFIXES bin REQUIRED)
get_filename_component(icpx_dir ${ANYBIT_ICPX} DIRECTORY)
find_path(ANYBIT_SYCL_INCLUDE_DIR sycl/sycl.hpp HINTS ${icpx_dir}/../include REQUIRED)
find_library(ANYBIT_SYCL_LIBRARY sycl HINTS ${icpx_dir}/../lib REQUIRED)

add_library(anybit_sycl_driver STATIC driver.cpp)
target_include_directories(anybit_sycl_driver SYSTEM PRIVATE ${ANYBIT_SYCL_INCLUDE_DIR})
target_compile_definitions(anybit_sycl_driver PRIVATE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
target_link_libraries(anybit_sycl_driver PRIVATE ${ANYBIT_SYCL_LIBRARY})

function(anybit_add_sycl_program target)
  set(text ${CMAKE_CURRENT_BINARY_DIR}/${target}.cl)
  anybit_join(${text} ${ARGN})
  # By default it would reorder sums, and divide inexactly.
  set(icpx ${ANYBIT_ICPX} -fsycl -no-intel-lib -fPIC -O2 -fp-model=precise -ffp-contract=off -Wno-overriding-option
      -foffload-fp32-prec-div -foffload-fp32-prec-sqrt -fsycl-device-code-split=per_kernel)
  set(source ${ext_dir}/sycl/program.cpp)
  add_custom_command(OUTPUT ${text}.o ${text}.device.o DEPENDS ${text} ${source} VERBATIM
    COMMAND_EXPAND_LISTS DEPFILE ${text}.d
    COMMAND ${icpx} -std=c++20 -fvisibility=hidden $<$<BOOL:${ANYBIT_WERROR}>:-Werror>
            -I${ext_dir} -I${PROJECT_SOURCE_DIR}/include "-DKERNELS=\"${text}\""
            -MMD -MF ${text}.d -c ${source} -o ${text}.o
    COMMAND ${icpx} -fsycl-link ${text}.o -o ${text}.device.o)
  target_sources(${target} PRIVATE ${text}.o ${text}.device.o)
endfunction()

anybit_add_gpu_plugin(sycl anybit_add_sycl_program)
