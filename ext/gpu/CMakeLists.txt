# What the OpenCL, CUDA and SYCL plug-ins share.

add_library(anybit_gpu STATIC attention.cpp backend.cpp float_ops.cpp matrix.cpp products.cpp
            quantized_ops.cpp recurrent.cpp)
anybit_set_options(anybit_gpu)
target_link_libraries(anybit_gpu PUBLIC anybit_extension)

# Makes the plug-in `name`, and its test of the atomics, on the library anybit_<name>_driver.
# `add_program(target files...)` is the command that builds kernels into a target.
function(anybit_add_gpu_plugin name add_program)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(kernels elements elementwise scatter normalization attention blockwise weights products
      experts recurrent optimizer)
  list(TRANSFORM kernels REPLACE "(.+)" "${here}/kernels/\\1.cl")
  anybit_set_options(anybit_${name}_driver)
  target_link_libraries(anybit_${name}_driver PUBLIC anybit_gpu)

  anybit_add_plugin(${name} ${here}/plugin.cpp)
  target_link_libraries(anybit_${name} PRIVATE anybit_${name}_driver)
  cmake_language(CALL ${add_program} anybit_${name} ${kernels})

  if(ANYBIT_BUILD_TESTS)
    set(test ${name}_atomics_test)
    add_executable(${test} ${here}/tests/atomics_test.cpp)
    anybit_set_options(${test})
    target_compile_options(${test} PRIVATE -O0)
    target_link_libraries(${test} PRIVATE anybit_${name}_driver GTest::gmock_main)
    set_target_properties(${test} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
    cmake_language(CALL ${add_program} ${test} ${here}/kernels/elements.cl ${here}/tests/atomics.cl)
  endif()
endfunction()
