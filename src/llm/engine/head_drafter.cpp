// A drafting head takes the model's features of one token and the embedding of the next, and gives
// logits for the token after that. For further tokens, features of its own stand in for the
// model's:
//
//   text         t0   t1   t2   t3 │ d1   d2
//   its rows     ·    ·    ·    ·    ·
//     features   m0   m1   m2   h2   h3          m: the model's; h: its own, from the row before
//     token      t1   t2   t3   d1   d2
//     guess                d1   d2   d3
//
// It has keys and values for those rows, in pages that are named as the model's are, so that both
// find the same prefixes. Where the model has found more, nobody has the features of that stretch,
// and the head's text begins after it. Gemma's assistant keeps nothing, and looks at the model's
// pages.
#include "llm/batch.hpp"
#include "llm/engine/logit_drafter.hpp"
#include "llm/engine/speculator.hpp"

namespace anybit::llm {
namespace {

/// While it does not draft for a stream, so many rows wait, to share one reading of its weights.
constexpr std::size_t kMostUnread = 32;

class HeadDrafter final : public LogitDrafter {
 public:
  HeadDrafter(const EngineOptions& options, const Model& model, StatePool& model_pool)
      : LogitDrafter(options.speculation),
        head_(*model.head()),
        borrows_(!head_.info().borrowed_state.empty()),
        cache_(options.cache),
        pool_(head_, options.parallel, StatePool::Sharing{SIZE_MAX, model_pool.idle_bytes / 4}),
        runner_(head_, borrows_ ? model_pool : pool_, options.parallel),
        width_(static_cast<std::size_t>(output_width(*head_.plan(), 1))),
        all_logits_(head_.info().draft_tokens.empty()
                        ? 0
                        : static_cast<std::size_t>(model.info().vocab_size),
                    -INFINITY) {
    for (const char* name : {kEmbeddingPlan, kFusionPlan, kLikelyPlan, kLogitsPlan}) {
      if (const Model& owner = head_.has_plan(name) ? head_ : model; owner.has_plan(name))
        parts_.try_emplace(name, owner.plan(name));
    }
    if (model.has_plan(kLikelyPlan)) likely_tokens_ = output_width(*model.plan(kLikelyPlan), 0);
  }

  void read(const Stream& stream, std::size_t first, const Tensor& features) override {
    try {
      const auto [entry, is_new] = texts_.try_emplace(stream.id, pool_, stream);
      Text& text = entry->second;
      const Tensor rows = parts_.contains(kFusionPlan) ? run_part(kFusionPlan, features) : features;
      const std::span<const float> fresh = rows.span<float>();
      const std::size_t end = first + fresh.size() / width_;
      if (borrows_) {
        text.first = end - 1;
        return text.unread.assign(fresh.last(width_).begin(), fresh.last(width_).end());
      }
      if (is_new) restore(text, first);
      if (end_of(text) != first ||
          std::cmp_greater(end - text.first + Speculator::kMostDrafts, pool_.info.context_length)) {
        text.first = first;
        text.read = 0;
        text.unread.clear();
      }
      text.unread.insert(text.unread.end(), fresh.begin(), fresh.end());
      // The row of the last token is left for drafting.
      if (stream.sequence->stats().decode_steps == 0 || unread_rows(text) > kMostUnread)
        catch_up(text, end + 1 < stream.sequence->length() ? 0 : 1);
    } catch (const Error&) {
      drop_state(stream.id);
    }
  }

  void forget(RequestId id) override {
    LogitDrafter::forget(id);
    auto node = texts_.extract(id);
    if (!node || borrows_ || node.mapped().first != 0) return;
    try {
      Text& text = node.mapped();
      catch_up(text, 0);
      text.state.share(/*ended=*/true);
      if (cache_) text.state.store(*cache_);
    } catch (const Error&) {
      return;  // A later request finds less.
    }
  }

 private:
  struct Text {
    Text(StatePool& pool, const Stream& stream)
        : state(pool, *stream.state), sequence(*stream.sequence) {}

    SequenceState state;
    const Sequence& sequence;
    /// The position of its first row, and how many rows it has computed from the model's features.
    std::size_t first = 0, read = 0;
    /// The model's features for the rows after those; and its own, after a draft token.
    std::vector<float> unread, own;
  };

  static std::int64_t output_width(const Plan& plan, std::size_t index) {
    return plan.graph().type(plan.graph().outputs()[index]).shape.columns();
  }
  Tensor run_part(const char* name, const Tensor& rows) {
    return parts_.at(name).run({&rows, 1})[0];
  }
  std::size_t unread_rows(const Text& text) const { return text.unread.size() / width_; }
  std::size_t end_of(const Text& text) const { return text.first + text.read + unread_rows(text); }

  void restore(Text& text, std::size_t length) {
    text.state.restore(text.sequence.tokens().first(length), cache_.get());
    text.state.expect_prompt(text.sequence.length());
    text.read = text.state.computed();
  }

  /// Takes back the rows of draft tokens. A recurrent state may be unable to, and then starts anew.
  static void rewind(Text& text) {
    text.state.rewind(text.read);
    if (text.state.computed() == text.read) return;
    text.first += std::exchange(text.read, 0);
    text.state.rewind(0);
  }

  /// The rows after those that it has computed. `following` gets their tokens.
  Piece next_piece(Text& text, std::span<const float> features, std::size_t wanted,
                   Tokens& following) const {
    const TokenSpan tokens = text.sequence.tokens();
    const std::size_t first = text.first + text.state.computed();
    const std::size_t count = features.size() / width_;
    // The last token of a text that has ended stands for its end token too. It takes token 0 for
    // the rows of a picture, whose features tell it enough.
    for (std::size_t i = first; i < first + count; ++i)
      following.push_back(std::max(tokens[std::min(i + 1, tokens.size() - 1)], 0));
    return {.state = &text.state,
            .tokens = tokens.subspan(first, count),
            .wanted = wanted,
            .features = features};
  }

