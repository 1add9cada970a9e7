find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${abi} ${sources})
anybit_set_options(_core)
target_link_libraries(_core PRIVATE anybit ${CMAKE_DL_LIBS})
# Another copy of anybit in the process must not take the place of this one.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs=ALL,-Bsymbolic>)
anybit_follow_host_libraries(_core)
# An environment's libstdc++ may also be older than the compiler's, so the module carries its own.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ ANYBIT_HAS_STATIC_LIBSTDCXX)
if(ANYBIT_HAS_STATIC_LIBSTDCXX AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(_core PRIVATE -static-libstdc++)
endif()

# Outside a wheel build the module goes beside the Python source, which .venv imports in place.
if(NOT SKBUILD)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/anybit)
endif()
install(TARGETS _core LIBRARY DESTINATION anybit COMPONENT python EXCLUDE_FROM_ALL)

# A wheel may go to a machine without Highway, so it carries the system's, with its licence.
if(TARGET hwy::hwy AND NOT APPLE)
  get_target_property(kind hwy::hwy TYPE)
  if(kind STREQUAL SHARED_LIBRARY)
    install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION anybit/libs
            RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy> COMPONENT python EXCLUDE_FROM_ALL)
    install(FILES /usr/share/doc/libhwy-dev/copyright /usr/share/licenses/highway/LICENSE
            DESTINATION anybit/libs OPTIONAL COMPONENT python EXCLUDE_FROM_ALL)
    set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/libs")
  endif()
endif()
