// The whole C++ API.
#pragma once

#include <string_view>

#include "anybit/backends/builtin.hpp"
#include "anybit/backends/platform.hpp"
#include "anybit/backends/plugins.hpp"
#include "anybit/check.hpp"
#include "anybit/core/atomics.hpp"
#include "anybit/core/memory.hpp"
#include "anybit/core/parallel.hpp"
#include "anybit/functions.hpp"
#include "anybit/llm/embedding.hpp"
#include "anybit/llm/engine.hpp"
#include "anybit/llm/generation.hpp"
#include "anybit/llm/quantize.hpp"
#include "anybit/llm/token_backend.hpp"
#include "anybit/optimizer.hpp"
#include "anybit/quantization.hpp"
#include "anybit/runtime/conformance.hpp"
#include "anybit/runtime/executor.hpp"
#include "anybit/train.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// Such as "0.1.0".
std::string_view version();

}  // namespace anybit
#pragma GCC visibility pop
