// The types of GGUF whose codes are indices into a grid of vectors: IQ1, IQ2 and IQ3.
#pragma once

#include "io/gguf/blocks.hpp"

namespace anybit::io {

std::span<const GgufType> gguf_vector_types();

}  // namespace anybit::io
