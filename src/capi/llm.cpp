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

}  // namespace

int anybit_model_load(anybit_model** res, const char* folder, const char* quant, int precision) {
  return anybit_model_load_with_adapter(res, folder, "", quant, precision);
}

int anybit_model_load_with_adapter(anybit_model** res, const char* folder, const char* adapter,
                                   const char* quant, int precision) {
  return give(res, [&] {
    const llm::ModelOptions options{
        .quantization = llm::parse_quantization(quant != nullptr ? quant : "nf4"),
        .precision = to_precision(precision),
        .adapter = &required(adapter, "adapter")};
    return new anybit_model{llm::Model::load(&required(folder, "folder"), options)};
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

int anybit_generate(anybit_session* session, const int32_t* prompt, size_t count,
                    int64_t max_tokens, const anybit_sampling* sampling,
                    bool (*on_token)(int32_t token, void* user), void* user) {
  return guard([&] {
    required(on_token, "on_token");
    const anybit_sampling s = sampling != nullptr ? *sampling : anybit_sampling{};
    llm::Generation generation(
        required(session, "session").session, to_tokens(prompt, count),
        {max_tokens, {s.temperature, s.top_k, s.top_p == 0 ? 1 : s.top_p, s.seed}});
    while (const auto token = generation.next()) {
      if (!on_token(*token, user)) break;
    }
  });
}
