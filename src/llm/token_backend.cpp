#include "anybit/llm/token_backend.hpp"

#include <utility>

#include "anybit/llm/session.hpp"
#include "core/file.hpp"
#include "core/text.hpp"
#include "llm/state_format.hpp"

namespace anybit::llm {
namespace {

struct Snapshot {
  Tokens tokens;
  KvCache cache;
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
    Session session =
        prefix_state ? resume(*prefix_state, prompt, remaining_tokens) : Session(model_);
    if (cache_) session.restore(*cache_, prompt);

    BackendRunResult result;
    result.reused_prefix_len = static_cast<std::int32_t>(session.reusable_prefix(prompt));
    result.outputs.emplace_back(session.prefill(prompt));
    result.compute_steps = static_cast<std::int32_t>(prompt.size()) - result.reused_prefix_len;
    result.used_cached_state = result.reused_prefix_len > 0;
    if (cache_) session.store(*cache_);
    result.state = state_of({prompt, std::move(session).take_cache()});
    return result;
  }

  std::vector<std::uint8_t> export_state(const BackendState& state) const override {
    if (state.key != key_ || !state.data)
      throw InvalidArgument("export_state: the state is of another model");
    return write_state(*model_, snapshot_of(state).tokens, snapshot_of(state).cache);
  }

  std::optional<BackendState> import_state(const std::vector<std::uint8_t>& bytes) override {
    try {
      State state = read_state(*model_, bytes_of(bytes), "the state");
      if (!state.cache) return std::nullopt;
      return state_of({std::move(state.tokens), std::move(*state.cache)});
    } catch (const FormatError&) {
      return std::nullopt;
    } catch (const InvalidArgument&) {
      return std::nullopt;
    }
  }

 private:
  BackendState state_of(Snapshot snapshot) const {
    const auto length = static_cast<std::int32_t>(snapshot.tokens.size());
    return {std::make_shared<const Snapshot>(std::move(snapshot)), length, key_};
  }

  Session resume(const BackendState& state, const Tokens& prompt, std::int32_t remaining) const {
    const Snapshot& snapshot = snapshot_of(state);
    const std::int64_t covered = std::ssize(prompt) - remaining;
    if (covered > std::ssize(snapshot.tokens) ||
        !std::equal(prompt.begin(), prompt.begin() + covered, snapshot.tokens.begin())) {
      throw InvalidArgument(concat("next_token: remaining_tokens is ", remaining, " of ",
                                   prompt.size(), ", but prefix_state does not cover the others"));
    }
    return {model_, Tokens(prompt.begin(), prompt.begin() + covered),
            snapshot.cache.clone(covered)};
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
