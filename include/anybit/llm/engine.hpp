#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "anybit/llm/request.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

struct EngineOptions {
  /// How many requests are computed at once, up to `Model::kBatchSequences`. Others wait.
  std::int64_t parallel = 32;
  /// The most bytes for the keys and values of all requests. Past it, requests wait, or are
  /// preempted and go on later. One request's windows and recurrent state come on top. Pages,
  /// windows and recurrent states each keep the memory that they have once needed. With 0 it is
  /// half of the memory that the limit leaves; on a device, three quarters.
  std::size_t memory = 0;
  /// While any request is generating, a step reads at most so many tokens of others' prompts.
  std::int64_t prompt_piece = 64;
  /// Where prompts are also looked up, and finished texts are stored.
  std::shared_ptr<PrefixCache> cache = {};
  SpeculationOptions speculation = {.ngrams = true, .head = true};
};

using RequestId = std::uint64_t;

/// What a step has added to a request. Its last update has a stop reason.
struct Update {
  RequestId id;
  /// With `score_prompt`, more of the prompt's tokens.
  std::vector<ScoredToken> prompt;
  /// An end token is not among them.
  std::vector<ScoredToken> tokens;
  GenerationStats stats;
  /// With StopReason::error, what was thrown.
  std::exception_ptr error;
};

struct EngineStats {
  std::size_t running = 0;
  std::size_t waiting = 0;
  /// Bytes of keys and values: those that requests hold, those kept for reuse, and the budget.
  std::size_t held_bytes = 0;
  std::size_t idle_bytes = 0;
  std::size_t budget_bytes = 0;
  /// Since the engine was made: its steps, and how often it has preempted a request.
  std::uint64_t steps = 0;
  std::uint64_t set_aside = 0;
};

/// Continues many prompts at once. A request gets the tokens and log probabilities that it would
/// get alone, whatever else is submitted, cached or guessed.
///
///     Engine engine(model);
///     for (const Tokens& prompt : prompts) engine.submit({.prompt = prompt});
///     while (!engine.idle()) {
///       for (const Update& update : engine.step()) use(update);
///     }
///
/// It has no thread of its own. One thread at a time may call `step`; any may call the rest, also
/// meanwhile.
class Engine {
 public:
  /// Throws InvalidArgument or OutOfMemory.
  explicit Engine(std::shared_ptr<const Model> model, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Throws InvalidArgument. Ids count up from 1.
  RequestId submit(Request request);
  /// The next step ends it, and frees its memory. One that has ended already is ignored.
  void cancel(RequestId id);
  /// One pass through the model. A request that fails ends with an update, and harms no other.
  std::vector<Update> step();

  /// Whether every request has had its last update.
  bool idle() const;
  /// As of the last step, with what has been submitted since.
  EngineStats stats() const;
  /// The model's, or less if the memory budget cannot hold that.
  std::int64_t context_length() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
