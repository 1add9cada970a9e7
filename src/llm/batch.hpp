// One pass through a model, for pieces of one or more sequences.
#pragma once

#include "llm/batch_inputs.hpp"
#include "llm/media/prompt_media.hpp"
#include "llm/state/sequence_state.hpp"

namespace anybit::llm {

/// The tokens of one sequence that follow those which it has computed.
struct Piece {
  SequenceState* state;
  TokenSpan tokens;
  /// So many of the tokens get results: the last ones, but for `after_wanted` more.
  std::size_t wanted = 0;
  /// The last so many tokens are drafts, and may be taken back.
  std::size_t drafts = 0;
  std::size_t after_wanted = 0;
  /// Where the second text of a pair begins among the tokens.
  std::size_t second = SIZE_MAX;
  /// Each token's position, if that is not its place in the sequence.
  TokenSpan positions = {};
  /// For a drafting head: each has a row for each token.
  std::span<const float> embeddings = {}, features = {};
  /// It has the rows of those tokens that are of a picture or a recording.
  const PromptMedia* media = nullptr;
};

/// Throws InvalidArgument unless the model can read these tokens after so many others, within a
/// context of this length.
void check_tokens(const ModelInfo& info, TokenSpan tokens, std::size_t after, std::int64_t context,
                  bool has_media = false);

/// Gives the model. Throws InvalidArgument unless it generates text.
const Model& expect_generator(const std::shared_ptr<const Model>& model);

/// The working memory for batches. Running one allocates nothing, unless a state has to grow.
class BatchRunner {
 public:
  /// The pieces' states are in `pool`. If the model borrows its state, that is the lender's pool,
  /// and a piece is one token, which takes the last computed place again and leaves the state as it
  /// is.
  BatchRunner(const Model& model, StatePool& pool, std::int64_t most_pieces);

  /// There is a result for each output of the graph but `kFeatures`, with a row for each wanted
  /// token, in the order of the pieces. If it throws, the states have not gone on. A result whose
  /// output has a device may be undefined, and is then left there.
  void run(std::span<const Piece> pieces, std::span<const Tensor> results);
  void run(std::span<const Piece> pieces, const Tensor& results) { run(pieces, {&results, 1}); }
  /// Appends any number of tokens to one sequence, after it has computed all that it has. The last
  /// of them get `results`, as many as that has rows.
  void feed(SequenceState& state, TokenSpan tokens, const Tensor& results,
            const Progress& progress = {}, std::size_t drafts = 0);

  /// That of the last run, for its wanted tokens.
  Tensor device_result(std::size_t index) const {
    return executor_.device_output(index).slice(0, wanted_);
  }
  /// The output `kFeatures` of the last run, on the host, with a row for each token.
  Tensor features() const;
  /// For an input of the graph that is no `Input`, by its number.
  void bind(std::size_t input, Tensor tensor) { inputs_.at(input) = std::move(tensor); }
  Executor& executor() { return executor_; }
  StatePool& pool() { return pool_; }

 private:
  /// By `RowPer`.
  using Counts = std::array<std::size_t, 4>;

  /// Empty if the graph does not have this input.
  template <class T = std::int32_t>
  std::span<T> rows(Input input, std::size_t first, std::size_t count = 1) const;
  bool borrows() const { return !info_.borrowed_state.empty(); }
  void fill(Input input, std::size_t first, std::size_t count, const auto& value_at) const;
  void add(const Piece& piece, Counts& counts);
  /// Puts the row of the medium at a place into `Input::media`, and gives its offsets.
  std::array<std::int64_t, 3> add_media_row(const Piece& piece, std::size_t place,
                                            Counts& counts) const;
  /// Gives how many of the piece's tokens are of the recording.
  std::size_t add_recording(const Piece& piece, Counts& counts) const;
  /// For a piece whose first token is at `start`, once its positions are filled in.
  void add_pictures(const Piece& piece, std::size_t start, Counts& counts) const;
  void pad(Counts& counts, SequenceState& padding);

  const Plan& plan_;
  StatePool& pool_;
  const ModelInfo& info_;
  Executor executor_;
  struct Buffer {
    Tensor tensor;
    /// Among the graph's inputs.
    std::size_t place = 0;
  };
  /// By `Input`.
  std::array<Buffer, kInputs.size()> buffers_;
  std::vector<Tensor> inputs_, outputs_;
  /// What the buffers hold.
  Counts most_{SIZE_MAX, SIZE_MAX, SIZE_MAX, SIZE_MAX};
  std::int64_t rows_ = 0, wanted_ = 0;
  /// Undefined if the graph has no such output.
  Tensor features_;
  /// For a plan that is replayed, the sequence of the rows that pad a batch. Between runs it is
  /// empty.
  std::optional<SequenceState> padding_;
};

}  // namespace anybit::llm
