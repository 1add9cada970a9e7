# The slowest to compile come first, so that the build's threads finish together.
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS backends/cpu/*.cpp)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${cpu_sources})
if(ANYBIT_SIMD)
  list(FILTER sources EXCLUDE REGEX "/without_simd\\.cpp$")
else()
  set(cpu_sources)
endif()

add_library(anybit STATIC ${cpu_sources} ${sources})
add_library(anybit::anybit ALIAS anybit)
anybit_set_options(anybit)
target_compile_features(anybit PUBLIC cxx_std_20)
target_include_directories(anybit PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_include_directories(anybit SYSTEM PRIVATE ${ANYBIT_XXHASH_DIR})
add_library(anybit_dependencies INTERFACE)
target_link_libraries(anybit_dependencies INTERFACE $<$<BOOL:${ANYBIT_SIMD}>:hwy::hwy>
                      nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(anybit PRIVATE anybit_dependencies)
# The public headers make their names visible. Calls within the library stay direct all the same.
target_compile_options(anybit PRIVATE $<$<NOT:$<PLATFORM_ID:Darwin>>:-fno-semantic-interposition>)
target_compile_definitions(anybit PRIVATE ANYBIT_VERSION="${PROJECT_VERSION}"
                           ANYBIT_LIBRARY_FOLDER="${CMAKE_INSTALL_LIBDIR}")

# The kernels keep vectors in arrays, which SVE and RVV do not allow. They also need at least 128
# bits, so the last resort is Highway's emulation and never its one-lane target. Highway avoids the
# emulation on GCC before 12.3 for a bug in MulHigh, which no kernel uses.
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
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_DEFINITIONS
    "HWY_DISABLED_TARGETS=(${unused_targets});HWY_BROKEN_EMU128=0;HWY_WANT_AVX3_DL")

# Most files take longer to read their headers than to compile. The kernels have other definitions.
target_precompile_headers(anybit PRIVATE <algorithm> <cmath> <filesystem> <functional> <map> <memory>
                          <optional> <random> <span> <sstream> <variant> <vector>)
set_source_files_properties(${cpu_sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# The fuzzers are guided by the code that reads and checks. To follow kernels would only slow them.
if(ANYBIT_FUZZ)
  file(GLOB_RECURSE parsers io/*.cpp llm/*.cpp ops/*.cpp runtime/cache/*.cpp)
  set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link
                              SKIP_PRECOMPILE_HEADERS ON)
endif()
