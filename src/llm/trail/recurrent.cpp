// A cell holds the whole state after some number of tokens.
//
// While a prompt is read, a checkpoint is kept every 256 tokens, and older ones are thinned out. So
// to go back n tokens into a prompt takes at most n or 256 more, and a long one keeps about a
// dozen.
#include <algorithm>

#include "llm/trail/trail.hpp"

namespace anybit::llm {
namespace {

class RecurrentTrail final : public Trail {
 public:
  explicit RecurrentTrail(CellPool& pool) : Trail(pool) {
    marks_.reserve(2 * static_cast<std::size_t>(Model::kBatchSequences));
  }

  void back_to(std::size_t length) noexcept override {
    while (marks_.size() > committed_ || (!marks_.empty() && marks_.back().position > length))
      drop(marks_.size() - 1);
    committed_ = marks_.size();
  }

  void begin(std::size_t guesses, const Places& places) override {
    back_to(SIZE_MAX);
    const std::size_t last_step = reach() / step_ * step_;
    for (std::size_t i = marks_.size(); i-- > 1;) {
      if (!marks_[i - 1].lasting && marks_[i - 1].position != last_step) drop(i - 1);
    }
    committed_ = marks_.size();
    for (std::size_t row = 0; row < places.from.size(); ++row) {
      places.from[row] = marks_.empty() ? -1 : marks_.back().cell;
      if (marks_.empty()) {
        marks_.push_back({1, pool_.take(), false});
      } else {
        advance(row + guesses >= places.from.size());
      }
      places.to[row] = marks_.back().cell;
    }
  }

  void commit() override {
    const auto lasting = std::ranges::find(marks_.rbegin(), marks_.rend(), true, &Mark::lasting);
    if (lasting != marks_.rend()) thin_out(static_cast<std::size_t>(marks_.rend() - lasting) - 1);
    committed_ = marks_.size();
  }

 private:
  static constexpr std::size_t kInterval = 256;

  /// The next state takes the place of the last, unless that is to be kept.
  void advance(bool keeps) {
    Mark& last = marks_.back();
    const std::size_t at = last.position;
    if (at <= near_end_ && (at == near_end_ || at == shared_ || at % kInterval == 0))
      last.lasting = true;
    keeps |= step_ > 1 && at > near_end_ && at % step_ == 0;
    const auto spare = keeps || last.lasting ? pool_.take_spare() : std::nullopt;
    const Mark next{at + 1, spare.value_or(last.cell), false};
    if (!spare) marks_.pop_back();
    committed_ = std::min(committed_, marks_.size());
    marks_.push_back(next);
  }

  /// One goes if the gap that it leaves is small beside the way from there to the last.
  void thin_out(std::size_t last) {
    const std::size_t end = marks_[last].position;
    for (std::size_t i = last; i-- > 0;) {
      const std::size_t after = marks_[i + 1].position;
      const std::size_t gap = after - (i == 0 ? 0 : marks_[i - 1].position);
      if (gap <= std::max(kInterval, end - after) && marks_[i].position != shared_) drop(i);
    }
  }

  std::size_t furthest(std::size_t length) const override {
    std::size_t found = 0;
    for (const Mark& mark : std::span(marks_).first(committed_)) {
      if (mark.position <= length) found = mark.position;
    }
    return found;
  }

  // Each position that is tried would otherwise be computed, which takes far longer.
  void take_from(Find find, std::size_t length) override {
    for (std::size_t position = length / step_ * step_; position > reach(); position -= step_) {
      const Tensor state = find(position);
      if (state.defined()) append(position, {state.raw(), state.bytes()});
    }
  }

  std::vector<Mark> kept(bool with_session) const override {
    std::vector<Mark> all(marks_.begin(), marks_.begin() + static_cast<std::ptrdiff_t>(committed_));
    const std::size_t last_step = reach() / step_ * step_;
    std::erase_if(all,
                  [&](const Mark& mark) { return !mark.lasting && mark.position != last_step; });
    if (with_session && all.size() > 2) all.erase(all.begin(), all.end() - 2);
    return all;
  }

  bool append(std::size_t position, std::span<const std::byte> state) override {
    back_to(SIZE_MAX);
    marks_.push_back({position, pool_.take(), true});
    pool_.write(marks_.back().cell, state);
    commit();
    return true;
  }

  /// The marks from here on are being written.
  std::size_t committed_ = 0;
};

}  // namespace

std::unique_ptr<Trail> make_recurrent_trail(CellPool& pool) {
  return std::make_unique<RecurrentTrail>(pool);
}

}  // namespace anybit::llm
