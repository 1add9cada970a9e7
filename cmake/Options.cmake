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
endfunction()
