#include "anybit/runtime/prefix_cache.hpp"

#include <utility>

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
  return key.digest.then(Digest::of(bytes_of(tokens.first(first + 1))));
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
    if (!stored || stored->tokens.front() != tokens[first]) break;
    const TokenSpan rest = tokens.subspan(first);
    const auto differs =
        std::mismatch(rest.begin(), rest.end(), stored->tokens.begin(), stored->tokens.end()).first;
    chain.links.push_back(
        {std::move(*stored), first, first + static_cast<std::size_t>(differs - rest.begin())});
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
    while (count > 0 && kept + room + tier.cost(key, count) > tier.budget()) --count;
    if (count == 0) break;
    room += tier.cost(key, counts.emplace_back(count));
  }

  std::vector<Digest> ids = chain.ids();
  tier.touch(ids);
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
  if (!counts.empty()) tier.trim(0);  // Other processes may have written meanwhile.
}

}  // namespace

PrefixCache::PrefixCache(const PrefixCacheOptions& options) : notes_(std::make_unique<Notes>()) {
  if (options.memory_bytes != 0) tiers_.push_back(cache::make_memory_tier(options.memory_bytes));
  if (!options.folder.empty())
    tiers_.push_back(cache::make_disk_tier(options.folder, options.disk_bytes));
}

PrefixCache::~PrefixCache() = default;

std::size_t PrefixCache::restore(const CacheKey& key, TokenSpan tokens, std::size_t held,
                                 FunctionRef<void(const Segment&, std::size_t)> take) {
  const std::lock_guard lock(mutex_);
  for (const std::unique_ptr<Tier>& tier : tiers_) {
    if (held >= tokens.size()) break;
    const Chain chain = walk(*tier, key, tokens, *notes_);
    for (const Chain::Link& link : chain.links) {
      if (link.end <= held) continue;
      const Tensor state = unless_damaged(*tier, link.stored.id, *notes_, link.stored.read);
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
  const std::lock_guard lock(mutex_);
  for (const std::unique_ptr<Tier>& tier : tiers_) {
    try {
      extend(walk(*tier, key, tokens, *notes_), key, tokens, fill);
    } catch (const Error& error) {
      notes_->add(concat("did not cache the prompt: ", error.what()));
    }
  }
}

std::vector<PrefixCache::Entry> PrefixCache::list() {
  const std::lock_guard lock(mutex_);
  std::vector<Entry> entries;
  for (const std::unique_ptr<Tier>& tier : tiers_) {
    for (Entry& entry : tier->list()) entries.push_back(std::move(entry));
  }
  return entries;
}

void PrefixCache::clear() {
  const std::lock_guard lock(mutex_);
  for (const std::unique_ptr<Tier>& tier : tiers_) tier->clear();
}

std::vector<std::string> PrefixCache::take_notes() {
  const std::lock_guard lock(mutex_);
  return std::exchange(notes_->lines, {});
}

}  // namespace anybit
