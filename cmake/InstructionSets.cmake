# Which instruction sets the SIMD kernels are compiled for, as `highway_definitions`.

# The kernels keep vectors in arrays, which SVE and RVV do not allow.
set(unused_targets "HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV")
# These would only repeat the kernels of AVX3_DL or NEON, and slow the build.
foreach(target_since AVX3_ZEN4:1.0.4 AVX3_SPR:1.0.5 NEON_BF16:1.2.0 AVX10_2:1.3.0)
  string(REGEX MATCH "(.+):(.+)" _ ${target_since})
  if(hwy_VERSION VERSION_GREATER_EQUAL CMAKE_MATCH_2)
    string(APPEND unused_targets "|HWY_${CMAKE_MATCH_1}")
  endif()
endforeach()
set(ANYBIT_SKIP_CPU_TARGETS "" CACHE STRING
    "Instruction sets to leave out, for a quicker build, such as HWY_AVX3|HWY_AVX3_DL")
if(ANYBIT_SKIP_CPU_TARGETS)
  string(APPEND unused_targets "|${ANYBIT_SKIP_CPU_TARGETS}")
endif()

# The kernels need at least 128 bits, so the last resort is Highway's emulation and never its
# one-lane target. Highway avoids the emulation on GCC before 12.3 for a bug in MulHigh, which no
# kernel uses.
set(highway_definitions HWY_BROKEN_EMU128=0 HWY_WANT_AVX3_DL)

# Highway 1.0.3 lets AVX3_DL use AVX-VNNI, which Ice Lake and Zen 4 lack, and GCC 14 takes that up.
if(hwy_VERSION VERSION_EQUAL 1.0.3)
  get_target_property(folder hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
  file(READ ${folder}/hwy/ops/set_macros-inl.h macros)
  string(REPLACE avxvnni avx512vnni macros "${macros}")
  file(GENERATE OUTPUT corrected/hwy/ops/set_macros-inl.h CONTENT "${macros}")
  target_include_directories(anybit SYSTEM BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/corrected)
endif()

# GCC 12 may move a pair of floats through an MMX register, and leave that in use. Every long double
# that the thread computes from then on is a NaN.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(anybit PRIVATE -mno-mmx)
endif()

# Highway says which set a compiler's flags allow, so it is asked with and without this CPU's.
function(anybit_best_target result)
  FetchContent_GetProperties(highway)
  set(folders ${highway_SOURCE_DIR})
  if(NOT folders)
    get_target_property(folders hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
  endif()
  set(program ${CMAKE_CURRENT_BINARY_DIR}/best_target.cpp)
  file(WRITE ${program} "#define HWY_DISABLED_TARGETS (${unused_targets})
    #include <hwy/detect_targets.h>
    #include <cstdio>
    int main() { std::printf(\"%lldLL\", static_cast<long long>(HWY_STATIC_TARGET)); }")
  list(TRANSFORM highway_definitions PREPEND -D OUTPUT_VARIABLE flags)
  try_run(status compiled ${CMAKE_CURRENT_BINARY_DIR} ${program} COMPILE_DEFINITIONS ${flags} ${ARGN}
          CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${folders}" RUN_OUTPUT_VARIABLE target)
  set(${result} "${target}" PARENT_SCOPE)
endfunction()

if(ANYBIT_QUICK_BUILD AND ANYBIT_SIMD AND NOT CMAKE_CROSSCOMPILING)
  anybit_best_target(baseline)
  anybit_best_target(best -march=native)
  if(baseline AND best)
    set(unused_targets "~(${baseline}|${best})")
  endif()
endif()
list(APPEND highway_definitions "HWY_DISABLED_TARGETS=(${unused_targets})")
