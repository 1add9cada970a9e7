#include "anybit/llm/kv_cache.hpp"

#include <algorithm>
#include <utility>

#include "core/allocator.hpp"
#include "llm/model_builder.hpp"

namespace anybit::llm {
namespace {

/// A copy with another number of pages. Attention uses nothing that it has not written, but the
/// CPU's is quicker on zeros than on what may be subnormal.
Tensor resized(const Tensor& old, std::int64_t pages) {
  Tensor result =
      allocate_tensor({old.dtype(), old.shape().with(0, pages)}, WhenFreed::release, old.device());
  const std::int64_t kept = std::min(pages, old.shape()[0]);
  copy(old.slice(0, kept), result.slice(0, kept));
  if (const Tensor rest = result.slice(kept, pages - kept); rest.device() == nullptr)
    std::fill_n(rest.raw(), rest.bytes(), std::byte{0});
  return result;
}

}  // namespace

KvCache::KvCache(const Model& model)
    : max_pages_(ceil_div(model.info().context_length, ops::kPageTokens)) {
  const auto& [dtype, page] = model.info().key_page;
  for (std::int64_t layer = 0; layer < model.info().layers; ++layer) {
    Device* device = model.plan()->input_device(GraphInputs::kCount + tensors_.size());
    tensors_.push_back(Tensor::empty({dtype, page.with(0, 0)}, device));
    tensors_.push_back(Tensor::empty({dtype, {0, page[1], page[3], page[2]}}, device));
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
