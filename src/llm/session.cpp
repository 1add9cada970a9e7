#include "anybit/llm/session.hpp"

#include <algorithm>
#include <utility>

#include "anybit/core/parallel.hpp"
#include "core/file.hpp"
#include "core/mapped_file.hpp"
#include "core/text.hpp"
#include "llm/batch.hpp"
#include "llm/engine/speculator.hpp"
#include "llm/logits.hpp"
#include "llm/state_format.hpp"

namespace anybit::llm {
namespace {

constexpr auto kBatch = static_cast<std::size_t>(Model::kBatchTokens);

/// So many tokens or fewer are a step of a generation, and not a prompt.
constexpr std::size_t kMostInStep = 1 + Speculator::kMostGuesses;

std::span<const std::int32_t> batch_at(std::span<const std::int32_t> tokens, std::size_t first,
                                       std::size_t most) {
  return tokens.subspan(first, std::min(most, tokens.size() - first));
}

}  // namespace

struct Session::Runner {
  explicit Runner(const Model& model)
      : batches(model, 1), trail(Trail::make(model.info(), batches.cells())) {
    expect_generator(model);
  }

  BatchRunner batches;
  std::unique_ptr<Trail> trail;
};

Session::Session(const std::shared_ptr<const Model>& model)
    : Session(model, {}, std::make_shared<KvCache>(*model)) {}

Session::Session(std::shared_ptr<const Model> model, Tokens tokens, std::shared_ptr<KvCache> cache)
    : model_(std::move(model)),
      tokens_(std::move(tokens)),
      cache_(std::move(cache)),
      runner_(std::make_unique<Runner>(*model_)),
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

void Session::catch_up(std::size_t coming, bool is_prompt, const Progress& progress) {
  Trail* trail = runner_->trail.get();
  if (trail == nullptr) return;
  if (is_prompt) trail->expect_prompt(tokens_.size(), tokens_.size() + coming);
  const Tensor no_logits = logits_.reshape({1, logits_.size()}).slice(0, 0);
  while (trail->reach() < tokens_.size()) {
    const Piece piece{.tokens = batch_at(tokens_, trail->reach(), kBatch),
                      .start = trail->reach(),
                      .trail = trail};
    runner_->batches.run({&piece, 1}, *cache_, no_logits);
    if (progress) progress(0, coming);
  }
}

void Session::run(std::span<const std::int32_t> batch, const Tensor& logits, std::size_t guesses) {
  const Piece piece{.tokens = batch,
                    .start = tokens_.size(),
                    .wanted = static_cast<std::size_t>(logits.shape()[0]),
                    .trail = runner_->trail.get(),
                    .guesses = guesses};
  runner_->batches.run({&piece, 1}, *cache_, logits);
  // One by one, since the batch may be a part of tokens_ itself. The capacity is reserved.
  for (const std::int32_t token : batch) tokens_.push_back(token);
}

const Tensor& Session::feed(std::span<const std::int32_t> tokens, const Progress& progress) {
  make_room(tokens);
  catch_up(tokens.size(), tokens.size() > kMostInStep, progress);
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
  const bool is_step = tokens.size() <= kMostInStep;
  catch_up(tokens.size(), !is_step, {});
  Tensor logits = Tensor::empty(DType::f32, {std::ssize(tokens), logits_.size()});
  for (std::size_t done = 0; done < tokens.size(); done += kBatch) {
    const auto batch = batch_at(tokens, done, kBatch);
    run(batch, logits.slice(static_cast<std::int64_t>(done), std::ssize(batch)),
        is_step ? batch.size() - 1 : 0);
  }
  return logits;
}

std::vector<double> Session::score(std::span<const std::int32_t> tokens, const Progress& progress,
                                   const std::function<void(const Tensor&)>& look) {
  // Smaller batches than usual, because here every row has logits.
  constexpr std::size_t kScoreBatch = 64;
  make_room(tokens);
  std::vector<double> scores(tokens.size() - 1);
  for (std::size_t done = 0; done < tokens.size();) {
    const auto batch = batch_at(tokens, done, kScoreBatch);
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
  if (length > tokens_.size()) {
    throw InvalidArgument(
        concat("rewind: length is ", length, ", but the session has ", tokens_.size(), " tokens"));
  }
  tokens_.resize(length);
  if (runner_->trail) runner_->trail->back_to(length);
}

std::size_t Session::common_prefix(std::span<const std::int32_t> prompt) const {
  if (prompt.empty()) return 0;
  const auto ends = std::mismatch(prompt.begin(), prompt.end() - 1, tokens_.begin(), tokens_.end());
  return static_cast<std::size_t>(ends.first - prompt.begin());
}

std::size_t Session::reusable_prefix(std::span<const std::int32_t> prompt) const {
  const std::size_t common = common_prefix(prompt);
  return runner_->trail ? runner_->trail->reach(common) : common;
}

const Tensor& Session::prefill(std::span<const std::int32_t> prompt, const Progress& progress) {
  check(prompt, 0);
  rewind(common_prefix(prompt));
  const auto rest = prompt.subspan(tokens_.size());
  make_room(rest);
  catch_up(rest.size(), true, progress);
  return run_all(rest, progress);
}

void Session::restore(PrefixCache& prefixes, std::span<const std::int32_t> prompt) {
  check(prompt, 0);
  const CacheKey& key = model_->info().cache_key;
  const std::size_t held = common_prefix(prompt);
  const auto take = [&](const PrefixCache::Segment& segment, std::size_t end) {
    cache_->reserve(std::ssize(prompt));
    rewind(std::max(held, segment.first));
    cache_->write(segment, tokens_.size(), end);
    tokens_.insert(tokens_.end(), prompt.data() + tokens_.size(), prompt.data() + end);
  };
  const std::size_t found = prefixes.restore(key, prompt.first(prompt.size() - 1), held, take);
  if (!runner_->trail) return;
  runner_->trail->back_to(found);
  runner_->trail->restore(prefixes, key, prompt.first(found));
}

// The keys and values go last, and so stay longest: without them, no checkpoint is of use.
void Session::store(PrefixCache& prefixes) const {
  const CacheKey& key = model_->info().cache_key;
  if (runner_->trail) runner_->trail->store(prefixes, key, tokens_);
  cache_->store(prefixes, key, tokens_);
}

void Session::save(const std::filesystem::path& file) const {
  remove_abandoned(file);
  NewFile out(file, NewFile::Access::owner_only);
  const auto trail = runner_->trail ? runner_->trail->save() : std::vector<std::byte>();
  out.append(bytes_of(write_state(*model_, tokens_, *cache_, trail)));
  out.commit(NewFile::Flush::durable);
}

Session Session::resume(const std::shared_ptr<const Model>& model,
                        const std::filesystem::path& file, const Progress& progress) {
  const MappedFile mapped(file);
  State state = read_state(*model, mapped.bytes(), file.string());
  mapped.check_unchanged();
  if (state.cache) {
    Session session(model, std::move(state.tokens),
                    std::make_shared<KvCache>(std::move(*state.cache)));
    Trail* trail = session.runner_->trail.get();
    if (trail != nullptr && !trail->load(state.trail, session.tokens_.size()))
      throw FormatError(concat(file.string(), " has checkpoints that do not suit the model"));
    return session;
  }
  Session session(model);
  if (!state.tokens.empty())
    check_tokens(model->info(), state.tokens, 0, model->info().planned_positions);
  session.cache_->reserve(std::ssize(state.tokens));
  session.catch_up(state.tokens.size(), true, {});
  session.run_all(state.tokens, progress);
  return session;
}

}  // namespace anybit::llm
