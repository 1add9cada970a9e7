find_package(OpenCL 1.2 REQUIRED)
add_library(anybit_opencl_driver STATIC driver.cpp)
target_link_libraries(anybit_opencl_driver PRIVATE OpenCL::OpenCL)

# The driver compiles the text when it is first needed.
function(anybit_add_opencl_program target)
  set(text ${CMAKE_CURRENT_BINARY_DIR}/${target}.cl)
  anybit_join(${text} ${ext_dir}/opencl/atomics.cl ${ext_dir}/opencl/dialect.cl ${ARGN})
  anybit_embed(${target} ${text})
endfunction()

anybit_add_gpu_plugin(opencl anybit_add_opencl_program)
if(ANYBIT_BUILD_TESTS)
  target_sources(opencl_atomics_test PRIVATE launch_test.cpp)
endif()
