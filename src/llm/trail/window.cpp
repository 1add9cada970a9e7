// A cell holds one page of keys and values. A sequence can go on from any position whose window it
// still has, and keeps three stretches of pages, which may overlap:
//
//   ······▓▓▓▓▓▓·········▓▓▓▓▓▓▓▓▓▓▓▓···········▓▓▓▓▓▓
//               │              ├ 512 ┤                │
//     parted from another    the prompt's end        now
#include <algorithm>

#include "anybit/llm/kv_cache.hpp"
#include "llm/trail/trail.hpp"

namespace anybit::llm {
namespace {

class WindowTrail final : public Trail {
 public:
  WindowTrail(CellPool& pool, const ModelInfo& info)
      : Trail(pool), window_(static_cast<std::size_t>(info.window)) {
    const auto most =
        std::min(3 * window_ + 2 * kDepth, static_cast<std::size_t>(info.planned_positions));
    marks_.reserve(most / kPageTokens + 8);
  }

  void back_to(std::size_t length) noexcept override {
    length_ = reach(length);
    while (!marks_.empty() && marks_.back().position >= length_ + kPageTokens)
      drop(marks_.size() - 1);
  }

  // The entries of the table for pages that are gone stay as they are: no op reads those.
  void begin(std::size_t /*guesses*/, const Places& places) override {
    back_to(length_);
    for (std::size_t i = marks_.size(); i-- > 0;) {
      if (!is_needed(marks_[i].position)) drop(i);
    }
    coming_ = length_ + places.from.size();
    for (std::size_t end = page_start(length_) + kPageTokens; end < coming_ + kPageTokens;
         end += kPageTokens) {
      if (!has(end)) marks_.push_back({end, pool_.take(), true});
    }
    for (const Mark& page : marks_) places.pages[page.position / kPageTokens - 1] = page.cell;
  }

  void commit() override { length_ = coming_; }

 private:
  /// How far it can go back into a prompt.
  static constexpr std::size_t kDepth = 512;

  static std::size_t page_start(std::size_t position) { return position - position % kPageTokens; }
  /// Where the first page ends that the token at `position` sees.
  std::size_t first_end(std::size_t position) const {
    return page_start(position + 1 - std::min(position + 1, window_)) + kPageTokens;
  }
  bool has(std::size_t end) const {
    return std::ranges::binary_search(marks_, end, {}, &Mark::position);
  }

  /// Only whole pages are stored, so each stretch has the window of a page's start.
  bool is_needed(std::size_t end) const {
    const auto serves = [&](std::size_t first, std::size_t last) {
      return end >= first_end(page_start(first)) && end < last + kPageTokens;
    };
    return serves(length_, length_) || serves(shared_, shared_) ||
           serves(near_end_ - std::min(near_end_, kDepth), near_end_);
  }

  /// The last position, from `least` to `most`, whose window has no page that is missing.
  std::size_t last_whole(std::size_t least, std::size_t most,
                         FunctionRef<bool(std::size_t)> is_there) const {
    for (std::size_t end = page_start(most + kPageTokens - 1);
         most > least && end >= first_end(most); end -= kPageTokens) {
      if (!is_there(end)) most = end - kPageTokens;
    }
    return std::max(least, most);
  }

  std::size_t furthest(std::size_t length) const override {
    return last_whole(0, std::min(length, length_), [&](std::size_t end) { return has(end); });
  }

  void take_from(Find find, std::size_t length) override {
    std::vector<std::pair<std::size_t, Tensor>> found;
    const std::size_t own = page_start(length_);
    const std::size_t best = last_whole(length_, page_start(length), [&](std::size_t end) {
      if (end <= own && has(end)) return true;
      if (!found.emplace_back(end, find(end)).second.defined()) found.clear();
      return !found.empty();
    });
    if (best == length_) return;
    if (own < length_) drop(marks_.size() - 1);  // It was never filled.
    std::ranges::reverse(found);
    for (const auto& [end, page] : found) append(end, {page.raw(), page.bytes()});
  }

  std::vector<Mark> kept(bool /*with_session*/) const override {
    return {marks_.begin(), std::ranges::upper_bound(marks_, length_, {}, &Mark::position)};
  }

  bool append(std::size_t position, std::span<const std::byte> state) override {
    if (position != page_start(position)) return false;
    auto page = std::ranges::lower_bound(marks_, position, {}, &Mark::position);
    if (!has(position)) page = marks_.insert(page, {position, pool_.take(), true});
    pool_.write(page->cell, state);
    length_ = std::max(length_, position);
    return true;
  }

  std::size_t window_;
  /// The positions that have been computed, and those of the batch that is running.
  std::size_t length_ = 0, coming_ = 0;
};

}  // namespace

std::unique_ptr<Trail> make_window_trail(CellPool& pool, const ModelInfo& info) {
  return std::make_unique<WindowTrail>(pool, info);
}

}  // namespace anybit::llm
