#include "anybit/llm/token_backend.hpp"

#include <list>
#include <mutex>
#include <utility>

#include "core/child_safe_mutex.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "llm/batch.hpp"
#include "llm/state/saved_state.hpp"

namespace anybit::llm {
namespace {

/// The memory of a first state, and of all that were forked from it.
struct Lineage {
  explicit Lineage(std::shared_ptr<const Model> own)
      : model(std::move(own)), pool(expect_generator(model)) {}

  std::shared_ptr<const Model> model;
  /// Held while a state of the pool is read, computed or destroyed.
  ChildSafeMutex mutex;
  StatePool pool;
};

/// A state that never changes once it has been given out.
struct Snapshot {
  explicit Snapshot(std::shared_ptr<Lineage> own) : lineage(std::move(own)) {}
  ~Snapshot() {
    const std::lock_guard lock(lineage->mutex);
    states.clear();
  }

  std::shared_ptr<Lineage> lineage;
  /// Just one, in a list so that it can be made and destroyed under the lock.
  std::list<SequenceState> states;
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
    return concat("llm (", info.architecture, ", ", info.quantization, ", ",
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
    check_tokens(model_->info(), prompt, 0, model_->info().context_length);
    const Snapshot* before = prefix_state ? &snapshot_of(*prefix_state) : nullptr;
    const auto next = std::make_shared<Snapshot>(
        before != nullptr ? before->lineage : std::make_shared<Lineage>(model_));
    const std::lock_guard lock(next->lineage->mutex);
    if (before == nullptr) return run(prompt, next->states.emplace_back(next->lineage->pool), next);

    const std::size_t covered = prompt.size() - static_cast<std::size_t>(remaining_tokens);
    SequenceState& fork = next->states.emplace_back(before->states.front());
    if (fork.common_prefix(prompt) < covered) {
      throw InvalidArgument(concat("next_token: remaining_tokens is ", remaining_tokens, " of ",
                                   prompt.size(), ", but prefix_state does not cover the others"));
    }
    fork.rewind(covered);
    return run(prompt, fork, next);
  }

  std::vector<std::uint8_t> export_state(const BackendState& state) const override {
    if (state.key != key_ || !state.data)
      throw InvalidArgument("export_state: the state is of another model");
    const std::lock_guard lock(snapshot_of(state).lineage->mutex);
    return snapshot_of(state).states.front().save();
  }

  std::optional<BackendState> import_state(const std::vector<std::uint8_t>& bytes) override {
    try {
      const auto snapshot = std::make_shared<Snapshot>(std::make_shared<Lineage>(model_));
      SequenceState& state = snapshot->states.emplace_back(snapshot->lineage->pool);
      if (!state.load({bytes_of(bytes), "the state"})) return std::nullopt;
      return BackendState{snapshot, static_cast<std::int32_t>(state.tokens().size()), key_};
    } catch (const FormatError&) {
      return std::nullopt;
    } catch (const InvalidArgument&) {
      return std::nullopt;
    }
  }

 private:
  /// Brings `state`, which is that of `snapshot`, to the prompt's end.
  BackendRunResult run(TokenSpan prompt, SequenceState& state,
                       const std::shared_ptr<Snapshot>& snapshot) const {
    state.restore(prompt.first(prompt.size() - 1), cache_.get());  // The last gives the logits.
    const auto length = static_cast<std::int32_t>(prompt.size());
    const auto reused = static_cast<std::int32_t>(state.computed());
    const Tensor logits = Tensor::empty(DType::f32, {1, model_->info().vocab_size});
    state.expect_prompt(prompt.size());
    BatchRunner(*model_, snapshot->lineage->pool, 1)
        .feed(state, prompt.subspan(state.tokens().size()), logits);
    if (cache_) state.store(*cache_);
    return {{logits.reshape({logits.size()})},
            BackendState{snapshot, length, key_},
            reused,
            length - reused,
            reused > 0};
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
