#include "capi/boundary.hpp"

using namespace anybit;
using namespace anybit::capi;

struct anybit_model {
  std::shared_ptr<const llm::Model> model;
};

struct anybit_session {
  llm::Session session;
};

namespace {

std::span<const std::int32_t> to_tokens(const std::int32_t* tokens, std::size_t count) {
  return {count == 0 ? nullptr : &required(tokens, "tokens"), count};
}

static_assert(static_cast<int>(llm::StopReason::end_token) == ANYBIT_STOP_END_TOKEN &&
              static_cast<int>(llm::StopReason::context_full) == ANYBIT_STOP_CONTEXT_FULL);

llm::GenerateOptions to_options(const anybit_generate_options& given) {
  llm::GenerateOptions options{
      .sampling = {given.temperature, given.top_k, given.top_p == 0 ? 1 : given.top_p, given.seed}};
  if (given.max_tokens != 0) options.max_tokens = given.max_tokens;
  if (given.end_tokens != nullptr)
    options.end_tokens.emplace(given.end_tokens, given.end_tokens + given.end_token_count);
  return options;
}

}  // namespace

int anybit_model_load(anybit_model** res, const char* folder, const anybit_model_options* options) {
  return give(res, [&] {
    const anybit_model_options given = options != nullptr ? *options : anybit_model_options{};
    const Registry registry =
        given.backend != nullptr ? registry_for(given.backend) : default_registry();
    llm::ModelOptions chosen{.registry = &registry};
    if (given.quant != nullptr) chosen.quantization = llm::parse_quantization(given.quant);
    if (given.precision != nullptr) chosen.precision = parse_precision(given.precision);
    if (given.adapter != nullptr) chosen.adapter = given.adapter;
    return new anybit_model{llm::Model::load(&required(folder, "folder"), chosen)};
  });
}

void anybit_model_free(anybit_model* model) { delete model; }

int anybit_model_vocab_size(int64_t* res, const anybit_model* model) {
  return give(res, [&] { return required(model, "model").model->info().vocab_size; });
}

int anybit_model_context_length(int64_t* res, const anybit_model* model) {
  return give(res, [&] { return required(model, "model").model->info().context_length; });
}

int anybit_session_new(anybit_session** res, const anybit_model* model) {
  return give(res,
              [&] { return new anybit_session{llm::Session(required(model, "model").model)}; });
}

void anybit_session_free(anybit_session* session) { delete session; }

int anybit_session_feed(anybit_tensor** logits, anybit_session* session, const int32_t* tokens,
                        size_t count) {
  return give(logits, [&] {
    return required(session, "session").session.feed(to_tokens(tokens, count)).clone();
  });
}

int anybit_session_rewind(anybit_session* session, size_t length) {
  return guard([&] { required(session, "session").session.rewind(length); });
}

int anybit_session_save(const anybit_session* session, const char* file) {
  return guard([&] { required(session, "session").session.save(&required(file, "file")); });
}

int anybit_session_resume(anybit_session** res, const anybit_model* model, const char* file) {
  return give(res, [&] {
    return new anybit_session{
        llm::Session::resume(required(model, "model").model, &required(file, "file"))};
  });
}

int anybit_generate(int* stop_reason, anybit_session* session, const int32_t* prompt, size_t count,
                    const anybit_generate_options* options,
                    bool (*on_token)(int32_t token, void* user), void* user) {
  return guard([&] {
    required(on_token, "on_token");
    llm::Generation generation(
        required(session, "session").session, to_tokens(prompt, count),
        to_options(options != nullptr ? *options : anybit_generate_options{}));
    std::optional<std::int32_t> token = generation.next();
    while (token && on_token(*token, user)) token = generation.next();
    if (stop_reason != nullptr)
      *stop_reason =
          token ? ANYBIT_STOP_ON_TOKEN : static_cast<int>(generation.stats().stop_reason);
  });
}
