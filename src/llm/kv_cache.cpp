#include "anybit/llm/kv_cache.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "anybit/core/parallel.hpp"
#include "core/allocator.hpp"
#include "llm/model_builder.hpp"

namespace anybit::llm {
namespace {

/// A copy with another number of pages. The new ones are left as they are, since attention uses
/// nothing that it has not written. So they take up no RAM until then.
Tensor resized(const Tensor& old, std::int64_t pages) {
  Tensor result =
      allocate_tensor({old.dtype(), old.shape().with(0, pages)}, WhenFreed::release, old.device());
  const std::int64_t kept = std::min(pages, old.shape()[0]);
  copy(old.slice(0, kept), result.slice(0, kept));
  return result;
}

constexpr auto kPage = static_cast<std::size_t>(ops::kPageTokens);

enum class Direction : bool { out_of_pages, into_pages };

/// Copies positions [first, end) between a layer's keys or values and their part of a segment.
template <Direction kDirection>
void exchange(const Tensor& pages, ops::KvLayout::Lines form, std::byte* part,
              const PrefixCache::Segment& segment, std::size_t first, std::size_t end) {
  const auto first_page = static_cast<std::int64_t>(first / kPage);
  const Tensor there =
      pages.slice(first_page, static_cast<std::int64_t>((end - 1) / kPage) + 1 - first_page);
  const Tensor here = there.to(nullptr);
  const auto lines = static_cast<std::size_t>(form.count);
  const auto unit = static_cast<std::size_t>(size_of(pages.dtype()) * form.elements);
  std::byte* page = here.raw();
  for (std::size_t from = first, to = 0; from < end; from = to, page += lines * kPage * unit) {
    to = std::min(end, from / kPage * kPage + kPage);
    for (std::size_t line = 0; line < lines; ++line) {
      std::byte* paged = page + (line * kPage + from % kPage) * unit;
      std::byte* flat = part + (line * segment.count + from - segment.first) * unit;
      if (kDirection == Direction::into_pages) std::swap(paged, flat);
      std::memcpy(flat, paged, (to - from) * unit);
    }
  }
  if (kDirection == Direction::into_pages && pages.device() != nullptr) copy(here, there);
}

template <Direction kDirection>
void exchange_all(std::span<const Tensor> tensors, const PrefixCache::Segment& segment,
                  std::size_t first, std::size_t end) {
  if (first >= end) return;
  const auto layout = ops::KvLayout::of_keys(tensors.front().shape());
  const std::size_t part_bytes = segment.bytes.size() / tensors.size();
  parallel_for(std::ssize(tensors), 1, [&](std::int64_t begin, std::int64_t last) {
    for (auto i = static_cast<std::size_t>(begin); i < static_cast<std::size_t>(last); ++i)
      exchange<kDirection>(tensors[i], i % 2 == 0 ? layout.key_lines() : layout.value_lines(),
                           &segment.bytes[i * part_bytes], segment, first, end);
  });
}

}  // namespace

KvCache::KvCache(const Model& model)
    : max_pages_(ops::KvLayout::pages_for(model.info().planned_positions)) {
  const auto& [dtype, layout] = model.info().kv;
  for (std::int64_t layer = 0; layer < model.info().layers; ++layer) {
    Device* device = model.plan()->input_device(GraphInputs::kCount + tensors_.size());
    tensors_.push_back(Tensor::empty({dtype, layout.keys(0)}, device));
    tensors_.push_back(Tensor::empty({dtype, layout.values(0)}, device));
  }
}

void KvCache::reserve(std::int64_t tokens) {
  const std::int64_t needed = ops::KvLayout::pages_for(tokens);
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

void KvCache::read(const PrefixCache::Segment& to) const {
  exchange_all<Direction::out_of_pages>(tensors_, to, to.first, to.first + to.count);
}

void KvCache::write(const PrefixCache::Segment& from, std::size_t first, std::size_t end) {
  exchange_all<Direction::into_pages>(tensors_, from, first, end);
}

KvCache KvCache::clone(std::int64_t tokens) const {
  KvCache copy = *this;
  copy.pages_ = std::min(ops::KvLayout::pages_for(tokens), pages_);
  for (Tensor& tensor : copy.tensors_) tensor = resized(tensor, copy.pages_);
  return copy;
}

}  // namespace anybit::llm
