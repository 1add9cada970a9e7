file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.c)
list(FILTER sources EXCLUDE REGEX "/tests/(cuda/.*|fuzz/[^/]*|plugins/.*|released/.*)$")
add_library(anybit_test_cases OBJECT ${sources} ${PROJECT_SOURCE_DIR}/ext/extension.cpp)
anybit_set_options(anybit_test_cases)
target_include_directories(anybit_test_cases PRIVATE
  . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/ext ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(anybit_test_cases PUBLIC anybit GTest::gmock_main nlohmann_json::nlohmann_json)
# Tests spend their time in the library, so optimizing them only slows the build.
target_compile_options(anybit_test_cases PRIVATE -O0)
target_precompile_headers(anybit_test_cases PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/testing.hpp>)
add_executable(anybit_tests)
target_link_libraries(anybit_tests PRIVATE anybit_test_cases)

# The same tests, with the engine and the parsers compiled again for AddressSanitizer. The linker
# takes those in place of the library's, and the kernels, which take longest to compile, as they are.
set(groups)
foreach(folder io llm runtime)
  file(GLOB_RECURSE own CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp)
  list(TRANSFORM own REPLACE "(.+)" "#include \"\\1\"\n")
  list(JOIN own "" includes)
  list(APPEND groups ${CMAKE_CURRENT_BINARY_DIR}/sanitized_${folder}.cpp)
  file(CONFIGURE OUTPUT sanitized_${folder}.cpp CONTENT "${includes}")
endforeach()
add_executable(anybit_asan_tests EXCLUDE_FROM_ALL ${groups})
set_target_properties(anybit_asan_tests PROPERTIES UNITY_BUILD OFF)
target_include_directories(anybit_asan_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(anybit_asan_tests PRIVATE $<TARGET_PROPERTY:anybit,COMPILE_DEFINITIONS>)
target_compile_options(anybit_asan_tests PRIVATE -O0 -g1 -fsanitize=address -ffp-contract=off)
target_link_options(anybit_asan_tests PRIVATE -fsanitize=address)
target_link_libraries(anybit_asan_tests PRIVATE anybit_test_cases)

include(GoogleTest)
set(timeout 300)
if(ANYBIT_SANITIZE OR CMAKE_CXX_FLAGS_RELEASE MATCHES "--coverage")
  set(timeout 1800) # Instrumented, the conformance kit takes many minutes.
endif()
gtest_discover_tests(anybit_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT ${timeout})

if(ANYBIT_FUZZ)
  add_executable(anybit_fuzz fuzz/fuzz.cpp)
  anybit_set_options(anybit_fuzz)
  target_include_directories(anybit_fuzz PRIVATE . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tools)
  target_link_libraries(anybit_fuzz PRIVATE anybit GTest::gmock nlohmann_json::nlohmann_json)
  target_link_options(anybit_fuzz PRIVATE -fsanitize=fuzzer)
endif()

if(ANYBIT_USE_CUDA)
  add_subdirectory(cuda/emulator)
  add_executable(cuda_bounds_test EXCLUDE_FROM_ALL cuda/bounds_test.cpp)
  anybit_set_options(cuda_bounds_test)
  target_include_directories(cuda_bounds_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(cuda_bounds_test PRIVATE anybit GTest::gmock_main nlohmann_json::nlohmann_json)
  set_target_properties(cuda_bounds_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

if(ANYBIT_USE_OPENCL)
  find_package(OpenCL REQUIRED)
  add_executable(oclgrind_check EXCLUDE_FROM_ALL plugins/oclgrind_check.cpp)
  anybit_set_options(oclgrind_check)
  target_link_libraries(oclgrind_check PRIVATE anybit OpenCL::OpenCL ${CMAKE_DL_LIBS})
  set_target_properties(oclgrind_check PROPERTIES ENABLE_EXPORTS ON
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
