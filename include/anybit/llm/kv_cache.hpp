#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

// Nothing in this file is API.

inline constexpr auto kPageTokens = static_cast<std::size_t>(ops::kPageTokens);

/// The pages that hold a sequence, in order. An empty list stands for 0, 1, 2, ...
using PageList = std::span<const std::int32_t>;
inline std::int64_t page_at(PageList pages, std::size_t index) {
  return pages.empty() ? static_cast<std::int64_t>(index) : pages[index];
}

/// Pages of keys and values for every layer, as its `LayerState` says. A session has one of its
/// own, and the sequences of an engine share one.
class KvCache {
 public:
  /// It has no pages yet. Each layer is on the device of its attention.
  explicit KvCache(const Model& model);
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;
  ~KvCache() = default;

  std::int64_t pages() const { return pages_; }
  /// If that throws, the contents are as they were.
  void grow_to(std::int64_t pages);
  /// Makes room for `tokens` positions of one sequence, and a few more. So a short conversation
  /// never pays for a long one.
  void reserve(std::int64_t tokens);
  /// A copy of the pages that hold the first `tokens` positions.
  KvCache clone(std::int64_t tokens) const;

  /// Copies a run of positions out. Layer by layer, a segment has the keys as
  /// [kv_heads, head_size, positions] and then the values as [kv_heads, positions, head_size].
  void read(const PrefixCache::Segment& to, PageList pages = {}) const;
  /// Copies positions [first, end) of a segment in. There must be room for them.
  void write(const PrefixCache::Segment& from, std::size_t first, std::size_t end,
             PageList pages = {});
  /// Adds a sequence to the prefix cache.
  void store(PrefixCache& prefixes, const CacheKey& key, std::span<const std::int32_t> tokens,
             PageList pages = {}) const;

  /// Layer by layer, the keys and then the values.
  std::span<const Tensor> tensors() const { return tensors_; }

 private:
  /// It shares the pages, so it is only a step of `clone`.
  KvCache(const KvCache&) = default;

  std::vector<Tensor> tensors_;
  std::int64_t pages_ = 0;
  /// Of one sequence.
  std::int64_t max_pages_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
