#include "llm/state/page_table.hpp"

#include <algorithm>
#include <cstring>

#include "anybit/core/parallel.hpp"

namespace anybit::llm {
namespace {

enum class Direction : bool { out_of_pages, into_pages };

/// Positions [first, end) of a sequence, and the segment that they are copied to or from.
struct Exchange {
  Direction direction;
  const PrefixCache::Segment& segment;
  std::size_t first, end;
  const PageTable& pages;

  /// A page is [lines, kPageTokens, unit], and the segment's part [lines, segment.count, unit].
  void with(const SlotPool::Part& part, std::byte* flat_part) const {
    const auto& [declared, tensor] = part;
    const auto unit = static_cast<std::size_t>(size_of(tensor.dtype()) * declared.run);
    const std::size_t lines = declared.slot.bytes() / kPageTokens / unit;
    for (std::size_t from = first, to = 0; from < end; from = to) {
      to = std::min(end, from / kPageTokens * kPageTokens + kPageTokens);
      const Tensor there = tensor.slice(pages[from / kPageTokens].index(), 1);
      const Tensor here = there.to(nullptr);
      for (std::size_t line = 0; line < lines; ++line) {
        std::byte* paged = here.raw() + (line * kPageTokens + from % kPageTokens) * unit;
        std::byte* flat = flat_part + (line * segment.count + from - segment.first) * unit;
        if (direction == Direction::into_pages) std::swap(paged, flat);
        std::memcpy(flat, paged, (to - from) * unit);
      }
      if (direction == Direction::into_pages && tensor.device() != nullptr) copy(here, there);
    }
  }

  void with_all(std::span<const SlotPool::Part> parts) const {
    if (first >= end) return;
    parallel_for(std::ssize(parts), 1, [&](std::int64_t begin, std::int64_t last) {
      std::byte* flat = segment.bytes.data();
      for (std::size_t i = 0; std::cmp_less(i, last); ++i) {
        if (std::cmp_greater_equal(i, begin)) with(parts[i], flat);
        flat += segment.count * parts[i].declared.slot.bytes() / kPageTokens;
      }
    });
  }
};

}  // namespace

void PageTable::set(std::size_t page, Slot slot) {
  pages_.resize(std::max(pages_.size(), page + 1));
  pages_[page] = std::move(slot);
}

void PageTable::truncate(std::size_t length) noexcept {
  while (pages_.size() > pages_for(length)) pages_.pop_back();
}

std::size_t PageTable::missing(std::size_t first, std::size_t end) const {
  std::size_t count = 0;
  for (std::size_t page = first / kPageTokens; first < end && page < pages_for(end); ++page)
    count += !has(page) || pages_[page].has_other_holders() ? 1 : 0;
  return count;
}

void PageTable::make_writable(std::size_t first, std::size_t end) {
  pool_.reserve(missing(first, end));
  pages_.resize(std::max(pages_.size(), pages_for(end)));
  for (std::size_t page = first / kPageTokens; first < end && page < pages_for(end); ++page)
    pool_.make_writable(pages_[page]);
}

void PageTable::list(std::span<std::int32_t> row, std::size_t end) const {
  for (std::size_t page = 0; page < std::min(row.size(), pages_for(end)); ++page)
    row[page] = has(page) ? pages_[page].index() : 0;
}

std::size_t PageTable::last_whole(std::size_t least, std::size_t most,
                                  FunctionRef<bool(std::size_t)> is_there) const {
  for (std::size_t page = pages_for(most); most > least && page > first_seen(most);) {
    if (!is_there(--page)) most = page * kPageTokens;
  }
  return std::max(least, most);
}

void PageTable::read(const PrefixCache::Segment& to) const {
  Exchange{Direction::out_of_pages, to, to.first, to.first + to.count, *this}.with_all(
      pool_.parts());
}

void PageTable::write(const PrefixCache::Segment& from, std::size_t first, std::size_t end) {
  Exchange{Direction::into_pages, from, first, end, *this}.with_all(pool_.parts());
}

}  // namespace anybit::llm
