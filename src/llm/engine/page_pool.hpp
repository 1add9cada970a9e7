// Who has which page of an engine's KV cache.
//
// A full page gets a name, which stands for all tokens up to its end, and never changes again. So
// any sequence that begins with those tokens can share it. A named page that nobody holds is
// *idle*: it stays until its memory is needed.
#pragma once

#include <map>
#include <set>

#include "anybit/llm/kv_cache.hpp"

namespace anybit::llm {

class PagePool {
 public:
  using Pages = std::vector<std::int32_t>;

  /// It grows to `most` pages for those that are held, and to `spare` to keep idle ones.
  PagePool(const Model& model, std::size_t most, std::size_t spare)
      : cache_(model), most_(most), spare_(spare) {}

  KvCache& cache() { return cache_; }
  std::size_t limit() const { return most_; }
  std::size_t idle() const { return idle_.size(); }
  std::size_t held() const { return pages_.size() - free_.size() - idle_.size(); }

  /// Appends the page of this name, if there is one.
  bool share(const Digest& name, Pages& pages);
  /// Appends pages of their own until they hold so many tokens. False if there are too few.
  bool extend(Pages& pages, std::size_t tokens);
  /// Unless another page has that name already.
  void name(std::int32_t page, const Digest& name);
  /// The end of a sequence is then given up before its beginning.
  void release(Pages& pages);

 private:
  struct Page {
    int holders = 0;
    std::optional<Digest> name;
    /// When it became idle.
    std::uint64_t since = 0;
  };

  Page& at(std::int32_t page) { return pages_[static_cast<std::size_t>(page)]; }
  bool add_page();
  bool free_idle_page();

  KvCache cache_;
  std::size_t most_;
  std::size_t spare_;
  std::vector<Page> pages_;
  std::set<std::int32_t> free_;
  /// By `since`.
  std::map<std::uint64_t, std::int32_t> idle_;
  std::map<Digest, std::int32_t> named_;
  std::uint64_t clock_ = 0;
};

}  // namespace anybit::llm
