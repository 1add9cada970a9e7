add_executable(anybit-check check.cpp)
anybit_set_options(anybit-check)
target_link_libraries(anybit-check PRIVATE anybit::anybit)
# The build tree is laid out like an install, so that the program finds the plug-ins in both.
set_target_properties(anybit-check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
