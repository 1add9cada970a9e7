// The pages of one sequence, in order. In layers with a window, some of them are gone.
#pragma once

#include "llm/state/state_pool.hpp"

namespace anybit::llm {

/// A copy shares the pages, until one of the two writes to them.
class PageTable {
 public:
  /// A token sees `window` positions, or all with 0.
  explicit PageTable(SlotPool& pool, std::size_t window = 0) : pool_(pool), window_(window) {}
  PageTable(const PageTable&) = default;
  PageTable(PageTable&&) = default;
  /// The end goes first, so that idle pages are given up before those that lead to them.
  ~PageTable() { truncate(0); }

  std::size_t size() const { return pages_.size(); }
  bool has(std::size_t page) const { return page < pages_.size() && pages_[page]; }
  const Slot& operator[](std::size_t page) const { return pages_[page]; }
  void set(std::size_t page, Slot slot);
  void share(std::size_t page, const Digest& name) {
    if (has(page)) pool_.share(pages_[page], name);
  }
  /// Keeps only the pages that the first `length` positions are in.
  void truncate(std::size_t length) noexcept;

  /// How many slots `make_writable` would take.
  std::size_t missing(std::size_t first, std::size_t end) const;
  /// Gives positions [first, end) pages that no other sequence has. Throws OutOfMemory.
  void make_writable(std::size_t first, std::size_t end);
  /// As `paged_attention` takes it. A page that is gone gets the number 0, which no query reads.
  void list(std::span<std::int32_t> row, std::size_t end) const;

  /// The first page that the token at `position` sees.
  std::size_t first_seen(std::size_t position) const {
    return window_ == 0 ? 0 : (position + 1 - std::min(position + 1, window_)) / kPageTokens;
  }
  /// The last position, from `least` to `most`, for which every page that it sees `is_there`.
  std::size_t last_whole(std::size_t least, std::size_t most,
                         FunctionRef<bool(std::size_t page)> is_there) const;

  /// Copies a run of positions out. A segment has them tensor by tensor, as docs/formats.md says.
  void read(const PrefixCache::Segment& to) const;
  /// Copies positions [first, end) of a segment in. They must be writable.
  void write(const PrefixCache::Segment& from, std::size_t first, std::size_t end);

 private:
  SlotPool& pool_;
  std::size_t window_;
  std::vector<Slot> pages_;
};

}  // namespace anybit::llm
