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
  add_executable(oclgrind_check EXCLUDE_FROM_ALL oclgrind_check.cpp)
  anybit_set_options(oclgrind_check)
  target_link_libraries(oclgrind_check PRIVATE anybit OpenCL::OpenCL ${CMAKE_DL_LIBS})
  set_target_properties(oclgrind_check PROPERTIES ENABLE_EXPORTS ON
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
