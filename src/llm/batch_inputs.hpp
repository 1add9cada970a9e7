// What a batch can tell a graph. An architecture asks for those that it needs, by `Input`, and the
// graph then has an input of that name.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace anybit::llm {

/// The plan that takes the pooled vectors of texts, if the model has one.
inline constexpr const char* kPooledPlan = "pooled";

/// The output, after the logits, of a model that has a drafting head: what that reads of each
/// token.
inline constexpr const char* kFeatures = "features";
/// A head's plans besides its layers. Each maps rows to rows, and is the model's if it has the
/// model's weights. Only the first and the last are always there.
///
///   token ──► kEmbeddingPlan ──┐            ┌─► kLikelyPlan ──► logits of the first tokens
///                              ├─► layers ──┼─► kLogitsPlan ──► logits of all
///   features ──► kFusionPlan ──┘            └─► features, for the next draft token
inline constexpr const char* kEmbeddingPlan = "embedding";
inline constexpr const char* kFusionPlan = "fusion";
inline constexpr const char* kLikelyPlan = "likely logits";
inline constexpr const char* kLogitsPlan = "logits";

/// All are i32, but for `embeddings`, `features` and `looked_up`.
enum class Input : std::uint8_t {
  tokens,
  /// What a token is rotated by, or which row of a table of positions it gets.
  positions,
  /// A token's place in its sequence, and so in the cache.
  places,
  /// Which of the batch's sequences a token belongs to.
  sequences,
  /// As `add_lora` takes them.
  adapters,
  /// 1 in the second text of a pair.
  segments,
  /// As the recurrent ops take them.
  from_cells,
  to_cells,
  /// 1 for a row that comes as an embedding, in place of its token's; and those rows, with zeros
  /// for the others.
  is_embedded,
  embeddings,
  /// For a drafting head: those of the token before.
  features,
  /// What `ModelInfo::look_up` gives.
  looked_up,
  /// The numbers of the rows whose results are wanted, and their adapters.
  wanted_rows,
  wanted_adapters,
  /// The pages of each sequence. The second is for the layers that keep only their window.
  page_table,
  window_table,
};

enum class RowPer : std::uint8_t { token, wanted_token, sequence };

struct InputRow {
  std::string_view name;
  RowPer rows = RowPer::token;
};

/// In the order of `Input`.
inline constexpr std::array kInputs{InputRow{"tokens"},
                                    InputRow{"positions"},
                                    InputRow{"places"},
                                    InputRow{"sequences"},
                                    InputRow{"adapters"},
                                    InputRow{"segments"},
                                    InputRow{"from_cells"},
                                    InputRow{"to_cells"},
                                    InputRow{"is_embedded"},
                                    InputRow{"embeddings"},
                                    InputRow{"features"},
                                    InputRow{"looked_up"},
                                    InputRow{"wanted_rows", RowPer::wanted_token},
                                    InputRow{"wanted_adapters", RowPer::wanted_token},
                                    InputRow{"page_table", RowPer::sequence},
                                    InputRow{"window_table", RowPer::sequence}};

inline std::optional<Input> find_input(std::string_view name) {
  const auto* found = std::ranges::find(kInputs, name, &InputRow::name);
  if (found == kInputs.end()) return std::nullopt;
  return static_cast<Input>(found - kInputs.begin());
}

}  // namespace anybit::llm
