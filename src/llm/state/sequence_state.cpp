#include "llm/state/sequence_state.hpp"

#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// To compute so many tokens again takes too little time to keep a checkpoint for it.
constexpr std::size_t kShortWay = 64;
/// More than a chat template writes to open an answer, which the next turn may leave out.
constexpr std::size_t kOpeningTokens = 8;
/// How far a window can go back from a prompt's end.
constexpr std::size_t kWindowDepth = 512;

}  // namespace

SequenceState::SequenceState(StatePool& pool, const std::string& adapter,
                             const std::optional<std::string>& scope)
    : pool_(pool),
      key_(pool.info.cache_key),
      weights_(pool.info.weights),
      pages_(pool.pages),
      window_(pool.windows, static_cast<std::size_t>(pool.info.window)),
      recurrent_(pool) {
  if (!adapter.empty()) {
    const auto found = pool.info.adapters.find(adapter);
    if (found == pool.info.adapters.end())
      throw InvalidArgument(concat("the model was loaded with no adapter named ", adapter));
    adapter_ = static_cast<std::int32_t>(std::distance(pool.info.adapters.begin(), found)) + 1;
    key_ = found->second;
    weights_ = pool.info.adapter_weights.at(adapter);
  }
  if (scope) {
    key_ = {key_.digest.then(Digest::of("scope " + *scope)), key_.bytes_per_token,
            key_.label + ", in a scope", kPageTokens};
  }
  // A checkpoint is of use to others only where the pages and the window that go with it end.
  if (scope || pool.shares || has_both_checkpoints()) landmarks_.step = kPageTokens;
}

SequenceState::SequenceState(StatePool& pool, const SequenceState& followed) : SequenceState(pool) {
  key_.digest = key_.digest.then(followed.key_.digest);
  key_.step = followed.key_.step;
}

std::size_t SequenceState::reach(std::size_t length) const {
  length = std::min(length, computed_);
  // Each kind may have to go back further than the other, until they meet.
  for (std::size_t before = SIZE_MAX; length != before;) {
    before = length;
    if (pool_.recurrent.is_used()) length = recurrent_.reach(length);
    if (pool_.windows.is_used())
      length = window_.last_whole(0, length, [&](std::size_t page) { return window_.has(page); });
  }
  return length;
}

std::size_t SequenceState::common_prefix(TokenSpan text) const {
  return static_cast<std::size_t>(std::ranges::mismatch(text, tokens_).in1 - text.begin());
}

std::size_t SequenceState::bytes_beside_pages(std::size_t length) const {
  const std::size_t kept = 2 * (static_cast<std::size_t>(pool_.info.window) + kPageTokens);
  return pages_for(std::min(length, kept + kWindowDepth)) * pool_.windows.slot_bytes() +
         pool_.recurrent.slot_bytes();
}

void SequenceState::rewind(std::size_t length) noexcept {
  computed_ = reach(length);
  recurrent_.rewind(computed_);
  window_.truncate(computed_);
  tokens_.resize(std::min(length, tokens_.size()));
  pages_.truncate(tokens_.size());
  names_.resize(std::min(names_.size(), tokens_.size() / kPageTokens));
  shared_pages_ = std::min(shared_pages_, computed_ / kPageTokens);
}

void SequenceState::expect_prompt(std::size_t end) {
  const std::size_t step = landmarks_.step;
  landmarks_.near_end = std::max((end - std::min(end, kOpeningTokens)) / step * step, computed_);
  for (std::size_t& fork : landmarks_.forks) fork = fork > computed_ && fork < end ? fork : 0;
  if (tokens_.size() > computed_ + kShortWay) expect_fork(tokens_.size());
}

void SequenceState::expect_fork(std::size_t position) {
  position -= position % landmarks_.step;
  auto* unused = std::ranges::find(landmarks_.forks, 0);
  if (!landmarks_.is_fork(position) && unused != landmarks_.forks.end()) *unused = position;
}

/// Only whole pages are stored, so each stretch that stays has the window of a page's start.
void SequenceState::forget_old_window_pages() {
  for (std::size_t page = 0; page < window_.first_seen(computed_); ++page) {
    if (!window_.has(page)) continue;
    const auto serves = [&](std::size_t first, std::size_t last) {
      return page >= window_.first_seen(first - first % kPageTokens) && page < pages_for(last);
    };
    const auto serves_one = [&](std::size_t position) { return serves(position, position); };
    const std::size_t near_end = landmarks_.near_end;
    if (!serves_one(computed_) && !serves(near_end - std::min(near_end, kWindowDepth), near_end) &&
        std::ranges::none_of(landmarks_.forks, serves_one) &&
        std::ranges::none_of(recurrent_.all(), serves_one, &RecurrentStates::State::position))
      window_.set(page, {});
  }
}

void SequenceState::reserve(std::size_t end) {
  pages_.make_writable(computed_, end);
  if (pool_.recurrent.is_used()) recurrent_.reserve();
  if (!pool_.windows.is_used()) return;
  forget_old_window_pages();
  const auto rows = static_cast<std::size_t>(pool_.info.batch_tokens);
  window_.make_writable(computed_, std::min(end, computed_ + rows));
}

void SequenceState::begin(std::size_t count, std::size_t drafts, const Places& places) {
  reserve(computed_ + count);
  if (pool_.recurrent.is_used()) recurrent_.begin(landmarks_, drafts, places.from, places.to);
}

void SequenceState::list_pages(std::size_t end, const Places& places) const {
  pages_.list(places.pages, end);
  if (pool_.windows.is_used()) window_.list(places.window_pages, end);
}

void SequenceState::commit(TokenSpan tokens) {
  // One by one, since they may be a part of tokens_ itself.
  for (std::size_t i = tokens_.size() - computed_; i < tokens.size(); ++i)
    tokens_.push_back(tokens[i]);
  computed_ += tokens.size();
  if (pool_.recurrent.is_used()) recurrent_.commit(landmarks_);
}

}  // namespace anybit::llm
