# What the OpenCL, CUDA and SYCL plug-ins share.

add_library(anybit_gpu STATIC attention.cpp backend.cpp float_ops.cpp matrix.cpp products.cpp
            quantized_ops.cpp recurrent.cpp)
anybit_set_options(anybit_gpu)
target_link_libraries(anybit_gpu PUBLIC anybit_extension)

# The kernels get the format's enums from the header, under names such as Family_lookup.
set(header ${PROJECT_SOURCE_DIR}/include/anybit/ops/format.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} declarations)
set(enums "")
foreach(type Family ScaleStorage OffsetStorage)
  string(REGEX MATCH "names_of\\(${type} [^\"]*(\"[^}]*)}" found "${declarations}")
  string(REGEX REPLACE "\"([a-z0-9_]+)\"" "${type}_\\1" names "${CMAKE_MATCH_1}")
  string(APPEND enums "enum { ${names} };\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/ext/gpu/formats.cl CONTENT "${enums}")

# Makes the plug-in `name`, and its test of the atomics, on the library anybit_<name>_driver.
# `add_program(target files...)` is the command that builds kernels into a target.
function(anybit_add_gpu_plugin name add_program)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(kernels elements elementwise scatter normalization attention indexer blockwise weights products
      experts recurrent optimizer shortlist)
  list(TRANSFORM kernels REPLACE "(.+)" "${here}/kernels/\\1.cl")
  anybit_set_options(anybit_${name}_driver)
  target_link_libraries(anybit_${name}_driver PUBLIC anybit_gpu)

  anybit_add_plugin(${name} ${here}/plugin.cpp)
  target_link_libraries(anybit_${name} PRIVATE anybit_${name}_driver)
  cmake_language(CALL ${add_program} anybit_${name} ${PROJECT_BINARY_DIR}/ext/gpu/formats.cl ${kernels})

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
