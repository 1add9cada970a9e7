#include "anybit/runtime/prefix_cache.hpp"

#include <tuple>
#include <utility>

#include "core/child_safe_mutex.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "runtime/cache/tier.hpp"

namespace anybit {
namespace {

using cache::Notes;
using cache::Stored;
using cache::Tier;
using TokenSpan = std::span<const std::int32_t>;

/// The name of the segment that starts at position `first`.
Digest id_at(const CacheKey& key, TokenSpan tokens, std::size_t first) {
  return key.digest.then(Digest::of(bytes_of(tokens.first(first + key.step))));
}

TokenSpan whole_steps(const CacheKey& key, TokenSpan tokens) {
  return tokens.first(tokens.size() / key.step * key.step);
}

void note_failed_write(Notes& notes, const Error& error) {
  notes.add(concat("cannot cache prompts: ", error.what()));
}

/// The segments of one tier that hold a prefix of some tokens.
struct Chain {
  struct Link {
    Stored stored;
    /// The positions that match.
    std::size_t first, end;
  };

  Tier* tier;
  std::vector<Link> links;

  std::size_t length() const { return links.empty() ? 0 : links.back().end; }

  std::vector<Digest> ids() const {
    std::vector<Digest> result;
    result.reserve(links.size());
    for (const Link& link : links) result.push_back(link.stored.id);
    return result;
  }
};

/// Runs `read`. If the segment turns out to be damaged, it is removed, with a note.
template <class Read>
auto unless_damaged(Tier& tier, const Digest& id, Notes& notes, const Read& read)
    -> decltype(read()) {
  try {
    return read();
  } catch (const FormatError& error) {
    notes.add(concat("ignored a damaged cache file: ", error.what()));
    tier.remove(id);
  } catch (const Error& error) {
    notes.add(concat("did not use the cache: ", error.what()));
  }
  return {};
}

Chain walk(Tier& tier, const CacheKey& key, TokenSpan tokens, Notes& notes) {
  Chain chain{&tier};
  for (std::size_t first = 0; first < tokens.size(); first = chain.length()) {
    const Digest id = id_at(key, tokens, first);
    std::optional<Stored> stored =
        unless_damaged(tier, id, notes, [&] { return tier.find(key, id); });
    if (!stored) break;
    const TokenSpan rest = tokens.subspan(first);
    const auto differs =
        std::mismatch(rest.begin(), rest.end(), stored->tokens.begin(), stored->tokens.end()).first;
    const std::size_t matched = whole_steps(key, {rest.begin(), differs}).size();
    if (matched == 0) break;
    chain.links.push_back({std::move(*stored), first, first + matched});
  }
  return chain;
}

void extend(const Chain& chain, const CacheKey& key, TokenSpan tokens,
            FunctionRef<void(const PrefixCache::Segment&)> fill) {
  Tier& tier = *chain.tier;
  std::size_t kept = 0;
  for (const Chain::Link& link : chain.links) kept += tier.cost(key, link.stored.tokens.size());
  // As much as fits beside what it continues.
  std::vector<std::size_t> counts;
  std::size_t room = 0;
  for (std::size_t first = chain.length(); first < tokens.size(); first += counts.back()) {
    std::size_t count = std::min(cache::kSegmentTokens, tokens.size() - first);
    while (count > 0 && kept + room + tier.cost(key, count) > tier.budget()) count -= key.step;
    if (count == 0) break;
    room += tier.cost(key, counts.emplace_back(count));
  }

  std::vector<Digest> ids = chain.ids();
  tier.touch(ids);
  if (counts.empty()) return;
  tier.trim(room);
  std::size_t first = chain.length();
  for (const std::size_t count : counts) {
    const Tensor state =
        Tensor::empty(DType::u8, {static_cast<std::int64_t>(count * key.bytes_per_token)});
    fill({first, count, {state.raw(), state.bytes()}});
    tier.put(key, ids.emplace_back(id_at(key, tokens, first)), tokens.subspan(first, count), state);
    first += count;
  }
  tier.touch(ids);
  tier.trim(0);  // Other processes may have written meanwhile.
}

}  // namespace

/// The tiers, fastest first, and the lock that covers them.
class cache::Tiers {
 public:
  struct Contents {
    std::vector<std::unique_ptr<Tier>> tiers;
    Notes notes;
  };

  struct Locked {
    std::unique_lock<ChildSafeMutex> lock;
    Contents* contents;
    Contents* operator->() const { return contents; }
  };

  explicit Tiers(PrefixCacheOptions options) : options_(std::move(options)) {
    std::error_code ignored;
    if (!options_.folder.empty())
      options_.folder = std::filesystem::absolute(options_.folder, ignored);
  }

