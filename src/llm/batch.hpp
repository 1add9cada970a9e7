// One pass through a model, for pieces of one or more sequences.
#pragma once

#include "anybit/llm/kv_cache.hpp"
#include "llm/trail/trail.hpp"

namespace anybit::llm {

/// The most pages that a plan takes in a KV cache, and the most cells of recurrent state.
inline constexpr std::int64_t kMostPages = std::int64_t{1} << 22;
inline constexpr std::int64_t kMostCells = 1024;

/// The graph's first inputs, all i32. Each layer's state follows. Its one output holds
/// the logits of the wanted rows, or what else the model's task gives.
template <class T>
struct BatchInputs {
  /// A row for each token.
  T tokens, positions, sequences, adapters;
  /// A row for each token whose logits are wanted.
  T wanted_rows, wanted_adapters;
  /// A row for each sequence. The second is for the layers that keep only their window.
  T page_table, window_table;
  /// A row for each token, as the recurrent ops take them.
  T from_cells, to_cells;
  /// A row for each token: 1 in the second text of a pair.
  T segments;
};
inline constexpr std::size_t kBatchInputs = sizeof(BatchInputs<char>);

/// The next tokens of one sequence.
struct Piece {
  std::span<const std::int32_t> tokens;
  /// The position of the first.
  std::size_t start = 0;
  /// So many of the last get logits.
  std::size_t wanted = 0;
  PageList pages = {};
  /// The place of its adapter among the model's, from 1; or 0 for none.
  std::int32_t adapter = 0;
  /// For a model that has cells. It must reach `start`.
  Trail* trail = nullptr;
  /// The last so many tokens may be taken back.
  std::size_t guesses = 0;
  /// The wanted tokens are the first instead.
  bool wants_first = false;
  /// Where the second segment begins among its tokens.
  std::size_t second = SIZE_MAX;
};

/// A copy of a tensor of state, with another number of pages or cells. The new ones are left as
/// they are, since no op uses what it has not written. So they take up no RAM until then.
Tensor resized(const Tensor& old, std::int64_t count);

/// Throws InvalidArgument unless the model can read these tokens after so many others, within a
/// context of this length.
void check_tokens(const ModelInfo& info, std::span<const std::int32_t> tokens, std::size_t after,
                  std::int64_t context);

/// Throws InvalidArgument unless the model generates text.
void expect_generator(const Model& model);

/// The working memory for batches. Running one allocates nothing, but for new cells.
class BatchRunner {
 public:
  BatchRunner(const Model& model, std::int64_t most_pieces);

  /// `logits` has a row for each wanted token, in the order of the pieces.
  void run(std::span<const Piece> pieces, const KvCache& cache, const Tensor& logits);
  /// For the trails of its pieces, which must go before it does.
  CellPool& cells() { return cells_; }

 private:
  const ModelInfo& info_;
  CellPool cells_;
  Executor executor_;
  BatchInputs<Tensor> buffers_;
  std::vector<Tensor> inputs_;
};

}  // namespace anybit::llm
