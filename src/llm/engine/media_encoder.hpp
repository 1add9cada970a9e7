// Gets requests the rows of their media. The tower encodes one medium at a time, in the background,
// and takes turns with the engine's passes, so that other streams go on.
//
// The rows are cached. Pages are reused only whole, so a second question about a picture reads its
// last few rows again.
#pragma once

#include "anybit/llm/engine.hpp"
#include "core/background.hpp"
#include "llm/media/prompt_media.hpp"

namespace anybit::llm {

class MediaEncoder {
 public:
  /// Without a `cache`, it keeps a small one in memory.
  MediaEncoder(const TowerInfo& tower, std::shared_ptr<PrefixCache> cache)
      : tower_(tower), cache_(std::move(cache)) {}

  /// The request that the tower works for.
  std::optional<RequestId> owner() const { return work_ ? std::optional(owner_) : std::nullopt; }
  /// Fills in the item's rows if they are cached. `key` is that of the request's state.
  bool look_up(PromptMedia::Item& item, const CacheKey& key);
  /// The item must stay where it is until it has its rows, or is cancelled.
  void start(RequestId id, PromptMedia::Item& item, const CacheKey& key);
  /// Lets the tower work for up to so many seconds. It throws what that has thrown.
  void wait(double seconds);
  /// The request stays the owner until `wait` finds that the work has ended, since reading a medium
  /// cannot be cut short. Its item may go.
  void cancel();
  /// Calls `pass` while the tower leaves the cores alone.
  void interrupt(FunctionRef<void()> pass) { work_ ? work_->interrupt(pass) : pass(); }

 private:
  PrefixCache& cache();
  CacheKey key_of_rows(const PromptMedia::Item& item, const CacheKey& key) const;

  const TowerInfo& tower_;
  std::shared_ptr<PrefixCache> cache_;
  RequestId owner_ = 0;
  PromptMedia::Item* item_ = nullptr;
  CacheKey key_{};
  Tensor rows_;
  std::unique_ptr<Background> work_;
};

}  // namespace anybit::llm
