// All that a model keeps of one sequence. A layer keeps one of three kinds of state, in any mix:
//
//   pages       ▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓
//   a window    ·····▓▓▓▓▓▓············▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓··········▓▓▓▓▓▓▓▓▓
//   recurrent              ●       ●        ●    ●     ●                  ●
//                          │                  ├── 512 ─┤                  │
//              another prompt parts here        the prompt's end         now
//
// Only pages can be cut at any token. The other two kinds go back to a *checkpoint*, a place that
// they have kept enough for, and the tokens from there on are computed again. That gives the same
// bits.
#pragma once

#include "llm/state/page_table.hpp"
#include "llm/state/recurrent_states.hpp"

namespace anybit::llm {

using TokenSpan = std::span<const std::int32_t>;
struct SavedState;

/// A copy is a fork: the two share their memory, and each copies a slot before it writes to it.
class SequenceState {
 public:
  /// `adapter` is one of the model's by its name, and `scope` as in `Request`. It does not touch
  /// the pool yet, so any thread may make one. Throws InvalidArgument.
  explicit SequenceState(StatePool& pool, const std::string& adapter = {},
                         const std::optional<std::string>& scope = {});
  /// For a drafter, which shares only what `followed`, of another model, may share.
  SequenceState(StatePool& pool, const SequenceState& followed);

  const Tokens& tokens() const { return tokens_; }
  /// How many of those it can go on from. The pages have the rest too.
  std::size_t computed() const { return computed_; }
  /// What `computed` would be after `rewind(length)`.
  std::size_t reach(std::size_t length) const;
  /// With the tokens that it has.
  std::size_t common_prefix(TokenSpan text) const;
  const CacheKey& key() const { return key_; }
  /// The place of its adapter among the model's, from 1; or 0 for none.
  std::int32_t adapter() const { return adapter_; }

  /// From now on, `tokens()` stays where it is, however it grows.
  void pin_tokens() { tokens_.reserve(static_cast<std::size_t>(pool_.info.planned_positions)); }
  /// The bytes that `reserve` would take.
  std::size_t bytes_to_reserve(std::size_t end) const {
    return pages_.missing(computed_, end) * pool_.pages.slot_bytes();
  }
  /// What a sequence of this length tends to hold besides its pages.
  std::size_t bytes_beside_pages(std::size_t length) const;
  /// Takes the pages for the positions up to `end`, and what else the next pass cannot do without.
  /// Throws OutOfMemory.
  void reserve(std::size_t end);
  /// Keeps only the first `length` tokens, and gives up the pages that it has reserved beyond them.
  void rewind(std::size_t length) noexcept;

  /// A prompt is about to be read to `end`, so checkpoints are worth keeping. If the state has
  /// tokens well past `computed()`, another text has parted from the prompt after those.
  void expect_prompt(std::size_t end);
  /// Another text parts from this one at a position that is still to be computed.
  void expect_fork(std::size_t position);

  /// Where a batch tells the ops which slots the sequence has. Any may be empty.
  struct Places {
    /// Its rows of the two page tables.
    std::span<std::int32_t> pages, window_pages;
    /// For each of its tokens, as the recurrent ops take them.
    std::span<std::int32_t> from, to;
  };
  /// Before a pass over the `count` tokens after `computed()`, of which the last `drafts` may be
  /// taken back. It fills in `from` and `to`. Either `commit` follows, with those tokens, or
  /// `rewind`.
  void begin(std::size_t count, std::size_t drafts, const Places& places);
  /// Fills in the page tables, for the positions up to `end`.
  void list_pages(std::size_t end, const Places& places) const;
  void commit(TokenSpan tokens);

  /// Comes to hold the longest beginning of `text` that it has, or that it finds in the pool or in
  /// `cache`, which may be null. The bits are those of a cold run.
  void restore(TokenSpan text, PrefixCache* cache);
  void store(PrefixCache& cache) const;
  /// Lets the pool's other sequences find its full pages and its checkpoints. One that has `ended`
  /// also leaves its last recurrent state.
  void share(bool ended = false);

  /// The bytes of a saved session. These two are in saved_state.cpp.
  std::vector<std::uint8_t> save() const;
  /// For an empty state. It gives false, and stays empty, if the saved one was computed in another
  /// way, such as with another precision. Throws FormatError or InvalidArgument.
  bool load(const SavedState& saved);

 private:
  bool has_both_checkpoints() const { return pool_.windows.is_used() && pool_.recurrent.is_used(); }
  void forget_old_window_pages();
  /// A page's name stands for the key, and for all tokens of `text` up to the page's end.
  Digest name_of(std::size_t page, TokenSpan text);
  void restore_pages(TokenSpan text, PrefixCache* cache);
  void restore_checkpoint(PrefixCache* cache);
  /// Calls `visit(pool, position, slot)` for the window pages and recurrent states worth storing.
  void for_each_checkpoint(
      FunctionRef<void(const SlotPool&, std::size_t position, const Slot&)> visit) const;
  CacheKey key_of_checkpoints(const SlotPool& pool) const;

  StatePool& pool_;
  CacheKey key_;
  /// Of the weights and the adapter.
  Digest weights_;
  std::int32_t adapter_ = 0;
  Tokens tokens_;
  std::size_t computed_ = 0;
  PageTable pages_, window_;
  RecurrentStates recurrent_;
  Landmarks landmarks_;
  /// Of the first pages, as far as they were asked for.
  std::vector<Digest> names_;
  std::size_t shared_pages_ = 0;
};

}  // namespace anybit::llm
