// How a sequence finds what has been computed before: in its pool, by the names of slots, or in
// the prefix cache.
#include "llm/state/sequence_state.hpp"

namespace anybit::llm {

Digest SequenceState::name_of(std::size_t page, TokenSpan text) {
  const auto next_name = [&] {
    const TokenSpan own = text.subspan(names_.size() * kPageTokens, kPageTokens);
    return (names_.empty() ? key_.digest : names_.back()).then(Digest::of(std::as_bytes(own)));
  };
  while (names_.size() < std::min(page + 1, tokens_.size() / kPageTokens))
    names_.push_back(next_name());
  return page < names_.size() ? names_[page] : next_name();
}

void SequenceState::share(bool ended) {
  if (!pool_.shares) return;
  for (; shared_pages_ < computed_ / kPageTokens; ++shared_pages_) {
    const Digest name = name_of(shared_pages_, tokens_);
    pages_.share(shared_pages_, name);
    window_.share(shared_pages_, name);
  }
  for (RecurrentStates::State& state : recurrent_.all()) {
    if (state.position % kPageTokens == 0 && (state.lasting || ended))
      pool_.recurrent.share(state.slot, name_of(state.position / kPageTokens - 1, tokens_));
  }
}

void SequenceState::restore(TokenSpan text, PrefixCache* cache) {
  rewind(common_prefix(text));
  restore_pages(text, cache);
  restore_checkpoint(cache);
}

void SequenceState::restore_pages(TokenSpan text, PrefixCache* cache) {
  const auto extend_to = [&](std::size_t end) {
    tokens_.insert(tokens_.end(), text.data() + tokens_.size(), text.data() + end);
  };
  for (std::size_t page = tokens_.size() / kPageTokens;
       pool_.shares && page < text.size() / kPageTokens; ++page) {
    Slot found = pool_.pages.find(name_of(page, text));
    if (!found) break;
    pages_.set(page, std::move(found));
    extend_to((page + 1) * kPageTokens);
  }
  const auto take = [&](const PrefixCache::Segment& segment, std::size_t end) {
    pages_.make_writable(tokens_.size(), text.size());
    pages_.write(segment, tokens_.size(), end);
    extend_to(end);
  };
  if (cache != nullptr) cache->restore(key_, text, tokens_.size(), take);
}

CacheKey SequenceState::key_of_checkpoints(const SlotPool& pool) const {
  const bool is_second = has_both_checkpoints() && &pool == &pool_.recurrent;
  const std::string what = is_second ? "recurrent checkpoints" : "checkpoints";
  return {key_.digest.then(Digest::of(what)), pool.slot_bytes(), key_.label + ", " + what};
}

/// Goes on to the last position within its tokens for which every kind of state can be found.
void SequenceState::restore_checkpoint(PrefixCache* cache) {
  const CacheKey window_key = key_of_checkpoints(pool_.windows);
  const CacheKey recurrent_key = key_of_checkpoints(pool_.recurrent);
  const auto find = [&](SlotPool& pool, const CacheKey& key, std::size_t end) {
    const bool may_be_named = pool_.shares && end % kPageTokens == 0;
    Slot slot = may_be_named ? pool.find(name_of(end / kPageTokens - 1, tokens_)) : Slot();
    if (slot || cache == nullptr) return slot;
    const Tensor stored = cache->find_whole(key, TokenSpan(tokens_).first(end));
    if (stored.defined()) pool.write(slot = pool.take(), {stored.raw(), stored.bytes()});
    return slot;
  };
  const auto find_page = [&](std::size_t page) {
    const std::size_t end = (page + 1) * kPageTokens;
    if (end <= computed_ && window_.has(page)) return true;
    Slot slot = find(pool_.windows, window_key, end);
    if (!slot) return false;
    window_.set(page, std::move(slot));
    return true;
  };

  const std::size_t step = has_both_checkpoints() || cache == nullptr ? kPageTokens : key_.step;
  std::size_t best = tokens_.size();
  try {
    for (std::size_t before = 0; best > computed_ && best != before;) {
      before = best;
      if (pool_.recurrent.is_used()) {
        recurrent_.rewind(best);
        // Each position that is tried would otherwise be computed, which takes far longer.
        for (std::size_t at = best - best % step; at > recurrent_.reach(); at -= step) {
          if (Slot slot = find(pool_.recurrent, recurrent_key, at))
            recurrent_.append(at, std::move(slot));
        }
        best = recurrent_.reach();
      }
      if (pool_.windows.is_used())
        best = window_.last_whole(computed_, best - best % kPageTokens, find_page);
    }
    // Its own last page of the window was never filled.
    const std::size_t last = computed_ / kPageTokens;
    if (best > computed_ && window_.has(last) && !find_page(last)) window_.set(last, {});
  } catch (const OutOfMemory&) {  // The next pass will say so, if it lacks memory too.
    best = computed_;
  }
  computed_ = best;
  rewind(tokens_.size());
}

void SequenceState::for_each_checkpoint(
    FunctionRef<void(const SlotPool&, std::size_t, const Slot&)> visit) const {
  for (std::size_t page = 0; page < computed_ / kPageTokens; ++page) {
    if (window_.has(page)) visit(pool_.windows, (page + 1) * kPageTokens, window_[page]);
  }
  for (const RecurrentStates::State& state : recurrent_.all()) {
    if (recurrent_.is_kept(state, landmarks_.step))
      visit(pool_.recurrent, state.position, state.slot);
  }
}

// The pages go last, and so stay longest: without them, no checkpoint is of use.
void SequenceState::store(PrefixCache& cache) const {
  for_each_checkpoint([&](const SlotPool& pool, std::size_t position, const Slot& slot) {
    cache.store_whole(key_of_checkpoints(pool), TokenSpan(tokens_).first(position),
                      [&](std::span<std::byte> bytes) { pool.read(slot, bytes); });
  });
  cache.store(key_, tokens_, [&](const PrefixCache::Segment& segment) { pages_.read(segment); });
}

}  // namespace anybit::llm
