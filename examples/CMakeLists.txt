foreach(source generate.cpp quantize.cpp train.c)
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  anybit_set_options(example_${name})
  target_link_libraries(example_${name} PRIVATE anybit::anybit)
endforeach()
add_library(example_plugin MODULE plugin/example.c)
anybit_set_options(example_plugin)
target_include_directories(example_plugin PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(example_plugin PRIVATE m)

# `generate` needs a checkpoint, so the Python tests run it.
add_test(NAME Example.plugin COMMAND anybit-check $<TARGET_FILE:example_plugin>)
add_test(NAME Example.quantize COMMAND example_quantize)
add_test(NAME Example.train COMMAND example_train)
set_tests_properties(Example.quantize PROPERTIES
  PASS_REGULAR_EXPRESSION "16384 bytes became 2304\nfloat: 64\\.0.* NF4: 6[3-5]\\.")
set_tests_properties(Example.train PROPERTIES PASS_REGULAR_EXPRESSION "reached 1\\.00 -2\\.00 3\\.00")
