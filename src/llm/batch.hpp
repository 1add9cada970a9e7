// One pass through a model, for pieces of one or more sequences.
#pragma once

#include "anybit/llm/kv_cache.hpp"

namespace anybit::llm {

/// The most pages that a plan takes in a KV cache.
inline constexpr std::int64_t kMostPages = std::int64_t{1} << 22;

/// The graph's first inputs, all i32. Each layer's keys and values follow. Its one output holds
/// the logits of the wanted rows.
template <class T>
struct BatchInputs {
  /// A row for each token.
  T tokens, positions, sequences, adapters;
  /// A row for each token whose logits are wanted.
  T wanted_rows, wanted_adapters;
  /// A row for each sequence.
  T page_table;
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
};

/// Throws InvalidArgument unless the model can read these tokens after so many others, within a
/// context of this length.
void check_tokens(const ModelInfo& info, std::span<const std::int32_t> tokens, std::size_t after,
                  std::int64_t context);

/// The working memory for batches. Running one allocates nothing.
class BatchRunner {
 public:
  BatchRunner(const Model& model, std::int64_t most_pieces);

  /// `logits` has a row for each wanted token, in the order of the pieces.
  void run(std::span<const Piece> pieces, const KvCache& cache, const Tensor& logits);

 private:
  Executor executor_;
  BatchInputs<Tensor> buffers_;
  std::vector<Tensor> inputs_;
};

}  // namespace anybit::llm
