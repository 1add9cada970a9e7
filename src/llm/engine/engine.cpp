// The engine is a batcher, and a letter box through which other threads reach it between steps.
#include "anybit/llm/engine.hpp"

#include <mutex>

#include "llm/engine/batcher.hpp"

namespace anybit::llm {

struct Engine::State {
  State(std::shared_ptr<const Model> model, const EngineOptions& options)
      : batcher(std::move(model), options), stats(batcher.stats()) {}

  Batcher batcher;
  /// Covers what follows.
  std::mutex mutex;
  EngineStats stats;
  Batcher::Jobs arrived;
  std::vector<RequestId> cancelled;
  RequestId last_id = 0;
};

Engine::Engine(std::shared_ptr<const Model> model, const EngineOptions& options) {
  if (!model) throw InvalidArgument("engine: the model is null");
  state_ = std::make_unique<State>(std::move(model), options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

RequestId Engine::submit(Request request) {
  Job job = state_->batcher.make_job(std::move(request));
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

std::int64_t Engine::context_length() const { return state_->batcher.context_length(); }

}  // namespace anybit::llm
