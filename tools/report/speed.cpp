// The speed of seeded models.
#include "anybit/backends/builtin.hpp"
#include "anybit/core/parallel.hpp"
#include "anybit/llm/engine.hpp"
#include "anybit/llm/session.hpp"
#include "parts.hpp"
#include "seeded.hpp"

namespace anybit::report {
namespace {

using llm::Session;

/// Tokens per second, in a prompt and then one by one, with `depth` tokens before them.
Json time_model(const std::shared_ptr<const llm::Model>& model, std::size_t depth) {
  constexpr std::size_t kPrompt = 256;
  constexpr std::size_t kNew = 16;
  const Tokens tokens = prompt_of(depth + kPrompt);
  Session session(model);
  session.feed(tokens);
  const double prompt = median_seconds(0, [&] {
    session.rewind(depth);
    session.feed(std::span(tokens).last(kPrompt));
  });
  const double generation = median_seconds(1, [&] {
    session.rewind(tokens.size());
    for (const std::int32_t& token : std::span(tokens).first(kNew)) session.feed({&token, 1});
  });
  return {{"depth", depth},
          {"prompt_tokens_per_s", kPrompt / prompt},
          {"new_tokens_per_s", kNew / generation},
          {"weights_gb_per_s",
           static_cast<double>(model->info().weight_bytes * kNew) / generation / 1e9}};
}

std::filesystem::path timed_model(const Setting& setting, std::string_view format) {
  return seeded_model(setting.folder, setting.quick ? kSmall : kLlama1B, format);
}

/// Of a step in which so many requests each get a token, after a prompt of their own.
double seconds_of_step(const std::shared_ptr<const llm::Model>& model, std::int32_t streams,
                       std::size_t prompt) {
  llm::Engine engine(model, {.speculation = {}});
  for (std::int32_t i = 0; i < streams; ++i) {
    llm::Request request{.prompt = prompt_of(prompt), .max_tokens = 4000, .end_tokens = Tokens()};
    request.prompt.front() = i;
    engine.submit(std::move(request));
  }
  const auto step = [&] {
    const std::vector<llm::Update> updates = engine.step();
    for (const llm::Update& update : updates) {
      if (update.error) std::rethrow_exception(update.error);
    }
    return std::ssize(updates);
  };
  while (step() < streams) continue;
  return median_seconds(3, [&] { step(); });
}

}  // namespace

Json time_large_model(const Setting& setting) {
  const std::filesystem::path path =
      seeded_model(setting.folder, setting.quick ? kSmall : kLlama8B, "Q4_0");
  const auto model = load(path, setting.backend);
  std::filesystem::remove(path);
  const llm::ModelInfo& info = model->info();
  Json result{{"model", path.filename().string()}};
  const auto add = [&](const std::string& name, double tokens, double seconds) {
    Json& timing = result[name] = {{"tokens_per_s", tokens / seconds}};
    // Of the weights alone, which a step has to read once and multiply by each token.
    const double gigabytes = static_cast<double>(info.weight_bytes) / 1e9;
    const double teraflop = 2 * static_cast<double>(info.weights_per_token) * tokens / 1e12;
    if (setting.limits.contains("read_gb_per_s"))
      timing["share_of_reading"] =
          gigabytes / seconds / setting.limits["read_gb_per_s"].get<double>();
    if (setting.limits.contains("mma_tflops"))
      timing["share_of_mma"] = teraflop / seconds / setting.limits["mma_tflops"].get<double>();
  };
  const Tokens prompt = prompt_of(setting.quick ? 16 : 2048);
  Session session(model);
  add("prompt", static_cast<double>(prompt.size()), median_seconds(2, [&] {
        session.rewind(0);
        session.feed(prompt);
      }));
  for (const std::int32_t streams : {1, 32})
    add(streams == 1 ? "1 stream" : "32 streams", streams,
        seconds_of_step(model, streams, setting.quick ? 1 : 128));
  return result;
}

Json time_models(const Setting& setting) {
  Json result;
  for (const std::string_view format : {"Q4_0", "Q4_K"}) {
    const std::filesystem::path path = timed_model(setting, format);
    const auto model = load(path, setting.backend);
    Json& timings = result[path.filename().string()] = {time_model(model, 0)};
    if (!setting.quick) timings.push_back(time_model(model, 4000));
  }
  return result;
}

Json time_threads(const Setting& setting) {
  const std::filesystem::path path = timed_model(setting, "Q4_0");
  const auto model = load(path, "cpu");
  Json result{{"model", path.filename().string()}};
  const int most = get_num_threads();
  for (int doubled = 1; doubled < 2 * most; doubled *= 2) {
    set_num_threads(std::min(doubled, most));
    Json& timing = result["threads"][std::to_string(get_num_threads())] = time_model(model, 0);
    timing["read_gb_per_s"] = measure_cpu_limits().bytes_read / 1e9;
  }
  return result;
}

}  // namespace anybit::report
