#include "anybit/llm/session.hpp"

#include <algorithm>
#include <utility>

#include "anybit/core/parallel.hpp"
#include "core/file.hpp"
#include "core/mapped_file.hpp"
#include "core/text.hpp"
#include "llm/engine/speculator.hpp"
#include "llm/logits.hpp"
#include "llm/session_parts.hpp"
#include "llm/state/saved_state.hpp"

namespace anybit::llm {
namespace {

/// So many tokens or fewer are a step of a generation, and not a prompt.
constexpr std::size_t kMostInStep = 1 + Speculator::kMostDrafts;

TokenSpan without_last(TokenSpan prompt) {
  return prompt.first(prompt.size() - (prompt.empty() ? 0 : 1));
}

}  // namespace

Session::Session(const std::shared_ptr<const Model>& model, const std::string& adapter)
    : parts_(std::make_unique<Parts>(model, adapter)) {}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

const Model& Session::model() const { return *parts_->model; }
const std::string& Session::adapter() const { return parts_->adapter; }
const Tokens& Session::tokens() const { return parts_->state.tokens(); }

void Session::check(TokenSpan tokens, std::size_t after) const {
  check_tokens(model().info(), tokens, after, model().info().context_length);
}

const Tensor& Session::feed(TokenSpan tokens, const Progress& progress) {
  auto& [model, adapter, pool, runner, state, logits] = *parts_;
  check(tokens, state.tokens().size());
  if (tokens.size() > kMostInStep) state.expect_prompt(state.tokens().size() + tokens.size());
  runner.feed(state, tokens, logits.reshape({1, logits.size()}), progress);
  return logits;
}

Tensor Session::feed_all(TokenSpan tokens) {
  auto& [model, adapter, pool, runner, state, logits] = *parts_;
  check(tokens, state.tokens().size());
  const bool is_step = tokens.size() <= kMostInStep;
  if (!is_step) state.expect_prompt(state.tokens().size() + tokens.size());
  Tensor all = Tensor::empty(DType::f32, {std::ssize(tokens), logits.size()});
  runner.feed(state, tokens, all, {}, is_step ? tokens.size() - 1 : 0);
  return all;
}

std::vector<double> Session::score(TokenSpan tokens, const Progress& progress,
                                   const std::function<void(const Tensor&)>& look) {
  // Smaller batches than usual, because here every row has logits.
  constexpr std::size_t kScoreBatch = 64;
  check(tokens, this->tokens().size());
  parts_->state.reserve(this->tokens().size() + tokens.size());
  std::vector<double> scores(tokens.size() - 1);
  for (std::size_t done = 0; done < tokens.size();) {
    const auto batch = tokens.subspan(done, std::min(kScoreBatch, tokens.size() - done));
    const Tensor logits = feed_all(batch);
    const auto rows = static_cast<std::int64_t>(std::min(batch.size(), scores.size() - done));
    if (look && rows > 0) look(logits.slice(0, rows));
    parallel_for(rows, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) {
        const std::size_t index = done + static_cast<std::size_t>(row);
        scores[index] =
            score_token(logits.slice(row, 1).span<float>(), tokens[index + 1], 0).logprob;
      }
    });
    done += batch.size();
    if (progress) progress(done, tokens.size());
  }
  return scores;
}

void Session::rewind(std::size_t length) {
  if (length > tokens().size()) {
    throw InvalidArgument(
        concat("rewind: length is ", length, ", but the session has ", tokens().size(), " tokens"));
  }
  parts_->state.rewind(length);
}

std::size_t Session::reusable_prefix(TokenSpan prompt) const {
  return parts_->state.reach(parts_->state.common_prefix(without_last(prompt)));
}

const Tensor& Session::prefill(TokenSpan prompt, const Progress& progress) {
  auto& [model, adapter, pool, runner, state, logits] = *parts_;
  check(prompt, 0);
  state.rewind(state.common_prefix(without_last(prompt)));
  state.expect_prompt(prompt.size());
  runner.feed(state, prompt.subspan(state.tokens().size()), logits.reshape({1, logits.size()}),
              progress);
  return logits;
}

void Session::restore(PrefixCache& prefixes, TokenSpan prompt) {
  check(prompt, 0);
  parts_->state.restore(without_last(prompt), &prefixes);
}

void Session::store(PrefixCache& prefixes) const { parts_->state.store(prefixes); }

void Session::save(const std::filesystem::path& file) const {
  remove_abandoned(file);
  NewFile out(file, NewFile::Access::owner_only);
  out.append(bytes_of(parts_->state.save()));
  out.commit(NewFile::Flush::durable);
}

Session Session::resume(const std::shared_ptr<const Model>& model,
                        const std::filesystem::path& file, const Progress& progress) {
  const MappedFile mapped(file);
  const SavedState saved(mapped.bytes(), file.string());
  std::string adapter;
  for (const auto& [name, weights] : model->info().adapter_weights) {
    if (adapter.empty() && weights == saved.weights) adapter = name;
  }
  Session session(model, adapter);
  Parts& parts = session.parts();
  const bool is_loaded = parts.state.load(saved);
  mapped.check_unchanged();
  if (is_loaded || saved.tokens.empty()) return session;
  if (std::ranges::any_of(saved.tokens, is_media))
    throw InvalidArgument(concat(file.string(),
                                 " holds a picture, which cannot be computed again; load the model "
                                 "with the options that it was saved with"));
  check_tokens(model->info(), saved.tokens, 0, model->info().planned_positions);
  parts.state.expect_prompt(saved.tokens.size());
  parts.runner.feed(parts.state, saved.tokens, parts.logits.reshape({1, parts.logits.size()}),
                    progress);
  return session;
}

}  // namespace anybit::llm
