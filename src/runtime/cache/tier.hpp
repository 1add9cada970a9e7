// Where the prefix cache keeps its segments. The cache's lock covers every call.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "anybit/runtime/backend.hpp"
#include "anybit/runtime/prefix_cache.hpp"

namespace anybit::cache {

inline constexpr std::size_t kSegmentTokens = 256;

class Notes {
 public:
  /// Keeps only so many, since nobody may be reading them.
  void add(std::string note) {
    if (lines.size() < 16 && std::find(lines.begin(), lines.end(), note) == lines.end())
      lines.push_back(std::move(note));
  }
  std::vector<std::string> lines;
};

struct Stored {
  Digest id;
  Tokens tokens;
  /// Gives the state as u8. Throws an Error if it turns out to be damaged.
  std::function<Tensor()> read;
};

class Tier {
 public:
  virtual ~Tier() = default;
  virtual std::size_t budget() const = 0;
  /// What a segment takes of the budget.
  virtual std::size_t cost(const CacheKey& key, std::size_t tokens) const = 0;

  /// Throws an Error if it is there, but damaged.
  virtual std::optional<Stored> find(const CacheKey& key, const Digest& id) = 0;
  virtual void put(const CacheKey& key, const Digest& id, std::span<const std::int32_t> tokens,
                   const Tensor& state) = 0;
  virtual void remove(const Digest& id) noexcept = 0;
  /// Marks a chain of segments as just used, the earlier ones as later: without those, the others
  /// could not be found, so they must go last.
  virtual void touch(std::span<const Digest> chain) = 0;
  /// Removes the least recently used until at least `room` bytes of the budget are free.
  virtual void trim(std::size_t room) = 0;
  /// Throws an Error if `put` is sure to fail.
  virtual void check_writable() {}

  virtual std::vector<PrefixCache::Entry> list() = 0;
  virtual void clear() = 0;
};

std::unique_ptr<Tier> make_memory_tier(std::size_t budget);
std::unique_ptr<Tier> make_disk_tier(const std::filesystem::path& folder, std::size_t budget);

}  // namespace anybit::cache
