# MLX's Python package holds its headers, its library and a CMake config.

if(ANYBIT_USE_MLX OR on_apple_silicon)
  if(NOT Python_EXECUTABLE)
    find_package(Python COMPONENTS Interpreter QUIET)
  endif()
  execute_process(COMMAND ${Python_EXECUTABLE} -m mlx --cmake-dir OUTPUT_VARIABLE mlx_package
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(MLX 0.32.5 CONFIG QUIET HINTS ${mlx_package})
endif()
