// Seeded models on a device, against the CPU.
#include <cmath>

#include "anybit/backends/platform.hpp"
#include "anybit/llm/session.hpp"
#include "parts.hpp"
#include "seeded.hpp"

namespace anybit::report {
namespace {

using llm::Quantization;
using llm::Session;

/// ‖got − wanted‖ / ‖wanted‖
double relative_error(const Tensor& got, const Tensor& wanted) {
  double errors = 0;
  double squares = 0;
  for (std::int64_t i = 0; i < got.size(); ++i) {
    const double value = wanted.data<float>()[i];
    errors += std::pow(got.data<float>()[i] - value, 2);
    squares += value * value;
  }
  return std::sqrt(errors / squares);
}

Tokens greedy_tokens(const std::shared_ptr<const llm::Model>& model) {
  Session session(model);
  for (Tokens next = prompt_of(20); session.tokens().size() < 40;) {
    const std::span<const float> logits = session.feed(next).span<float>();
    next = {static_cast<std::int32_t>(std::ranges::max_element(logits) - logits.begin())};
  }
  return session.tokens();
}

/// Single tokens come often enough for a recorded series to be replayed.
bool has_same_bits_in_pieces(const std::shared_ptr<const llm::Model>& model, const Tokens& prompt,
                             const Tensor& whole) {
  constexpr std::array<std::size_t, 11> kPieces{1, 1, 1, 1, 7, 20, 140, 1, 33, 1, 256};
  Session session(model);
  for (std::size_t done = 0, turn = 0; done < prompt.size(); done = session.tokens().size()) {
    const std::size_t count = std::min(kPieces[turn++ % kPieces.size()], prompt.size() - done);
    const Tensor got = session.feed_all(std::span(prompt).subspan(done, count));
    const Tensor wanted = whole.slice(static_cast<std::int64_t>(done), got.shape()[0]);
    if (!std::equal(got.raw(), got.raw() + got.bytes(), wanted.raw())) return false;
  }
  return true;
}

struct Trial {
  const ModelShape& shape;
  std::string_view format;
  Quantization quantization;
  Precision precision;
  int kv_bits = 0;
};

Json check_model(const Setting& setting, const Trial& trial) {
  const std::filesystem::path path = seeded_model(setting.folder, trial.shape, trial.format);
  llm::ModelOptions options{
      .quantization = trial.quantization, .precision = trial.precision, .kv_bits = trial.kv_bits};
  const auto model = load(path, setting.backend, options);
  const auto on_cpu = load(path, "cpu", options);
  options.precision = Precision::exact;
  options.kv_bits = 0;
  const auto exact = load(path, "cpu", options);

  std::vector<std::string> fell_back;
  for (const Plan::Placement& place : model->plan()->placements()) {
    if (!place.folded && place.backend != setting.backend) fell_back.push_back(place.op);
  }
  // The long one gives each split of an attention's context more than one block.
  const Tokens prompt = prompt_of(setting.quick ? 180 : trial.format == "Q4_0" ? 4500 : 600);
  const Tensor logits = Session(model).feed_all(prompt);
  const Tensor wanted = Session(exact).feed_all(prompt);
  const double error = relative_error(logits, wanted);
  const double cpu_error = relative_error(Session(on_cpu).feed_all(prompt), wanted);
  const bool same_bits = has_same_bits_in_pieces(model, prompt, logits);
  const bool same_tokens = greedy_tokens(model) == greedy_tokens(on_cpu);
  // At `fastest`, some instruction sets do without the 8-bit rounding that it allows.
  const double allowed = 1.5 * cpu_error + (trial.precision == Precision::fastest ? 0x1p-8 : 1e-5);
  // Backends may round in their own ways unless it is `exact`, and then part at a near tie.
  const bool ok = fell_back.empty() && error <= allowed && same_bits &&
                  (same_tokens || trial.precision != Precision::exact);
  return {{"model", path.filename().string()},
          {"quantization", model->info().quantization},
          {"precision", to_string(trial.precision)},
          {"kv_bits", trial.kv_bits},
          {"ok", ok},
          {"fell_back", fell_back},
          {"error_from_exact", error},
          {"error_of_cpu", cpu_error},
          {"same_bits_in_pieces", same_bits},
          {"greedy_tokens_of_cpu", same_tokens}};
}

}  // namespace

std::shared_ptr<const llm::Model> load(const std::filesystem::path& path,
                                       const std::string& backend, llm::ModelOptions options) {
  const Registry registry = registry_for(backend);
  options.registry = &registry;
  return llm::Model::load(path, options);
}

Tokens prompt_of(std::size_t length) {
  Tokens tokens(length);
  for (std::size_t i = 0; i < length; ++i) tokens[i] = static_cast<std::int32_t>((i * i + 7) % 101);
  return tokens;
}

Json check_pieces(const Setting& setting) {
  const std::filesystem::path path = seeded_model(setting.folder, kSmall, "Q4_K");
  const Tokens prompt = prompt_of(setting.quick ? 12 : 600);
  const Tensor whole = Session(load(path, setting.backend)).feed_all(prompt);
  // Cards of one kind must agree on these.
  Json result{{"ok", true},
              {"arithmetic", registry_for(setting.backend).first().arithmetic()},
              {"bits", Digest::of(std::span<const std::byte>(whole.raw(), whole.bytes())).hex()}};
  for (const char* tiling : {"rows8", "rows16", "rows32", "rows64", "rows128"}) {
    setenv("ANYBIT_CUDA_TILING", tiling, 1);
    const bool is_same = has_same_bits_in_pieces(load(path, setting.backend), prompt, whole);
    result["same_bits"][tiling] = is_same;
    if (!is_same) result["ok"] = false;
  }
  return result;
}

Json check_models(const Setting& setting) {
  using enum Precision;
  using enum Quantization;
  Json result{{"ok", true}};
  for (const Trial& trial : std::initializer_list<Trial>{{kSmall, "f16", none, exact},
                                                         {kSmall, "f16", nf4, exact},
                                                         {kSmall, "f16", nf4, fast},
                                                         {kSmall, "f16", int8, fast, 8},
                                                         {kAwkward, "f16", nf4, fast},
                                                         {kSmall, "Q4_0", none, exact},
                                                         {kSmall, "Q4_0", none, fastest},
                                                         {kSmall, "Q4_K", none, exact},
                                                         {kSmall, "Q4_K", none, fastest},
                                                         {kSmall, "Q8_0", none, fastest}}) {
    const Json checked = check_model(setting, trial);
    if (!checked["ok"].get<bool>()) result["ok"] = false;
    result["models"].push_back(checked);
  }
  return result;
}

}  // namespace anybit::report
