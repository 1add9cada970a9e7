if(NOT ANYBIT_USE_MLX)
  anybit_add_plugin(mlx without_mlx.c)
  return()
endif()
if(NOT MLX_FOUND)
  message(FATAL_ERROR "ANYBIT_USE_MLX is on, but MLX 0.32.5 or newer was not found. Run "
                      "`make plugins`, or install MLX's package and set MLX_ROOT.")
endif()

anybit_add_plugin(mlx plugin.cpp arrays.cpp attention.cpp basic_ops.cpp quantized_ops.cpp
                  quantized_product.cpp recurrent.cpp routing.cpp scatter.cpp stored_matrix.cpp)
target_link_libraries(anybit_mlx PRIVATE anybit_extension mlx)
# In a Python environment, MLX's package lies beside anybit's.
set_property(TARGET anybit_mlx APPEND PROPERTY INSTALL_RPATH
             "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../../mlx/lib")
target_precompile_headers(anybit_mlx PRIVATE <mlx/mlx.h>)
# The time is spent in MLX, so optimizing this glue only slows the build.
target_compile_options(anybit_mlx PRIVATE -O1)
anybit_embed(anybit_mlx ${CMAKE_CURRENT_SOURCE_DIR}/atomics.metal)