  /// Gives what the logits are made of, and the head's own features.
  std::array<Tensor, 2> run(std::span<Piece> pieces, const Tokens& following) {
    const Tensor embeddings = run_part(kEmbeddingPlan, Tensor::from(following));
    std::int64_t wanted = 0;
    for (std::int64_t row = 0; Piece& piece : pieces) {
      piece.embeddings = embeddings.slice(row, std::ssize(piece.tokens)).span<float>();
      row += std::ssize(piece.tokens);
      wanted += static_cast<std::int64_t>(piece.wanted);
    }
    std::array<Tensor, 2> results;
    for (std::size_t i = 0; i < results.size(); ++i)
      results[i] = Tensor::empty(DType::f32, {wanted, output_width(*head_.plan(), i)});
    runner_.run(pieces, results);
    return results;
  }

  /// After the model's features of so many rows have gone through it.
  void settle(Text& text, std::size_t rows) const {
    text.read += rows;
    text.unread.erase(text.unread.begin(),
                      text.unread.begin() + static_cast<std::ptrdiff_t>(rows * width_));
    if (text.first == 0) text.state.share();
  }

  /// Computes all unread rows but the last few.
  void catch_up(Text& text, std::size_t but) {
    rewind(text);
    while (unread_rows(text) > but) {
      const std::size_t rows =
          std::min(unread_rows(text) - but, static_cast<std::size_t>(pool_.info.batch_tokens));
      Tokens following;
      Piece piece = next_piece(text, std::span(text.unread).first(rows * width_), 0, following);
      run({&piece, 1}, following);
      settle(text, rows);
    }
  }

  bool prepare(const Stream& stream) override {
    const auto found = texts_.find(stream.id);
    if (found == texts_.end() || found->second.unread.empty() ||
        end_of(found->second) != stream.state->computed())
      return false;
    // All streams' rows have to fit one batch.
    const bool is_long =
        std::cmp_greater(unread_rows(found->second) * texts_.size(), pool_.info.batch_tokens);
    catch_up(found->second, is_long ? 1 : SIZE_MAX);
    return true;
  }

  /// A vocabulary begins with its commonest tokens, unless the text is in another language.
  bool stays_likely(const Stream* stream) const {
    const TokenSpan text = stream->sequence->tokens();
    const TokenSpan recent = text.last(std::min<std::size_t>(text.size(), 64));
    return 8 * std::ranges::count_if(recent, [&](auto token) { return token >= likely_tokens_; }) <
           std::ssize(recent);
  }

  std::span<const float> in_models_vocabulary(std::span<const float> logits) {
    if (all_logits_.empty()) return logits;
    for (std::size_t i = 0; const std::int32_t token : head_.info().draft_tokens)
      all_logits_[static_cast<std::size_t>(token)] = logits[i++];
    return all_logits_;
  }

  Streams draft_one(const Streams& streams, bool is_first) override {
    std::vector<Piece> pieces;
    Tokens following, positions(streams.size());
    for (const Stream* stream : streams) {
      Text& text = texts_.at(stream->id);
      const std::span<const float> features = is_first ? text.unread : text.own;
      if (!borrows_) {
        pieces.push_back(next_piece(text, features, 1, following));
        continue;
      }
      // All its guesses are from the position of the last real token.
      const std::span position = std::span(positions).subspan(pieces.size(), 1);
      position[0] = static_cast<std::int32_t>(stream->state->computed());
      following.push_back(text.sequence.tokens().back());
      pieces.push_back({.state = stream->state,
                        .tokens = text.sequence.tokens().last(1),
                        .wanted = 1,
                        .positions = position,
                        .features = features});
    }
    const auto [states, features] = run(pieces, following);
    const bool is_narrow =
        std::ranges::all_of(streams, [&](const Stream* one) { return stays_likely(one); });
    const Tensor logits = run_part(is_narrow ? kLikelyPlan : kLogitsPlan, states);

    Streams wanting;
    for (std::int64_t row = 0; Stream* stream : streams) {
      Text& text = texts_.at(stream->id);
      if (is_first && !borrows_) {
        settle(text, unread_rows(text));
        text.state.expect_prompt(text.read);  // The next step comes back to here.
      }
      const std::span<const float> own = features.slice(row, 1).span<float>();
      text.own.assign(own.begin(), own.end());
      if (offer(*stream, in_models_vocabulary(logits.slice(row++, 1).span<float>())))
        wanting.push_back(stream);
    }
    return wanting;
  }

  void drop_state(RequestId id) override { texts_.erase(id); }

  const Model& head_;
  bool borrows_;
  std::shared_ptr<PrefixCache> cache_;
  StatePool pool_;
  BatchRunner runner_;
  /// Of a row of features.
  std::size_t width_;
  std::map<std::string_view, Executor> parts_;
  /// How many `kLikelyPlan` covers.
  std::int64_t likely_tokens_ = 0;
  /// For a head with a vocabulary of its own.
  std::vector<float> all_logits_;
  std::map<RequestId, Text> texts_;
};

}  // namespace

std::unique_ptr<Drafter> make_head_drafter(const EngineOptions& options, const Model& model,
                                           StatePool& pool) {
  return std::make_unique<HeadDrafter>(options, model, pool);
}

}  // namespace anybit::llm
