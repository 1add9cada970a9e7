// A mixture that is larger than the memory runs from its own file. Each layer keeps the same share
// of its experts in memory, and reads the others when a token chooses them.
#pragma once

#include "anybit/llm/model.hpp"

namespace anybit::llm {

/// Decides that share, for all graphs of a model whose weights take so many bytes.
void page_experts(std::span<ir::Graph* const> graphs, std::size_t weight_bytes,
                  const Device* device, const Note& note);

}  // namespace anybit::llm
