#include <list>
#include <map>

#include "core/allocator.hpp"
#include "runtime/cache/tier.hpp"

namespace anybit::cache {
namespace {

class MemoryTier final : public Tier {
 public:
  explicit MemoryTier(std::size_t budget) : budget_(budget) {}

  /// Near the memory limit, it leaves as much as it takes. It always tries a little, so that a
  /// lack of memory gets its note.
  std::size_t budget() const override {
    return std::min(budget_, std::max(used_ / 2 + room_on(nullptr) / 2, std::size_t{1} << 20));
  }
  std::size_t cost(const CacheKey& key, std::size_t tokens) const override {
    return tokens * (key.bytes_per_token + sizeof(std::int32_t));
  }

  std::optional<Stored> find(const CacheKey& /*key*/, const Digest& id) override {
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) return std::nullopt;
    return Stored{id, found->second->tokens, [state = found->second->state] { return state; }};
  }

  void put(const CacheKey& key, const Digest& id, std::span<const std::int32_t> tokens,
           const Tensor& state) override {
    std::list<Item> item{{id, key, {tokens.begin(), tokens.end()}, state}};
    by_id_.emplace(id, item.begin());
    items_.splice(items_.begin(), item);
    used_ += cost(key, tokens.size());
  }

  void remove(const Digest& id) noexcept override {
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) return;
    used_ -= cost(found->second->key, found->second->tokens.size());
    items_.erase(found->second);
    by_id_.erase(found);
  }

  void touch(std::span<const Digest> chain) override {
    for (auto id = chain.rbegin(); id != chain.rend(); ++id) {
      if (const auto found = by_id_.find(*id); found != by_id_.end())
        items_.splice(items_.begin(), items_, found->second);
    }
  }

  void trim(std::size_t room) override {
    while (!items_.empty() && used_ + room > budget()) remove(items_.back().id);
  }

  std::vector<PrefixCache::Entry> list() override {
    std::map<Digest, std::size_t> places;
    std::vector<PrefixCache::Entry> entries;
    for (const Item& item : items_) {
      const auto [place, is_new] = places.try_emplace(item.key.digest, entries.size());
      if (is_new) entries.push_back({item.key.label});
      entries[place->second].tokens += item.tokens.size();
      entries[place->second].bytes += cost(item.key, item.tokens.size());
    }
    return entries;
  }

  void clear() override {
    while (!items_.empty()) remove(items_.back().id);
  }

 private:
  struct Item {
    Digest id;
    CacheKey key;
    Tokens tokens;
    Tensor state;
  };

  std::size_t budget_;
  std::size_t used_ = 0;
  /// The most recently used first.
  std::list<Item> items_;
  std::map<Digest, std::list<Item>::iterator> by_id_;
};

}  // namespace

std::unique_ptr<Tier> make_memory_tier(std::size_t budget) {
  return std::make_unique<MemoryTier>(budget);
}

}  // namespace anybit::cache
