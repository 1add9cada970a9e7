# Compiler options for anybit's own targets.

if(ANYBIT_SANITIZE)
  add_compile_options(-fsanitize=${ANYBIT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ANYBIT_SANITIZE})
endif()

function(anybit_set_options target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-missing-field-initializers -Wno-psabi
    $<$<BOOL:${ANYBIT_WERROR}>:-Werror>
    # Left to itself, the compiler fuses a multiply and an add in one copy of a loop and not in
    # another, and results would depend on how the work was cut up.
    -ffp-contract=off)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_CODE_BEFORE_INCLUDE
                        "// NOLINTNEXTLINE(bugprone-suspicious-include)")
endfunction()

# For a library that is loaded into another's process, where the first libstdc++ to be loaded serves
# everyone. A conda environment's programs name its own, newer one by their RPATH. The loader ignores
# that for a library with a RUNPATH, so such a library gets an RPATH too.
function(anybit_follow_host_libraries target)
  target_link_options(${target} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--disable-new-dtags>)
endfunction()
