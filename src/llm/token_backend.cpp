#include "anybit/llm/token_backend.hpp"

#include <mutex>
#include <utility>

#include "anybit/llm/session.hpp"
#include "core/child_safe_mutex.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "llm/state_format.hpp"

namespace anybit::llm {
namespace {

/// A KV cache that several states share, each reading a beginning of it. So a state never changes,
/// though the cache grows past its end.
struct SharedCache {
  explicit SharedCache(KvCache own) : cache(std::move(own)) {}

  /// Held while the cache is read or extended.
  ChildSafeMutex mutex;
  KvCache cache;
  /// The tokens of each state that has been made on it.
  std::vector<std::weak_ptr<const Tokens>> readers;

  /// How many positions the states that still live read.
  std::size_t in_use() {
    std::erase_if(readers, [](const auto& reader) { return reader.expired(); });
    std::size_t longest = 0;
    for (const auto& reader : readers) {
      if (const auto tokens = reader.lock()) longest = std::max(longest, tokens->size());
    }
    return longest;
  }
};

struct Snapshot {
  std::shared_ptr<const Tokens> tokens;
  std::shared_ptr<SharedCache> shared;
};

const Snapshot& snapshot_of(const BackendState& state) {
  return *static_cast<const Snapshot*>(state.data.get());
}

class TokenBackend final : public Backend {
 public:
  TokenBackend(std::shared_ptr<const Model> model, std::shared_ptr<PrefixCache> cache)
      : model_(std::move(model)),
        cache_(std::move(cache)),
        key_("llm/" + model_->info().cache_key.digest.hex()) {}

  std::string name() const override { return "llm"; }
  BackendCapabilities capabilities() const override { return kTokenCapabilities; }

  std::string runtime() const override {
    const ModelInfo& info = model_->info();
    return concat("llm (", info.architecture, ", ", to_string(info.quantization), ", ",
                  to_string(info.precision), ")");
  }

  bool supports(const ir::Node& node, InputTypes /*inputs*/) const override {
    return std::holds_alternative<ops::NextToken>(node.op);
  }

  BackendRunResult run_with_cache(const ir::Node& node, const std::vector<Value>& inputs,
                                  const std::optional<BackendState>& prefix_state,
                                  std::int32_t remaining_tokens) override {
    if (!supports(node, {}))
      throw Unsupported(concat(node.name(), ": backend 'llm' runs only next_token"));
    const Tokens& prompt = check_token_run(inputs, prefix_state, remaining_tokens, key_);
    if (!prefix_state) return run(prompt, 0, std::make_shared<SharedCache>(KvCache(*model_)));

    const Snapshot& snapshot = snapshot_of(*prefix_state);
    const std::int64_t covered = std::ssize(prompt) - remaining_tokens;
    if (covered > std::ssize(*snapshot.tokens) ||
        !std::equal(prompt.begin(), prompt.begin() + covered, snapshot.tokens->begin())) {
      throw InvalidArgument(concat("next_token: remaining_tokens is ", remaining_tokens, " of ",
                                   prompt.size(), ", but prefix_state does not cover the others"));
    }
    // The last token is always computed.
    const std::int64_t kept = std::min(covered, std::ssize(prompt) - 1);
    std::unique_lock lock(snapshot.shared->mutex);
    if (std::cmp_greater_equal(kept, snapshot.shared->in_use()))
      return run(prompt, kept, snapshot.shared);
    // A branch, which would overwrite what another state reads.
    const auto copy = std::make_shared<SharedCache>(snapshot.shared->cache.clone(kept));
    lock.unlock();
    return run(prompt, kept, copy);
  }

  std::vector<std::uint8_t> export_state(const BackendState& state) const override {
    if (state.key != key_ || !state.data)
      throw InvalidArgument("export_state: the state is of another model");
    const auto& [tokens, shared] = snapshot_of(state);
    const std::lock_guard lock(shared->mutex);
    return write_state(*model_, *tokens, shared->cache);
  }

  std::optional<BackendState> import_state(const std::vector<std::uint8_t>& bytes) override {
    try {
      State state = read_state(*model_, bytes_of(bytes), "the state");
      if (!state.cache) return std::nullopt;
      return state_of(std::move(state.tokens),
                      std::make_shared<SharedCache>(std::move(*state.cache)));
    } catch (const FormatError&) {
      return std::nullopt;
    } catch (const InvalidArgument&) {
      return std::nullopt;
    }
  }

 private:
  BackendState state_of(Tokens tokens, const std::shared_ptr<SharedCache>& shared) const {
    const auto length = static_cast<std::int32_t>(tokens.size());
    const auto own = std::make_shared<const Tokens>(std::move(tokens));
    shared->readers.push_back(own);
    return {std::make_shared<const Snapshot>(Snapshot{own, shared}), length, key_};
  }

  /// The cache holds the first `kept` tokens of the prompt, and nobody reads further.
  BackendRunResult run(const Tokens& prompt, std::int64_t kept,
                       const std::shared_ptr<SharedCache>& shared) const {
    Session session(model_, Tokens(prompt.begin(), prompt.begin() + kept),
                    {shared, &shared->cache});
    if (cache_) session.restore(*cache_, prompt);

    BackendRunResult result;
    result.reused_prefix_len = static_cast<std::int32_t>(session.reusable_prefix(prompt));
    result.outputs.emplace_back(session.prefill(prompt));
    result.compute_steps = static_cast<std::int32_t>(prompt.size()) - result.reused_prefix_len;
    result.used_cached_state = result.reused_prefix_len > 0;
    if (cache_) session.store(*cache_);
    result.state = state_of(prompt, shared);
    return result;
  }

  std::shared_ptr<const Model> model_;
  std::shared_ptr<PrefixCache> cache_;
  std::string key_;
};

}  // namespace

std::shared_ptr<Backend> make_token_backend(std::shared_ptr<const Model> model,
                                            std::shared_ptr<PrefixCache> cache) {
  return std::make_shared<TokenBackend>(std::move(model), std::move(cache));
}

}  // namespace anybit::llm
