# cmake -DINPUTS=a;b -DOUTPUT=c [-DJOIN=ON] -P embed.cmake
# Writes the inputs one after the other: with JOIN as text, else as the C++ of embedded.hpp.

set(content "")
foreach(input IN LISTS INPUTS)
  if(JOIN)
    file(READ ${input} part)
    get_filename_component(name ${input} NAME)
    string(APPEND content "#line 1 \"${name}\"\n${part}")
  else()
    file(READ ${input} part HEX)
    string(APPEND content "${part}")
  endif()
endforeach()
if(NOT JOIN)
  string(REGEX REPLACE "(................................................)" "\\1\n" content "${content}")
  string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," content "${content}")
  set(content "#include \"embedded.hpp\"
alignas(16) static const unsigned char kBytes[] = {${content}0};
std::string_view anybit::ext::embedded() {
  return {reinterpret_cast<const char*>(kBytes), sizeof(kBytes) - 1};
}
")
endif()
file(WRITE ${OUTPUT} "${content}")
