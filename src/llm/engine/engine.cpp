// The engine is a batcher, and a mailbox through which other threads reach it between steps.
#include "anybit/llm/engine.hpp"

#include <mutex>

#include "core/allocator.hpp"
#include "core/text.hpp"
#include "llm/engine/batcher.hpp"

namespace anybit::llm {
namespace {

/// The most rows of a step that get logits: two for each sequence.
constexpr std::size_t kLogitRows = 2 * Model::kBatchSequences;

/// Half of the host's free memory, or three quarters of a device's. Where the state lies on both,
/// it is the lesser.
std::size_t usual_budget(const Model& model) {
  const auto share_of = [&](const Device* device) {
    const std::size_t room = room_on(device);
    return device == nullptr ? room / 2
                             : (room - std::min(room, model.plan()->arena_bytes())) / 4 * 3;
  };
  std::size_t budget = model.info().state.empty() ? share_of(nullptr) : SIZE_MAX;
  for (const StateTensor& state : model.info().state)
    budget = std::min(budget, share_of(model.plan()->input_device(state.input)));
  return budget;
}

/// With the budget decided. It is whole pages.
EngineOptions checked(const Model& model, EngineOptions options) {
  const ModelInfo& info = model.info();
  const auto check = [](const char* name, std::int64_t value, std::int64_t most) {
    if (value < 1 || value > most)
      throw InvalidArgument(concat(name, " is ", value, ", but must be from 1 to ", most));
  };
  check("parallel", options.parallel, Model::kBatchSequences);
  check("prompt_piece", options.prompt_piece, std::max(info.batch_tokens, Model::kBatchTokens));
  const std::size_t page = std::max<std::size_t>(info.slot_bytes(StateKind::pages), 1);
  if (options.memory == 0) options.memory = std::max(usual_budget(model), page);
  if (options.memory < page) {
    throw InvalidArgument(concat("the memory budget is ", options.memory, " bytes, but ",
                                 kPageTokens, " tokens take ", page));
  }
  options.memory -= options.memory % page;
  return options;
}

std::int64_t context_within(const ModelInfo& info, std::size_t budget) {
  const std::size_t page = info.slot_bytes(StateKind::pages);
  const std::size_t pages = std::min<std::size_t>(page == 0 ? SIZE_MAX : budget / page, kMostSlots);
  return std::min(info.context_length, static_cast<std::int64_t>(pages * kPageTokens));
}

}  // namespace

struct Engine::State {
  State(std::shared_ptr<const Model> own, const EngineOptions& options, bool budget_is_stated)
      : model(std::move(own)),
        pool(*model, options.parallel,
             StatePool::Sharing{options.memory,
                                budget_is_stated ? options.memory : StatePool::kUsualIdleBytes}),
        runner(*model, pool, options.parallel),
        batcher(*model, runner, options, kLogitRows),
        context(context_within(model->info(), options.memory)),
        stats(batcher.stats()) {}

  std::shared_ptr<const Model> model;
  StatePool pool;
  BatchRunner runner;
  Batcher batcher;
  std::int64_t context;
  /// Covers what follows.
  std::mutex mutex;
  EngineStats stats;
  Batcher::Jobs arrived;
  std::vector<RequestId> cancelled;
  RequestId last_id = 0;
};

Engine::Engine(std::shared_ptr<const Model> model, const EngineOptions& options) {
  if (!model) throw InvalidArgument("engine: the model is null");
  const EngineOptions settled = checked(expect_generator(model), options);
  state_ = std::make_unique<State>(std::move(model), settled, options.memory != 0);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

RequestId Engine::submit(Request request) {
  auto own = std::make_shared<SequenceState>(state_->pool, request.adapter, request.cache_scope);
  Job job{{std::move(request), state_->pool.info, state_->context}, std::move(own)};
  const std::lock_guard lock(state_->mutex);
  state_->arrived.emplace(++state_->last_id, std::move(job));
  ++state_->stats.waiting;
  return state_->last_id;
}

void Engine::cancel(RequestId id) {
  const std::lock_guard lock(state_->mutex);
  if (state_->stats.running + state_->stats.waiting > 0) state_->cancelled.push_back(id);
}

std::vector<Update> Engine::step() {
  std::unique_lock lock(state_->mutex);
  Batcher::Jobs arrived = std::exchange(state_->arrived, {});
  const std::vector<RequestId> cancelled = std::exchange(state_->cancelled, {});
  lock.unlock();
  std::vector<Update> updates = state_->batcher.step(std::move(arrived), cancelled);
  lock.lock();
  state_->stats = state_->batcher.stats();
  state_->stats.waiting += state_->arrived.size();
  return updates;
}

EngineStats Engine::stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stats;
}

bool Engine::idle() const {
  const EngineStats now = stats();
  return now.running + now.waiting == 0;
}

std::int64_t Engine::context_length() const { return state_->context; }

}  // namespace anybit::llm
