file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.c)
list(FILTER sources EXCLUDE REGEX "/tests/(fuzz/[^/]*|plugins/.*|released/.*)$")
add_executable(anybit_tests ${sources} ${PROJECT_SOURCE_DIR}/ext/extension.cpp)
anybit_set_options(anybit_tests)
target_include_directories(anybit_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/ext)
target_link_libraries(anybit_tests PRIVATE anybit GTest::gmock_main nlohmann_json::nlohmann_json)
# Tests spend their time in the library, so optimizing them only slows the build.
target_compile_options(anybit_tests PRIVATE -O0)
target_precompile_headers(anybit_tests PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/testing.hpp>)

include(GoogleTest)
set(timeout 300)
if(ANYBIT_SANITIZE OR CMAKE_CXX_FLAGS_RELEASE MATCHES "--coverage")
  set(timeout 1800) # Instrumented, the conformance kit takes many minutes.
endif()
gtest_discover_tests(anybit_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT ${timeout})

if(ANYBIT_FUZZ)
  add_executable(anybit_fuzz fuzz/fuzz.cpp)
  anybit_set_options(anybit_fuzz)
  target_include_directories(anybit_fuzz PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(anybit_fuzz PRIVATE anybit GTest::gmock nlohmann_json::nlohmann_json)
  target_link_options(anybit_fuzz PRIVATE -fsanitize=fuzzer)
endif()

if(ANYBIT_USE_OPENCL)
  find_package(OpenCL REQUIRED)
  add_executable(oclgrind_check EXCLUDE_FROM_ALL plugins/oclgrind_check.cpp)
  anybit_set_options(oclgrind_check)
  target_link_libraries(oclgrind_check PRIVATE anybit OpenCL::OpenCL ${CMAKE_DL_LIBS})
  set_target_properties(oclgrind_check PROPERTIES ENABLE_EXPORTS ON
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
