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

include(${PROJECT_SOURCE_DIR}/cmake/InstructionSets.cmake)
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_DEFINITIONS "${highway_definitions}")

# Most files take longer to read their headers than to compile.
target_precompile_headers(anybit PRIVATE <algorithm> <cmath> <filesystem> <functional> <map> <memory>
                          <optional> <random> <span> <sstream> <variant> <vector>)
if(ANYBIT_SIMD)
  target_precompile_headers(anybit PRIVATE <hwy/base.h>)
endif()

if(CMAKE_UNITY_BUILD)
  set_target_properties(anybit PROPERTIES UNITY_BUILD_MODE GROUP)
  target_precompile_headers(anybit PRIVATE <anybit/runtime/backend.hpp>)
  foreach(source ${sources})
    file(RELATIVE_PATH path ${CMAKE_CURRENT_SOURCE_DIR} ${source})
    string(REGEX MATCH "^[a-z]+" folder ${path})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endif()

# The fuzzers are guided by the code that reads and checks. To follow kernels would only slow them.
if(ANYBIT_FUZZ)
  file(GLOB_RECURSE parsers io/*.cpp llm/*.cpp ops/*.cpp runtime/cache/*.cpp)
  set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link
                              SKIP_PRECOMPILE_HEADERS ON)
endif()
