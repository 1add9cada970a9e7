// The pictures or the recording of one prompt. Each of their rows becomes a negative token, which
// has 30 bits of a digest of the medium, the tower and the row's number. So pages, checkpoints and
// the prefix cache tell media apart as they do texts.
#pragma once

#include "anybit/llm/request.hpp"

namespace anybit::llm {

inline bool is_media(std::int32_t token) { return token < 0; }
/// Whether the next token has the same position as this one. A picture of Qwen's takes as many
/// positions as its longer side has rows, and a recording takes none.
inline bool holds_position(std::int32_t token) { return token < 0 && (token & 1) != 0; }

class PromptMedia {
 public:
  struct Item {
    Medium medium;
    Digest digest;
    /// Where its rows are in the prompt, and how many of them lie side by side.
    std::vector<std::size_t> places;
    std::int64_t columns;
    /// Undefined before the tower has run, and after they have been read.
    Tensor rows = {};
  };
  struct Row {
    std::span<const float> values;
    /// Its three coordinates, from the position that counting the tokens gives it.
    std::array<std::int64_t, 3> offsets;
  };

  /// Replaces each `kMediaToken` of the prompt. Throws InvalidArgument or Unsupported.
  PromptMedia(Request& request, const ModelInfo& info);

  /// How much of a prefix that has the prompt's first `length` tokens is surely the prompt's. Too
  /// few of a medium's tokens might agree by chance.
  std::size_t sure_of(std::size_t length) const;
  /// The first item whose rows are missing for the places from `start` on, or null. It frees the
  /// rows before there.
  Item* next_missing(std::size_t start);
  bool lacks_row_at(std::size_t place) const;
  /// How far a pass from `start` can go, if it would like to go to `end`. It stops before rows that
  /// are missing, and parts none that see each other.
  std::size_t end_of_pass(std::size_t start, std::size_t end) const;
  /// The rows from `start` on that are there and must go in one pass; or 0.
  std::size_t rows_together(std::size_t start) const;
  /// For the place of a row that is there.
  Row row_at(std::size_t place) const;

 private:
  /// The first that has a row at `place` or later.
  std::vector<Item>::const_iterator item_from(std::size_t place) const;

  const TowerInfo* tower_;
  std::vector<Item> items_;
};

}  // namespace anybit::llm
