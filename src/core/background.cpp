#include "core/background.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "anybit/core/error.hpp"

namespace anybit {
namespace {

using Seconds = std::chrono::duration<double>;

/// The owner waits about so long for its turn.
constexpr Seconds kSliceTime(0.03);

/// The work that this thread does, between its slices.
thread_local Background* current_work = nullptr;

}  // namespace

Background::Background(std::function<void()> work)
    : thread_([this, own = std::move(work)] {
        current_work = this;
        try {
          own();
        } catch (...) {
          failure_ = std::current_exception();
        }
        set(has_ended_, true);
      }) {}

Background::~Background() {
  cancel();
  thread_.join();
}

void Background::set(bool& flag, bool value) {
  const std::lock_guard lock(mutex_);
  flag = value;
  changed_.notify_all();
}

bool Background::wait(double seconds) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, Seconds(seconds), [this] { return has_ended_; })) return false;
  if (failure_ && !is_cancelled_) std::rethrow_exception(failure_);
  return true;
}

void Background::interrupt(FunctionRef<void()> own) {
  std::unique_lock lock(mutex_);
  is_held_ = true;
  changed_.wait(lock, [this] { return !is_in_slice_; });
  lock.unlock();
  const auto resume = [](Background* self) { self->set(self->is_held_, false); };
  const std::unique_ptr<Background, decltype(resume)> held(this);
  own();
}

bool Background::run_in_slices(std::int64_t count, std::int64_t step,
                               FunctionRef<void(std::int64_t, std::int64_t)> run) {
  if (current_work == nullptr) return false;
  const auto leave = [](Background* self) {
    current_work = self;
    self->set(self->is_in_slice_, false);
  };
  for (std::int64_t begin = 0, steps = 1; begin < count;) {
    std::unique_lock lock(current_work->mutex_);
    current_work->changed_.wait(lock, [] { return !current_work->is_held_; });
    if (current_work->is_cancelled_) throw Error("the work was cancelled");
    current_work->is_in_slice_ = true;
    lock.unlock();
    const std::unique_ptr<Background, decltype(leave)> slice(std::exchange(current_work, nullptr));
    const std::int64_t end = std::min(count, begin + steps * step);
    const auto start = std::chrono::steady_clock::now();
    run(std::exchange(begin, end), end);
    const double faster = kSliceTime / (std::chrono::steady_clock::now() - start + Seconds(1e-6));
    steps =
        std::max<std::int64_t>(1, static_cast<std::int64_t>(static_cast<double>(steps) * faster));
  }
  return true;
}

}  // namespace anybit
