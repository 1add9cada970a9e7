add_executable(anybit-check check.cpp)
anybit_set_options(anybit-check)
target_link_libraries(anybit-check PRIVATE anybit::anybit)
# The build tree is laid out like an install, so that the program finds the plug-ins in both.
set_target_properties(anybit-check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(ANYBIT_BUILD_TESTS)
  file(GLOB report_sources CONFIGURE_DEPENDS report/*.cpp)
  add_executable(anybit-report ${report_sources})
  anybit_set_options(anybit-report)
  target_include_directories(anybit-report PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(anybit-report PRIVATE anybit::anybit nlohmann_json::nlohmann_json)
  set_target_properties(anybit-report PROPERTIES EXCLUDE_FROM_ALL ON
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