  Locked lock() {
    std::unique_lock held(mutex_);
    // They may be half changed, so they are not even destroyed. What is on disk is found again.
    if (mutex_.take_interrupted()) std::ignore = contents_.release();
    if (!contents_) {
      Contents fresh;
      if (options_.memory_bytes != 0)
        fresh.tiers.push_back(make_memory_tier(options_.memory_bytes));
      if (!options_.folder.empty())
        fresh.tiers.push_back(make_disk_tier(options_.folder, options_.disk_bytes));
      contents_ = std::make_unique<Contents>(std::move(fresh));
    }
    return {std::move(held), contents_.get()};
  }

 private:
  PrefixCacheOptions options_;
  ChildSafeMutex mutex_;
  std::unique_ptr<Contents> contents_;
};

PrefixCache::PrefixCache(const PrefixCacheOptions& options)
    : tiers_(std::make_unique<cache::Tiers>(options)) {}

PrefixCache::~PrefixCache() = default;

std::size_t PrefixCache::restore(const CacheKey& key, TokenSpan tokens, std::size_t held,
                                 FunctionRef<void(const Segment&, std::size_t)> take) {
  tokens = whole_steps(key, tokens);
  const auto locked = tiers_->lock();
  for (const std::unique_ptr<Tier>& tier : locked->tiers) {
    if (held >= tokens.size()) break;
    const Chain chain = walk(*tier, key, tokens, locked->notes);
    for (const Chain::Link& link : chain.links) {
      if (link.end <= held) continue;
      const Tensor state = unless_damaged(*tier, link.stored.id, locked->notes, link.stored.read);
      if (!state.defined()) break;
      take({link.first, link.stored.tokens.size(), {state.raw(), state.bytes()}}, link.end);
      held = link.end;
    }
    tier->touch(chain.ids());
  }
  return held;
}

void PrefixCache::store(const CacheKey& key, TokenSpan tokens,
                        FunctionRef<void(const Segment&)> fill) {
  tokens = whole_steps(key, tokens);
  const auto locked = tiers_->lock();
  for (const std::unique_ptr<Tier>& tier : locked->tiers) {
    try {
      extend(walk(*tier, key, tokens, locked->notes), key, tokens, fill);
    } catch (const Error& error) {
      note_failed_write(locked->notes, error);
    }
  }
}

// Such a state is a segment of just the last token.
Tensor PrefixCache::find_whole(const CacheKey& key, TokenSpan tokens) {
  const Digest id = id_at(key, tokens, tokens.size() - 1);
  const auto locked = tiers_->lock();
  for (const std::unique_ptr<Tier>& tier : locked->tiers) {
    Tensor state = unless_damaged(*tier, id, locked->notes, [&] {
      const std::optional<Stored> stored = tier->find(key, id);
      return stored ? stored->read() : Tensor();
    });
    if (!state.defined()) continue;
    tier->touch({&id, 1});
    return state;
  }
  return {};
}

void PrefixCache::store_whole(const CacheKey& key, TokenSpan tokens,
                              FunctionRef<void(std::span<std::byte>)> fill) {
  const Digest id = id_at(key, tokens, tokens.size() - 1);
  const auto locked = tiers_->lock();
  for (const std::unique_ptr<Tier>& tier : locked->tiers) {
    try {
      if (tier->cost(key, 1) > tier->budget()) continue;
      if (!unless_damaged(*tier, id, locked->notes, [&] { return tier->find(key, id); })) {
        tier->trim(tier->cost(key, 1));
        const Tensor state =
            Tensor::empty(DType::u8, {static_cast<std::int64_t>(key.bytes_per_token)});
        fill({state.raw(), state.bytes()});
        tier->put(key, id, tokens.last(1), state);
      }
      tier->touch({&id, 1});
    } catch (const Error& error) {
      note_failed_write(locked->notes, error);
    }
  }
}

std::vector<PrefixCache::Entry> PrefixCache::list() {
  const auto locked = tiers_->lock();
  std::vector<Entry> entries;
  for (const std::unique_ptr<Tier>& tier : locked->tiers) {
    for (Entry& entry : tier->list()) entries.push_back(std::move(entry));
  }
  return entries;
}

void PrefixCache::clear() {
  const auto locked = tiers_->lock();
  for (const std::unique_ptr<Tier>& tier : locked->tiers) tier->clear();
}

void PrefixCache::check_folder() {
  const auto locked = tiers_->lock();
  try {
    for (const std::unique_ptr<Tier>& tier : locked->tiers) tier->check_writable();
  } catch (const Error& error) {
    note_failed_write(locked->notes, error);
  }
}

std::vector<std::string> PrefixCache::take_notes() {
  return std::exchange(tiers_->lock()->notes.lines, {});
}

}  // namespace anybit
