#pragma once

#include <memory>

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

inline constexpr BackendCapabilities kTokenCapabilities{
    .token = true, .cache = true, .portable_state = true};

/// The model as a backend named `llm`, for the `next_token` op. Its one input is the whole prompt
/// and its one output the logits that follow, f32[vocab]. The resulting state covers the prompt;
/// given back as `prefix_state`, it saves computing all but the `remaining_tokens` last.
///
/// States that come from one first state share their pages. Calls on those run one at a time, and
/// the pages' memory is freed with the last of them.
///
/// A state can be exported, and imported by any process that has the same model and settings. With
/// a `cache`, every prompt is also looked up and stored there.
std::shared_ptr<Backend> make_token_backend(std::shared_ptr<const Model> model,
                                            std::shared_ptr<PrefixCache> cache = nullptr);

}  // namespace anybit::llm
#pragma GCC visibility pop
