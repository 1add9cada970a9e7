// State that cannot simply be rewound: that of recurrent layers, and the keys and values of layers
// that forget what has left their window. A sequence keeps enough of it for a few places, its
// *checkpoints*. It goes back to the nearest and computes the rest again, which gives the same
// bits.
#pragma once

#include <optional>
#include <vector>

#include "anybit/llm/model.hpp"

namespace anybit::llm {

/// The tensors of all such layers. A *cell* is one place in each of them: a whole recurrent state,
/// or one page of the windows.
class CellPool {
 public:
  /// It has no cells yet.
  CellPool(const Model& model, std::int64_t sequences);

  /// A cell that a sequence cannot do without. Throws OutOfMemory.
  std::int32_t take();
  /// One for a checkpoint, unless those have taken their share or the memory limit is near.
  std::optional<std::int32_t> take_spare();
  void release(std::int32_t cell) noexcept { free_.push_back(cell); }

  std::size_t cell_bytes() const { return cell_bytes_; }
  std::size_t held_bytes() const { return (count_ - free_.size()) * cell_bytes_; }
  /// Tensor by tensor.
  void read(std::int32_t cell, std::span<std::byte> to) const;
  void write(std::int32_t cell, std::span<const std::byte> from);
  std::span<const Tensor> tensors() const { return tensors_; }

 private:
  std::vector<Tensor> tensors_;
  std::size_t cell_bytes_;
  std::size_t count_ = 0;
  std::size_t most_;
  std::vector<std::int32_t> free_;
};

/// The cells of one sequence.
class Trail {
 public:
  using TokenSpan = std::span<const std::int32_t>;

  /// Where a batch tells the ops which cells the sequence has.
  struct Places {
    /// For each of its rows, as the recurrent ops take them.
    std::span<std::int32_t> from, to;
    /// Its row of the windows' page table.
    std::span<std::int32_t> pages;
  };

  /// Null for a model that needs none. `step` is that of the key which it will be stored under.
  static std::unique_ptr<Trail> make(const ModelInfo& info, CellPool& pool, std::size_t step = 1);
  Trail(const Trail&) = delete;
  Trail& operator=(const Trail&) = delete;
  virtual ~Trail();

  /// The most tokens, up to `length`, after which it can go on.
  std::size_t reach(std::size_t length = SIZE_MAX) const { return furthest(length); }
  /// Forgets the state of more tokens than `reach(length)`.
  virtual void back_to(std::size_t length) noexcept = 0;
  /// A prompt is about to be read to `end`. Another text has begun with its first `shared` tokens.
  void expect_prompt(std::size_t shared, std::size_t end);

  /// Gives the next rows their cells. It can go back to before each of the last `guesses`. Until
  /// `commit`, it does not count on anything that they write.
  virtual void begin(std::size_t guesses, const Places& places) = 0;
  virtual void commit() = 0;

  /// Takes the cache's last checkpoint within `tokens`, if that gets it further.
  void restore(PrefixCache& prefixes, const CacheKey& key, TokenSpan tokens);
  void store(PrefixCache& prefixes, const CacheKey& key, TokenSpan tokens) const;
  /// As a saved session has it.
  std::vector<std::byte> save() const;
  /// False if that is no state of so many tokens.
  bool load(std::span<const std::byte> saved, std::size_t length);

 protected:
  struct Mark {
    /// The tokens up to the end of what the cell holds.
    std::size_t position;
    std::int32_t cell;
    /// Worth storing, even if it is not the last.
    bool lasting;
  };
  /// The cell that ends at a position, if the prefix cache has it.
  using Find = FunctionRef<Tensor(std::size_t)>;

  explicit Trail(CellPool& pool) : pool_(pool) {}

  virtual std::size_t furthest(std::size_t length) const = 0;
  /// `restore`, for so many tokens.
  virtual void take_from(Find find, std::size_t length) = 0;
  /// Those that are stored, or saved with a session.
  virtual std::vector<Mark> kept(bool with_session) const = 0;
  /// Takes back one of those, which is later than all that it has. False if it cannot be one.
  virtual bool append(std::size_t position, std::span<const std::byte> state) = 0;
  void drop(std::size_t index) noexcept;

  CellPool& pool_;
  /// By position.
  std::vector<Mark> marks_;
  /// Where the prompt parted from another, or 0.
  std::size_t shared_ = 0;
  /// Just before the prompt's end, where the next turn of a chat tends to differ.
  std::size_t near_end_ = 0;
  /// The prefix cache gets checkpoints only at multiples of this.
  std::size_t step_ = 1;
};

std::unique_ptr<Trail> make_recurrent_trail(CellPool& pool);
std::unique_ptr<Trail> make_window_trail(CellPool& pool, const ModelInfo& info);

}  // namespace anybit::llm
