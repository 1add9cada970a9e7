#include <deque>

#include "capi/llm.hpp"

using namespace anybit;
using namespace anybit::capi;

struct anybit_engine {
  llm::Engine engine;
};

namespace {

llm::Request to_request(const anybit_request& given) {
  const auto prompt = to_tokens(given.prompt, given.prompt_count);
  const llm::GenerateOptions options = to_options(given.generate);
  llm::Request request{.prompt = {prompt.begin(), prompt.end()},
                       .max_tokens = given.only_prompt ? 0 : options.max_tokens,
                       .sampling = options.sampling,
                       .end_tokens = options.end_tokens,
                       .score_prompt = given.score_prompt,
                       .adapter = given.adapter != nullptr ? given.adapter : ""};
  llm::SamplingOptions& sampling = request.sampling;
  sampling.min_p = given.min_p;
  if (given.repetition_penalty != 0) sampling.repetition_penalty = given.repetition_penalty;
  sampling.presence_penalty = given.presence_penalty;
  sampling.frequency_penalty = given.frequency_penalty;
  const auto biased = to_span(given.biased_tokens, given.bias_count, "biased_tokens");
  const auto biases = to_span(given.biases, given.bias_count, "biases");
  for (std::size_t i = 0; i < biased.size(); ++i) sampling.logit_bias[biased[i]] = biases[i];
  if (given.logprobs || given.alternatives != 0) request.logprobs = given.alternatives;
  if (given.filter != nullptr) {
    request.filter = [filter = given.filter, user = given.user](auto answer, auto allowed) {
      filter(answer.data(), answer.size(), allowed.data(), user);
    };
  }
  return request;
}

/// Scored tokens as C has them.
struct ScoredList {
  explicit ScoredList(const std::vector<llm::ScoredToken>& scored) {
    for (const llm::ScoredToken& each : scored) {
      std::vector<anybit_alternative>& own = alternatives.emplace_back();
      for (const auto [token, logprob] : each.alternatives) own.push_back({token, logprob});
      tokens.push_back({each.token, each.logprob, own.data(), own.size()});
    }
  }

  std::deque<std::vector<anybit_alternative>> alternatives;
  std::vector<anybit_scored_token> tokens;
};

}  // namespace

int anybit_engine_new(anybit_engine** res, const anybit_model* model,
                      const anybit_engine_options* options) {
  return give(res, [&] {
    const anybit_engine_options given = options != nullptr ? *options : anybit_engine_options{};
    llm::EngineOptions chosen{
        .memory = given.memory,
        .speculation = {.ngrams = !given.no_ngrams, .head = !given.no_ngrams}};
    if (given.parallel != 0) chosen.parallel = given.parallel;
    if (given.prompt_piece != 0) chosen.prompt_piece = given.prompt_piece;
    if (given.draft != nullptr) chosen.speculation.draft = given.draft->model;
    if (given.cache_folder != nullptr)
      chosen.cache = std::make_shared<PrefixCache>(PrefixCacheOptions{0, given.cache_folder});
    return new anybit_engine{llm::Engine(required(model, "model").model, chosen)};
  });
}

void anybit_engine_free(anybit_engine* engine) { delete engine; }

int anybit_engine_submit(uint64_t* id, anybit_engine* engine, const anybit_request* request) {
  return give(id, [&] {
    return required(engine, "engine").engine.submit(to_request(required(request, "request")));
  });
}

int anybit_engine_cancel(anybit_engine* engine, uint64_t id) {
  return guard([&] { required(engine, "engine").engine.cancel(id); });
}

int anybit_engine_idle(bool* res, const anybit_engine* engine) {
  return give(res, [&] { return required(engine, "engine").engine.idle(); });
}

int anybit_engine_step(anybit_engine* engine,
                       void (*on_update)(const anybit_update* update, void* user), void* user) {
  return guard([&] {
    required(on_update, "on_update");
    for (const llm::Update& update : required(engine, "engine").engine.step()) {
      const ScoredList prompt(update.prompt);
      const ScoredList tokens(update.tokens);
      if (update.error) guard([&] { std::rethrow_exception(update.error); });
      const std::string error = update.error ? anybit_last_error() : "";
      const anybit_update given{update.id,
                                prompt.tokens.data(),
                                prompt.tokens.size(),
                                tokens.tokens.data(),
                                tokens.tokens.size(),
                                update.stats.reused_prefix_len,
                                static_cast<int>(update.stats.stop_reason),
                                update.error ? error.c_str() : nullptr};
      on_update(&given, user);
    }
  });
}
