# Each library comes from the system if it is there, and otherwise from a pinned release.

include(FetchContent)

function(anybit_fetch name repository tag)
  message(STATUS "${name} is not installed, or is too old; fetching ${tag}")
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  # The subfolder does not exist, so this only downloads. Adding the project ourselves keeps it out
  # of our default build and our install.
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                       SOURCE_SUBDIR download-only)
  FetchContent_MakeAvailable(${name})
  add_subdirectory(${${name}_SOURCE_DIR} ${${name}_BINARY_DIR} EXCLUDE_FROM_ALL)
endfunction()

function(anybit_mark_system target)
  get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
  set_target_properties(${target} PROPERTIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "${folders}")
endfunction()

find_package(Threads REQUIRED)

if(ANYBIT_SIMD)
  find_package(hwy 1.0.3 QUIET)
endif()
if(ANYBIT_SIMD AND NOT hwy_FOUND)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  set(hwy_VERSION 1.4.0)
  anybit_fetch(highway https://github.com/google/highway.git ${hwy_VERSION})
  anybit_mark_system(hwy)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  anybit_fetch(json https://github.com/nlohmann/json.git v3.11.3)
  anybit_mark_system(nlohmann_json)
endif()

# Only its header is used.
find_path(ANYBIT_XXHASH_DIR xxhash.h)
if(NOT ANYBIT_XXHASH_DIR)
  message(STATUS "xxHash is not installed; fetching v0.8.3")
  FetchContent_Declare(xxhash GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git GIT_TAG v0.8.3
                       GIT_SHALLOW ON SOURCE_SUBDIR download-only)
  FetchContent_MakeAvailable(xxhash)
  set(ANYBIT_XXHASH_DIR ${xxhash_SOURCE_DIR})
endif()

if(ANYBIT_BUILD_TESTS)
  find_package(GTest 1.11 QUIET CONFIG)
  if(NOT TARGET GTest::gmock_main)
    anybit_fetch(googletest https://github.com/google/googletest.git v1.15.2)
  endif()
endif()
