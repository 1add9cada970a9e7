# The plug-ins. They see anybit's public headers, and link with nothing of it.

set(on_apple_silicon OFF)
if(APPLE AND CMAKE_SYSTEM_PROCESSOR STREQUAL "arm64")
  set(on_apple_silicon ON)
endif()
include(mlx/find.cmake)
set(mlx_by_default OFF)
if(on_apple_silicon AND MLX_FOUND)
  set(mlx_by_default ON)
endif()
option(ANYBIT_USE_MLX "Run the mlx plug-in on MLX, and not on the reference" ${mlx_by_default})
option(ANYBIT_USE_OPENCL "Build the OpenCL plug-in" OFF)
option(ANYBIT_USE_CUDA "Build the CUDA plug-in" OFF)
option(ANYBIT_USE_SYCL "Build the SYCL plug-in, with oneAPI's compiler" OFF)

set(ext_dir ${CMAKE_CURRENT_SOURCE_DIR})
set(plugin_dir ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR}/anybit-plugins)

add_library(anybit_extension STATIC EXCLUDE_FROM_ALL extension.cpp)
anybit_set_options(anybit_extension)
target_include_directories(anybit_extension PUBLIC . ${PROJECT_SOURCE_DIR}/include)
add_custom_target(plugins)

# anybit_add_plugin(name sources...) makes the target anybit_<name>.
function(anybit_add_plugin name)
  set(target anybit_${name})
  add_library(${target} MODULE ${ARGN})
  anybit_set_options(${target})
  anybit_follow_host_libraries(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  set_target_properties(${target} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${plugin_dir}
                        INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(plugins ${target})
  install(TARGETS ${target} LIBRARY DESTINATION anybit/anybit-plugins COMPONENT python
          EXCLUDE_FROM_ALL)
  if(NOT SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/anybit-plugins
            COMPONENT plugins)
  endif()
endfunction()

function(anybit_join output)
  add_custom_command(OUTPUT ${output} DEPENDS ${ARGN} ${ext_dir}/embed.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} "-DINPUTS=${ARGN}" -DOUTPUT=${output} -DJOIN=ON -P ${ext_dir}/embed.cmake)
endfunction()

# Makes `file` what embedded() gives in `target`.
function(anybit_embed target file)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${target}_embedded.cpp)
  add_custom_command(OUTPUT ${source} DEPENDS ${file} ${ext_dir}/embed.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DINPUTS=${file} -DOUTPUT=${source} -P ${ext_dir}/embed.cmake)
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# The module that .venv imports in place finds the plug-ins beside itself.
if(ANYBIT_BUILD_PYTHON AND NOT SKBUILD)
  set(link ${PROJECT_SOURCE_DIR}/python/anybit/anybit-plugins)
  file(RELATIVE_PATH from_link ${PROJECT_SOURCE_DIR}/python/anybit ${plugin_dir})
  add_custom_command(TARGET plugins POST_BUILD VERBATIM
                     COMMAND ${CMAKE_COMMAND} -E create_symlink ${from_link} ${link})
endif()

add_subdirectory(mlx)
if(ANYBIT_USE_OPENCL OR ANYBIT_USE_CUDA OR ANYBIT_USE_SYCL)
  add_subdirectory(gpu)
endif()
if(ANYBIT_USE_OPENCL)
  add_subdirectory(opencl)
endif()
if(ANYBIT_USE_CUDA)
  add_subdirectory(cuda)
endif()
if(ANYBIT_USE_SYCL)
  add_subdirectory(sycl)
endif()
