#include "anybit/llm/kv_cache.hpp"

#include <algorithm>
#include <utility>

#include "core/allocator.hpp"

namespace anybit::llm {
namespace {

/// A copy with another number of pages. New pages are zero.
Tensor resized(const Tensor& old, std::int64_t pages) {
  const TensorType type{old.dtype(), old.shape().with(0, pages)};
  const std::shared_ptr<void> buffer = allocate(type.bytes(), WhenFreed::release);
  Tensor result = Tensor::borrow(buffer.get(), type, buffer);
  std::byte* rest = std::copy_n(old.raw(), std::min(old.bytes(), type.bytes()), result.raw());
  std::fill(rest, result.raw() + type.bytes(), std::byte{0});
  return result;
}

}  // namespace

KvCache::KvCache(const ModelInfo& info)
    : max_pages_(ceil_div(info.context_length, ops::kPageTokens)) {
  const Shape& page = info.key_page.shape;
  for (std::int64_t layer = 0; layer < info.layers; ++layer) {
    tensors_.push_back(Tensor::empty(info.key_page.dtype, page.with(0, 0)));
    tensors_.push_back(Tensor::empty(info.key_page.dtype, {0, page[1], page[3], page[2]}));
  }
}

void KvCache::reserve(std::int64_t tokens) {
  const std::int64_t needed = ceil_div(tokens, ops::kPageTokens);
  if (needed <= pages_) return;
  // Growing by a share keeps the copying linear in all; a small share keeps the slack small.
  const std::int64_t pages = std::min(needed + std::max<std::int64_t>(needed / 8, 4), max_pages_);
  // Layer by layer, so that only one exists twice, and a failure leaves each layer consistent.
  for (std::size_t i = 0; i < tensors_.size(); i += 2) {
    Tensor keys = resized(tensors_[i], pages);
    tensors_[i + 1] = resized(tensors_[i + 1], pages);
    tensors_[i] = std::move(keys);
  }
  pages_ = pages;
}

KvCache KvCache::clone(std::int64_t tokens) const {
  KvCache copy = *this;
  copy.pages_ = std::min(ceil_div(tokens, ops::kPageTokens), pages_);
  for (Tensor& tensor : copy.tensors_) tensor = resized(tensor, copy.pages_);
  return copy;
}

}  // namespace anybit::llm
