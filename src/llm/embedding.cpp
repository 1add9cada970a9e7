#include "anybit/llm/embedding.hpp"

#include <cmath>
#include <numeric>

#include "core/text.hpp"
#include "llm/batch.hpp"

namespace anybit::llm {
namespace {

void divide(std::span<float> vector, double divisor) {
  for (float& element : vector) element = static_cast<float>(element / std::max(divisor, 1e-12));
}

void normalize(std::span<float> vector) {
  divide(vector, std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0)));
}

std::int64_t width_of_states(const Model& model) {
  const ir::Graph& graph = model.plan()->graph();
  return graph.type(graph.outputs().front()).shape.columns();
}

/// Pools the states of one text's tokens, one after the other.
class Pool {
 public:
  Pool(const EmbedOptions& options, std::span<float> vector) : options_(options), vector_(vector) {
    std::ranges::fill(vector_, options.pooling == Pooling::max ? -INFINITY : 0);
  }

  void add(const float* state, std::size_t position) {
    if (position < options_.skip || (options_.pooling == Pooling::cls && weights_ > 0)) return;
    const float weight =
        options_.pooling == Pooling::weightedmean ? static_cast<float>(position + 1) : 1;
    weights_ += weight;
    if (options_.pooling == Pooling::max) {
      for (float& most : vector_) most = std::max(*state++, most);
    } else {
      for (float& sum : vector_) sum += weight * *state++;
    }
  }

  void finish() {
    if (options_.normalize) return normalize(vector_);
    if (options_.pooling == Pooling::max) return;
    divide(vector_,
           options_.pooling == Pooling::mean_sqrt_len_tokens ? std::sqrt(weights_) : weights_);
  }

 private:
  const EmbedOptions& options_;
  std::span<float> vector_;
  double weights_ = 0;
};

/// Fills batches with texts. Only a decoder's can be longer than a batch, and is then cut.
class Reader {
 public:
  Reader(const Model& model, const EmbedOptions& options)
      : info_(model.info()),
        options_(options),
        memory_(model, Model::kBatchSequences),
        runner_(model, memory_, Model::kBatchSequences),
        states_(Tensor::empty(DType::f32, {info_.batch_tokens, width_of_states(model)})) {
    texts_.reserve(Model::kBatchSequences);  // The pieces point into it.
  }

  void read(const Text& text, std::span<float> vector) {
    const auto most = static_cast<std::size_t>(info_.batch_tokens);
    if (rows_ + text.tokens.size() > std::min(most, kRows) ||
        std::ssize(texts_) == Model::kBatchSequences)
      finish();
    texts_.push_back({{options_, vector}, SequenceState(memory_)});
    texts_.back().state.reserve(text.tokens.size());

    for (std::size_t start = 0; start < text.tokens.size(); start += most) {
      if (start > 0) run();
      const auto tokens =
          std::span(text.tokens).subspan(start, std::min(most, text.tokens.size() - start));
      Piece piece{&texts_.back().state, tokens, tokens.size()};
      piece.second = info_.segments > 1 ? text.second : SIZE_MAX;
      if (options_.pooling == Pooling::cls) {
        piece.wanted = std::min(options_.skip + 1, tokens.size());
        piece.after_wanted = tokens.size() - piece.wanted;
      }
      if (options_.pooling == Pooling::lasttoken)
        piece.wanted = start + most >= text.tokens.size() ? 1 : 0;
      pieces_.push_back(piece);
      rows_ += tokens.size();
    }
    if (text.tokens.size() > most) finish();
  }

  void finish() {
    if (!pieces_.empty()) run();
    for (Open& text : texts_) text.pool.finish();
    texts_.clear();
  }

  std::size_t tokens_read() const { return done_; }

 private:
  /// More in one batch would leave the CPU's caches, and gain nothing.
  static constexpr std::size_t kRows = 512;

  struct Open {
    Pool pool;
    SequenceState state;
  };

