#include "anybit/llm/token_backend.hpp"

#include <atomic>
#include <utility>

#include "anybit/llm/session.hpp"
#include "core/text.hpp"

namespace anybit::llm {
namespace {

struct Snapshot {
  Tokens tokens;
  KvCache cache;
};

class TokenBackend final : public Backend {
 public:
  explicit TokenBackend(std::shared_ptr<const Model> model) : model_(std::move(model)) {
    static std::atomic<std::uint64_t> serial{0};
    key_ = concat("llm/", ++serial);
  }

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
    const Tokens* prompt = &check_token_run(inputs, prefix_state, remaining_tokens, key_);

    Session session =
        prefix_state ? resume(*prefix_state, *prompt, remaining_tokens) : Session(model_);
    BackendRunResult result;
    result.reused_prefix_len = static_cast<std::int32_t>(session.reusable_prefix(*prompt));
    result.outputs.emplace_back(session.prefill(*prompt));
    const auto length = static_cast<std::int32_t>(prompt->size());
    result.compute_steps = length - result.reused_prefix_len;
    result.used_cached_state = result.reused_prefix_len > 0;
    // The session ends here, so the snapshot can take over its pages.
    result.state = {std::make_shared<const Snapshot>(Snapshot{*prompt, session.cache()}), length,
                    key_};
    return result;
  }

 private:
  Session resume(const BackendState& state, const Tokens& prompt, std::int32_t remaining) const {
    const auto& snapshot = *static_cast<const Snapshot*>(state.data.get());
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
  std::string key_;
};

}  // namespace

std::shared_ptr<Backend> make_token_backend(std::shared_ptr<const Model> model) {
  return std::make_shared<TokenBackend>(std::move(model));
}

}  // namespace anybit::llm
