#include "llm/engine/media_encoder.hpp"

#include <bit>

#include "core/text.hpp"
#include "llm/media/tower.hpp"

namespace anybit::llm {
namespace {

constexpr std::size_t kOwnCacheBytes = std::size_t{64} << 20;

std::array<std::int32_t, 4> as_tokens(const Digest& digest) {
  return std::bit_cast<std::array<std::int32_t, 4>>(digest.words);
}

}  // namespace

PrefixCache& MediaEncoder::cache() {
  if (!cache_)
    cache_ = std::make_shared<PrefixCache>(PrefixCacheOptions{.memory_bytes = kOwnCacheBytes});
  return *cache_;
}

CacheKey MediaEncoder::key_of_rows(const PromptMedia::Item& item, const CacheKey& key) const {
  const std::size_t bytes =
      item.places.size() * static_cast<std::size_t>(tower_.width) * sizeof(float);
  return {key.digest.then(Digest::of(concat("media of ", bytes))), bytes,
          key.label + ", encoded pictures"};
}

bool MediaEncoder::look_up(PromptMedia::Item& item, const CacheKey& key) {
  const Tensor stored = cache().find_whole(key_of_rows(item, key), as_tokens(item.digest));
  if (stored.defined())
    item.rows = stored.part(0, {DType::f32, {std::ssize(item.places), tower_.width}});
  return stored.defined();
}

void MediaEncoder::start(RequestId id, PromptMedia::Item& item, const CacheKey& key) {
  owner_ = id;
  item_ = &item;
  key_ = key_of_rows(item, key);
  work_ = std::make_unique<Background>([this, medium = item.medium] {
    const Tensor contents = medium.read();
    if (contents.type() != TensorType{DType::f32, medium.shape})
      throw InvalidArgument(
          concat("a medium was read as ", contents.type(), ", but must be f32", medium.shape));
    rows_ = tower_.tower->encode(contents);
  });
}

void MediaEncoder::cancel() {
  item_ = nullptr;
  work_->cancel();
}

void MediaEncoder::wait(double seconds) {
  std::unique_ptr<Background> work = std::move(work_);
  if (!work->wait(seconds)) return void(work_ = std::move(work));
  const Tensor rows = std::exchange(rows_, {});
  if (item_ == nullptr) return;
  item_->rows = rows;
  cache().store_whole(key_, as_tokens(item_->digest), [&](std::span<std::byte> bytes) {
    std::copy_n(rows.raw(), bytes.size(), bytes.data());
  });
}

}  // namespace anybit::llm
