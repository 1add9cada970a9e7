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

/// All are i32, but for `media`, `embeddings`, `features` and `looked_up`.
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
  /// The rows that a tower has given. For pictures, a row of zeros comes first.
  media,
  /// For a picture's token: 1, and the number of its row in `media`. Both are 0 for other tokens.
  is_media,
  media_rows,
  /// The two further positions by which Qwen rotates: a picture's row, and its column.
  vertical_positions,
  horizontal_positions,
  /// As `PagedAttention` takes it: the end of a token's picture, or of the recording.
  last_seen,
  /// A recording's rows are no tokens of the batch, and have these in place of `places` and
  /// `sequences`.
  media_places,
  media_sequences,
  /// For a drafting head: its tokens' embeddings, and the features of the token before.
  embeddings,
  features,
  /// What `ModelInfo::look_up` gives.
  looked_up,
  /// The numbers of the rows whose results are wanted, and their adapters.
  wanted_rows,
  wanted_adapters,
  /// The pages of each sequence. The second is for the layers that keep only their window.
  page_table,
  window_table,
  /// The pages that follow those of the recording.
  text_table,
};

enum class RowPer : std::uint8_t { token, wanted_token, media_row, sequence };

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
                                    InputRow{"media", RowPer::media_row},
                                    InputRow{"is_media"},
                                    InputRow{"media_rows"},
                                    InputRow{"vertical_positions"},
                                    InputRow{"horizontal_positions"},
                                    InputRow{"last_seen"},
                                    InputRow{"media_places", RowPer::media_row},
                                    InputRow{"media_sequences", RowPer::media_row},
                                    InputRow{"embeddings"},
                                    InputRow{"features"},
                                    InputRow{"looked_up"},
                                    InputRow{"wanted_rows", RowPer::wanted_token},
                                    InputRow{"wanted_adapters", RowPer::wanted_token},
                                    InputRow{"page_table", RowPer::sequence},
                                    InputRow{"window_table", RowPer::sequence},
                                    InputRow{"text_table", RowPer::sequence}};

inline std::optional<Input> find_input(std::string_view name) {
  const auto* found = std::ranges::find(kInputs, name, &InputRow::name);
  if (found == kInputs.end()) return std::nullopt;
  return static_cast<Input>(found - kInputs.begin());
}

}  // namespace anybit::llm