  void run() {
    std::int64_t wanted = 0;
    for (const Piece& piece : pieces_) wanted += static_cast<std::int64_t>(piece.wanted);
    runner_.run(pieces_, states_.slice(0, wanted));
    const float* state = states_.data<float>();
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const Piece& piece = pieces_[i];
      const std::size_t first = piece.state->computed() - piece.after_wanted - piece.wanted;
      for (std::size_t row = 0; row < piece.wanted; ++row, state += states_.shape()[1])
        texts_[i].pool.add(state, first + row);
    }
    pieces_.clear();
    done_ += std::exchange(rows_, 0);
  }

  const ModelInfo& info_;
  const EmbedOptions& options_;
  StatePool memory_;
  BatchRunner runner_;
  Tensor states_;
  /// Those of the batch that is being filled.
  std::vector<Open> texts_;
  std::vector<Piece> pieces_;
  std::size_t rows_ = 0, done_ = 0;
};

/// Fills a row of `vectors` for each text. They have `total` tokens.
void pool_texts(const Model& model, std::span<const Text> texts, const EmbedOptions& options,
                std::size_t total, const Tensor& vectors) {
  Reader reader(model, options);
  std::int64_t row = 0;
  for (const Text& text : texts) {
    const std::size_t before = reader.tokens_read();
    reader.read(text, vectors.slice(row++, 1).span<float>());
    if (options.progress && reader.tokens_read() != before)
      options.progress(reader.tokens_read(), total);
  }
  reader.finish();
}

}  // namespace

Pooling parse_pooling(std::string_view name) {
  constexpr std::array<std::string_view, 6> kNames{"cls",          "mean", "mean_sqrt_len_tokens",
                                                   "weightedmean", "max",  "lasttoken"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end())
    throw Unsupported(concat("the pooling is ", name.substr(0, 60),
                             ", but the supported ones are: ", join(kNames)));
  return static_cast<Pooling>(found - kNames.begin());
}

Tensor embed(const Model& model, std::span<const Text> texts, const EmbedOptions& options) {
  const ModelInfo& info = model.info();
  if (info.task == Task::generation)
    throw InvalidArgument("the model generates text, and is not for embeddings");
  const Pooling own = info.classifies_mean ? Pooling::mean
                      : info.is_encoder    ? Pooling::cls
                                           : Pooling::lasttoken;
  const EmbedOptions classifying{.pooling = own, .progress = options.progress};
  const EmbedOptions used = info.task == Task::embedding ? options : classifying;
  if (used.dimensions < 0 || used.dimensions > info.output_size)
    throw InvalidArgument(concat("dimensions is ", used.dimensions,
                                 ", but the model's vectors have ", info.output_size));
  std::size_t total = 0;
  for (const Text& text : texts) {
    check_tokens(info, text.tokens, 0, info.context_length);
    if (text.tokens.size() <= used.skip)
      throw InvalidArgument("a text has no tokens beyond its prompt");
    total += text.tokens.size();
  }

  Tensor vectors = Tensor::empty(
      DType::f32, {std::ssize(texts), used.dimensions != 0 ? used.dimensions : info.output_size});
  if (!model.has_plan(kPooledPlan)) {
    pool_texts(model, texts, used, total, vectors);
    return vectors;
  }

  const Tensor pooled = Tensor::empty(DType::f32, {std::ssize(texts), width_of_states(model)});
  pool_texts(model, texts, {.pooling = used.pooling, .skip = used.skip, .progress = used.progress},
             total, pooled);
  Executor layers(model.plan(kPooledPlan));
  for (std::int64_t first = 0; first < pooled.shape()[0]; first += Model::kBatchSequences) {
    const Tensor some =
        pooled.slice(first, std::min(Model::kBatchSequences, pooled.shape()[0] - first));
    const Tensor results = layers.run({&some, 1}).front();
    for (std::int64_t row = 0; row < some.shape()[0]; ++row) {
      const std::span<float> vector = vectors.slice(first + row, 1).span<float>();
      std::ranges::copy(results.slice(row, 1).span<float>().first(vector.size()), vector.begin());
      if (used.normalize) normalize(vector);
    }
  }
  return vectors;
}

}  // namespace anybit::llm
