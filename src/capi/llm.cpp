#include "capi/llm.hpp"

using namespace anybit;
using namespace anybit::capi;

struct anybit_session {
  llm::Session session;
};

int anybit_model_load(anybit_model** res, const char* folder, const anybit_model_options* options) {
  return anybit_model_load_with_adapters(res, folder, options, nullptr, 0);
}

int anybit_model_load_with_adapters(anybit_model** res, const char* folder,
                                    const anybit_model_options* options,
                                    const anybit_named_adapter* adapters, size_t count) {
  return give(res, [&] {
    const anybit_model_options given = options != nullptr ? *options : anybit_model_options{};
    const Registry registry =
        given.backend != nullptr ? registry_for(given.backend) : default_registry();
    llm::ModelOptions chosen{.registry = &registry};
    if (given.quant != nullptr) chosen.quantization = llm::parse_quantization(given.quant);
    if (given.precision != nullptr) chosen.precision = parse_precision(given.precision);
    if (given.adapter != nullptr) chosen.adapter = given.adapter;
    for (const anybit_named_adapter& each : to_span(adapters, count, "adapters"))
      chosen.adapters[&required(each.name, "name")] = &required(each.folder, "folder");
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
