// What sessions and engines share in the C API.
#pragma once

#include "capi/boundary.hpp"

struct anybit_model {
  std::shared_ptr<const anybit::llm::Model> model;
};

namespace anybit::capi {

static_assert(static_cast<int>(llm::StopReason::end_token) == ANYBIT_STOP_END_TOKEN &&
              static_cast<int>(llm::StopReason::error) == ANYBIT_STOP_ERROR);

template <class T>
std::span<const T> to_span(const T* items, std::size_t count, const char* name) {
  return {count == 0 ? nullptr : &required(items, name), count};
}

inline std::span<const std::int32_t> to_tokens(const std::int32_t* tokens, std::size_t count) {
  return to_span(tokens, count, "tokens");
}

inline llm::GenerateOptions to_options(const anybit_generate_options& given) {
  llm::GenerateOptions options{
      .sampling = {given.temperature, given.top_k, given.top_p == 0 ? 1 : given.top_p, given.seed}};
  if (given.max_tokens != 0) options.max_tokens = given.max_tokens;
  if (given.end_tokens != nullptr)
    options.end_tokens.emplace(given.end_tokens, given.end_tokens + given.end_token_count);
  return options;
}

}  // namespace anybit::capi
