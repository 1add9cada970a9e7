// The contract of `run_with_cache`, `export_state` and `import_state` for the op `next_token`.
#include <algorithm>
#include <random>
#include <utility>

#include "anybit/runtime/conformance.hpp"
#include "core/text.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit {
namespace {

using conformance::Failure;

void require(bool holds, const char* otherwise) {
  if (!holds) throw Failure{otherwise};
}

const Tensor& logits_of(const BackendRunResult& result) {
  const Tensor* logits =
      result.outputs.size() == 1 ? std::get_if<Tensor>(result.outputs.data()) : nullptr;
  if (logits == nullptr || logits->dtype() != DType::f32 || logits->size() == 0)
    throw Failure{"gave no logits"};
  return *logits;
}

BackendState state_of(const std::optional<BackendState>& state, std::size_t length) {
  if (!state || std::cmp_not_equal(state->prefix_len, length))
    throw Failure{"gave no state that covers the prompt"};
  return *state;
}

class TokenChecks {
 public:
  TokenChecks(Backend& backend, const ConformanceOptions& options)
      : backend_(backend), random_(options.seed) {
    vocab_size_ = static_cast<std::uint64_t>(logits_of(run({0})).size());
    prompt_ = extended({}, std::max<std::size_t>(options.prompt_tokens, 2));
  }

  std::size_t length() const { return prompt_.size(); }

  void cold_runs_agree() {
    const BackendRunResult result = run(prompt_);
    require(result.reused_prefix_len == 0 && !result.used_cached_state &&
                std::cmp_equal(result.compute_steps, length()),
            "counts reused tokens in a cold run");
    expect_as_cold(result, prompt_);
  }

  /// Twice, since using a state must not change it.
  void continues_after(std::size_t covered) {
    const BackendState state = state_of(run(first(covered)).state, covered);
    expect_continues(state, covered, extended(first(covered), length()));
    expect_continues(state, covered, prompt_);
  }

  void uses_part_of_a_state(std::size_t covered) {
    const BackendState state = state_of(run(prompt_).state, length());
    expect_continues(state, covered, extended(first(covered), length()));
    expect_continues(state, length(), prompt_);
  }

  void refuses_a_foreign_state() {
    BackendState state = state_of(run(first(1)).state, 1);
    state.key += "?";
    try {
      run(prompt_, state, length() - 1);
    } catch (const InvalidArgument&) {
      return;
    }
    throw Failure{"took a state with another key"};
  }

  void exports_and_imports(std::size_t covered) {
    const Bytes bytes = backend_.export_state(state_of(run(first(covered)).state, covered));
    const BackendState imported = state_of(backend_.import_state(bytes), covered);
    require(backend_.export_state(imported) == bytes, "exports other bytes than it imported");
    expect_continues(imported, covered, prompt_);
  }

  void refuses_damaged_bytes() {
    const Bytes bytes = backend_.export_state(state_of(run(prompt_).state, length()));
    require(!bytes.empty(), "exported nothing");
    for (const std::size_t place : {std::size_t{0}, bytes.size() / 2, bytes.size() - 1}) {
      Bytes damaged = bytes;
      damaged[place] ^= 4;
      require(!backend_.import_state(damaged), "imported bytes with a flipped bit");
      damaged.resize(place);
      require(!backend_.import_state(damaged), "imported bytes that were cut off");
    }
  }

 private:
  using Bytes = std::vector<std::uint8_t>;

  Tokens first(std::size_t count) const { return {prompt_.data(), prompt_.data() + count}; }
  Tokens extended(Tokens tokens, std::size_t count) {
    while (tokens.size() < count) tokens.push_back(static_cast<int>(random_() % vocab_size_));
    return tokens;
  }

  BackendRunResult run(const Tokens& prompt, const std::optional<BackendState>& state = {},
                       std::optional<std::size_t> remaining = {}) {
    return backend_.run_with_cache(ir::Node(ops::NextToken{}), {prompt}, state,
                                   static_cast<std::int32_t>(remaining.value_or(prompt.size())));
  }

  void expect_as_cold(const BackendRunResult& result, const Tokens& prompt) {
    const Tensor& got = logits_of(result);
    const Tensor cold = logits_of(run(prompt));
    require(std::equal(got.raw(), got.raw() + got.bytes(), cold.raw(), cold.raw() + cold.bytes()),
            "gave other logits than a cold run");
  }

  /// A backend may compute the last token again, to have logits.
  void expect_continues(const BackendState& state, std::size_t covered, const Tokens& prompt) {
    const BackendRunResult result = run(prompt, state, prompt.size() - covered);
    const auto reused = static_cast<std::size_t>(result.reused_prefix_len);
    require(reused == covered || (reused + 1 == covered && covered == prompt.size()),
            "did not reuse the prefix");
    require(
        result.used_cached_state && std::cmp_equal(result.compute_steps, prompt.size() - reused),
        "miscounts the tokens that it computed");
    state_of(result.state, prompt.size());
    expect_as_cold(result, prompt);
  }

  Backend& backend_;
  std::mt19937_64 random_;
  std::uint64_t vocab_size_ = 0;
  Tokens prompt_;
};

}  // namespace

OpConformance check_token_conformance(Backend& backend, const ConformanceOptions& options) {
  OpConformance report{std::string(ops::NextToken::name)};
  const auto check = [&](bool declared, const std::string& what, const auto& body) {
    if (!declared) return static_cast<void>(++report.unsupported);
    try {
      TokenChecks checks(backend, options);
      body(checks);
      ++report.passed;
    } catch (const Failure& failure) {
      report.failures.push_back(concat("next_token, ", what, ": ", failure.reason));
    } catch (const std::exception& error) {
      report.failures.push_back(concat("next_token, ", what, ": threw: ", error.what()));
    }
  };
  const BackendCapabilities can = backend.capabilities();
  check(can.token, "cold", [](TokenChecks& c) { c.cold_runs_agree(); });
  for (const std::size_t prefix : {1U, 31U, 32U, 33U}) {
    const auto n = [=](const TokenChecks& c) { return std::min(prefix, c.length() - 1); };
    check(can.cache, concat("after ", prefix), [&](TokenChecks& c) { c.continues_after(n(c)); });
    check(can.cache, concat(prefix, " of a longer state"),
          [&](TokenChecks& c) { c.uses_part_of_a_state(n(c)); });
    check(can.portable_state, concat("exporting ", prefix),
          [&](TokenChecks& c) { c.exports_and_imports(n(c)); });
  }
  check(can.cache, "a foreign state", [](TokenChecks& c) { c.refuses_a_foreign_state(); });
  check(can.portable_state, "damaged bytes", [](TokenChecks& c) { c.refuses_damaged_bytes(); });
  return report;
}

}  // namespace anybit
