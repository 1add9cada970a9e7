#include "llm/engine/page_pool.hpp"

#include <algorithm>
#include <utility>

namespace anybit::llm {

bool PagePool::share(const Digest& name, Pages& pages) {
  const auto found = named_.find(name);
  if (found == named_.end()) return false;
  Page& page = at(pages.emplace_back(found->second));
  if (page.holders++ == 0) idle_.erase(page.since);
  return true;
}

bool PagePool::add_page() {
  if (pages_.size() >= most_) return false;
  // Memory that is not written yet takes up no RAM, so large steps cost little, and copy less.
  for (std::size_t more = std::max(pages_.size(), spare_ / 8 + 1);
       std::ssize(pages_) == cache_.pages(); more /= 4) {
    if (more == 0) return false;
    try {
      cache_.grow_to(static_cast<std::int64_t>(std::min(pages_.size() + more, most_)));
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): a smaller step may fit.
    }
  }
  pages_.emplace_back();
  free_.insert(static_cast<std::int32_t>(pages_.size() - 1));
  return true;
}

bool PagePool::free_idle_page() {
  if (idle_.empty()) return false;
  const std::int32_t oldest = idle_.extract(idle_.begin()).mapped();
  if (const auto name = std::exchange(at(oldest).name, std::nullopt)) named_.erase(*name);
  free_.insert(oldest);
  return true;
}

bool PagePool::extend(Pages& pages, std::size_t tokens) {
  while (pages.size() * kPageTokens < tokens) {
    const bool found =
        !free_.empty() || (pages_.size() < spare_ && add_page()) || free_idle_page() || add_page();
    if (!found) return false;
    at(pages.emplace_back(*free_.begin())).holders = 1;
    free_.erase(free_.begin());
  }
  return true;
}

void PagePool::name(std::int32_t page, const Digest& name) {
  if (named_.try_emplace(name, page).second) at(page).name = name;
}

void PagePool::release(Pages& pages) {
  for (; !pages.empty(); pages.pop_back()) {
    Page& page = at(pages.back());
    if (--page.holders > 0) continue;
    if (page.name) {
      idle_[page.since = ++clock_] = pages.back();
    } else {
      free_.insert(pages.back());
    }
  }
}

}  // namespace anybit::llm
