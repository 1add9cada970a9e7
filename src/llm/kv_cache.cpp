#include "anybit/llm/kv_cache.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "anybit/core/parallel.hpp"
#include "llm/batch.hpp"

namespace anybit::llm {
namespace {

enum class Direction : bool { out_of_pages, into_pages };

/// Positions [first, end) of a sequence, and the segment that they are copied to or from.
struct Exchange {
  Direction direction;
  const PrefixCache::Segment& segment;
  std::size_t first, end;
  PageList pages;

  /// For a layer's keys or values, and their part of the segment.
  void with(const Tensor& cache, ops::KvLayout::Lines form, std::byte* part) const {
    const auto lines = static_cast<std::size_t>(form.count);
    const auto unit = static_cast<std::size_t>(size_of(cache.dtype()) * form.elements);
    for (std::size_t from = first, to = 0; from < end; from = to) {
      to = std::min(end, from / kPageTokens * kPageTokens + kPageTokens);
      const Tensor there = cache.slice(page_at(pages, from / kPageTokens), 1);
      const Tensor here = there.to(nullptr);
      for (std::size_t line = 0; line < lines; ++line) {
        std::byte* paged = here.raw() + (line * kPageTokens + from % kPageTokens) * unit;
        std::byte* flat = part + (line * segment.count + from - segment.first) * unit;
        if (direction == Direction::into_pages) std::swap(paged, flat);
        std::memcpy(flat, paged, (to - from) * unit);
      }
      if (direction == Direction::into_pages && cache.device() != nullptr) copy(here, there);
    }
  }

  void with_all(std::span<const Tensor> tensors) const {
    if (first >= end) return;
    parallel_for(std::ssize(tensors), 1, [&](std::int64_t begin, std::int64_t last) {
      std::byte* part = segment.bytes.data();
      for (std::size_t i = 0; std::cmp_less(i, last); ++i) {
        const auto layout = ops::KvLayout::of_keys(tensors[i / 2 * 2].shape());
        if (std::cmp_greater_equal(i, begin))
          with(tensors[i], i % 2 == 0 ? layout.key_lines() : layout.value_lines(), part);
        part += segment.count * LayerState{tensors[i].dtype(), layout}.bytes_per_token();
      }
    });
  }
};

}  // namespace

KvCache::KvCache(const Model& model)
    : max_pages_(ops::KvLayout::pages_for(model.info().planned_positions)) {
  for (const auto& [dtype, layout, input] : model.info().state) {
    Device* device = model.plan()->input_device(input);
    tensors_.push_back(Tensor::empty({dtype, layout.keys(0)}, device));
    tensors_.push_back(Tensor::empty({dtype, layout.values(0)}, device));
  }
}

void KvCache::reserve(std::int64_t tokens) {
  const std::int64_t needed = ops::KvLayout::pages_for(tokens);
  if (needed <= pages_) return;
  // Growing by a share keeps the copying linear in all; a small share keeps the slack small.
  grow_to(std::min(needed + std::max<std::int64_t>(needed / 8, 4), max_pages_));
}

void KvCache::grow_to(std::int64_t pages) {
  // Layer by layer, so that only one exists twice, and a failure leaves each layer consistent.
  for (std::size_t i = 0; i < tensors_.size(); i += 2) {
    Tensor keys = resized(tensors_[i], pages);
    tensors_[i + 1] = resized(tensors_[i + 1], pages);
    tensors_[i] = std::move(keys);
  }
  pages_ = pages;
}

void KvCache::read(const PrefixCache::Segment& to, PageList pages) const {
  Exchange{Direction::out_of_pages, to, to.first, to.first + to.count, pages}.with_all(tensors_);
}

void KvCache::write(const PrefixCache::Segment& from, std::size_t first, std::size_t end,
                    PageList pages) {
  Exchange{Direction::into_pages, from, first, end, pages}.with_all(tensors_);
}

void KvCache::store(PrefixCache& prefixes, const CacheKey& key,
                    std::span<const std::int32_t> tokens, PageList pages) const {
  prefixes.store(key, tokens, [&](const PrefixCache::Segment& segment) { read(segment, pages); });
}

KvCache KvCache::clone(std::int64_t tokens) const {
  KvCache copy = *this;
  copy.pages_ = std::min(ops::KvLayout::pages_for(tokens), pages_);
  for (Tensor& tensor : copy.tensors_) tensor = resized(tensor, copy.pages_);
  return copy;
}

}  // namespace anybit::llm
