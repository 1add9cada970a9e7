#include "anybit/llm/session.hpp"

#include <algorithm>
#include <utility>

#include "anybit/core/parallel.hpp"
#include "core/file.hpp"
#include "core/mapped_file.hpp"
#include "core/text.hpp"
#include "llm/batch.hpp"
#include "llm/logits.hpp"
#include "llm/state_format.hpp"

namespace anybit::llm {
namespace {

constexpr auto kBatch = static_cast<std::size_t>(Model::kBatchTokens);

std::span<const std::int32_t> batch_at(std::span<const std::int32_t> tokens, std::size_t first,
                                       std::size_t most) {
  return tokens.subspan(first, std::min(most, tokens.size() - first));
}

}  // namespace

Session::Session(const std::shared_ptr<const Model>& model)
    : Session(model, {}, std::make_shared<KvCache>(*model)) {}

Session::Session(std::shared_ptr<const Model> model, Tokens tokens, std::shared_ptr<KvCache> cache)
    : model_(std::move(model)),
      tokens_(std::move(tokens)),
      cache_(std::move(cache)),
      runner_(std::make_unique<BatchRunner>(*model_, 1)),
      logits_(Tensor::empty(DType::f32, {model_->info().vocab_size})) {
  tokens_.reserve(static_cast<std::size_t>(model_->info().planned_positions));
}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

void Session::check(std::span<const std::int32_t> tokens, std::size_t after) const {
  check_tokens(model_->info(), tokens, after, model_->info().context_length);
}

void Session::make_room(std::span<const std::int32_t> tokens) {
  check(tokens, tokens_.size());
  cache_->reserve(std::ssize(tokens_) + std::ssize(tokens));
}

void Session::run(std::span<const std::int32_t> batch, const Tensor& logits) {
  const Piece piece{batch, tokens_.size(), static_cast<std::size_t>(logits.shape()[0])};
  runner_->run({&piece, 1}, *cache_, logits);
  // One by one, since the batch may be a part of tokens_ itself. The capacity is reserved.
  for (const std::int32_t token : batch) tokens_.push_back(token);
}

const Tensor& Session::feed(std::span<const std::int32_t> tokens, const Progress& progress) {
  make_room(tokens);
  return run_all(tokens, progress);
}

const Tensor& Session::run_all(std::span<const std::int32_t> tokens, const Progress& progress) {
  const Tensor row = logits_.reshape({1, logits_.size()});
  for (std::size_t done = 0; done < tokens.size();) {
    const auto batch = batch_at(tokens, done, kBatch);
    done += batch.size();
    run(batch, row.slice(0, done == tokens.size() ? 1 : 0));
    if (progress) progress(done, tokens.size());
  }
  return logits_;
}

Tensor Session::feed_all(std::span<const std::int32_t> tokens) {
  make_room(tokens);
  Tensor logits = Tensor::empty(DType::f32, {std::ssize(tokens), logits_.size()});
  for (std::size_t done = 0; done < tokens.size(); done += kBatch) {
    const auto batch = batch_at(tokens, done, kBatch);
    run(batch, logits.slice(static_cast<std::int64_t>(done), std::ssize(batch)));
  }
  return logits;
}

std::vector<double> Session::score(std::span<const std::int32_t> tokens, const Progress& progress) {
  // Smaller batches than usual, because here every row has logits.
  constexpr std::size_t kScoreBatch = 64;
  make_room(tokens);
  std::vector<double> scores(tokens.size() - 1);
  for (std::size_t done = 0; done < tokens.size();) {
    const auto batch = batch_at(tokens, done, kScoreBatch);
    const Tensor logits = feed_all(batch);
    const auto rows = static_cast<std::int64_t>(std::min(batch.size(), scores.size() - done));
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
  if (length > tokens_.size()) {
    throw InvalidArgument(
        concat("rewind: length is ", length, ", but the session has ", tokens_.size(), " tokens"));
  }
  tokens_.resize(length);
}

std::size_t Session::reusable_prefix(std::span<const std::int32_t> prompt) const {
  if (prompt.empty()) return 0;
  const auto ends = std::mismatch(prompt.begin(), prompt.end() - 1, tokens_.begin(), tokens_.end());
  return static_cast<std::size_t>(ends.first - prompt.begin());
}

const Tensor& Session::prefill(std::span<const std::int32_t> prompt, const Progress& progress) {
  check(prompt, 0);
  const std::size_t reused = reusable_prefix(prompt);
  rewind(reused);
  return feed(prompt.subspan(reused), progress);
}

void Session::restore(PrefixCache& prefixes, std::span<const std::int32_t> prompt) {
  check(prompt, 0);
  const std::size_t held = reusable_prefix(prompt);
  const auto take = [&](const PrefixCache::Segment& segment, std::size_t end) {
    cache_->reserve(std::ssize(prompt));
    tokens_.resize(std::max(held, segment.first));
    cache_->write(segment, tokens_.size(), end);
    tokens_.insert(tokens_.end(), prompt.data() + tokens_.size(), prompt.data() + end);
  };
  prefixes.restore(model_->info().cache_key, prompt.first(prompt.size() - 1), held, take);
}

void Session::store(PrefixCache& prefixes) const {
  cache_->store(prefixes, model_->info(), model_->info().cache_key, tokens_);
}

void Session::save(const std::filesystem::path& file) const {
  remove_abandoned(file);
  NewFile out(file, NewFile::Access::owner_only);
  out.append(bytes_of(write_state(*model_, tokens_, *cache_)));
  out.commit(NewFile::Flush::durable);
}

Session Session::resume(const std::shared_ptr<const Model>& model,
                        const std::filesystem::path& file, const Progress& progress) {
  State state = read_state(*model, MappedFile(file).bytes(), file.string());
  if (state.cache)
    return {model, std::move(state.tokens), std::make_shared<KvCache>(std::move(*state.cache))};
  Session session(model);
  if (!state.tokens.empty())
    check_tokens(model->info(), state.tokens, 0, model->info().planned_positions);
  session.cache_->reserve(std::ssize(state.tokens));
  session.run_all(state.tokens, progress);
  return session;
}

}  // namespace anybit::llm
