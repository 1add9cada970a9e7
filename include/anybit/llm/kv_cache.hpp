#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// The keys and values of every layer, as `ops::KvLayout` has them. It grows with the
/// context, so a short conversation never pays for a long one. Not API.
class KvCache {
 public:
  /// Each layer is on the device of its attention.
  explicit KvCache(const Model& model);
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;
  ~KvCache() = default;

  /// Makes room for `tokens` positions. If that throws, the contents are as they were.
  void reserve(std::int64_t tokens);
  /// A copy of the pages that hold the first `tokens` positions.
  KvCache clone(std::int64_t tokens) const;
  /// Copies a run of positions out. Layer by layer, a segment has the keys as
  /// [kv_heads, head_size, positions] and then the values as [kv_heads, positions, head_size].
  void read(const PrefixCache::Segment& to) const;
  /// Copies positions [first, end) of a segment in. There must be room for them.
  void write(const PrefixCache::Segment& from, std::size_t first, std::size_t end);
  /// Layer by layer, the keys and then the values.
  std::span<const Tensor> tensors() const { return tensors_; }

 private:
  /// It shares the pages, so it is only a step of `clone`.
  KvCache(const KvCache&) = default;

  std::vector<Tensor> tensors_;
  std::int64_t pages_ = 0;
  std::int64_t max_pages_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
