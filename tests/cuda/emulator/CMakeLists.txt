# A libcuda.so.1 for `make test-cuda`. It is never installed.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_emulator SHARED EXCLUDE_FROM_ALL ${sources})
anybit_set_options(cuda_emulator)
target_include_directories(cuda_emulator SYSTEM PRIVATE ${ANYBIT_CUDA_INCLUDE_DIR})
target_link_libraries(cuda_emulator PRIVATE zstd)
# It runs where it is built, and a warp's lanes become the CPU's vectors. Integers wrap as on a GPU.
target_compile_options(cuda_emulator PRIVATE -O3 -march=native -fwrapv -fno-strict-aliasing
                       -fno-math-errno -fno-trapping-math -Wno-sign-conversion)
set_target_properties(cuda_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD OFF
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cuda-emulator)
