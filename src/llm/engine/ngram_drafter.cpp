// Drafts from n-grams: the text's last tokens are looked up earlier in the same text.
#include <bit>

#include "llm/engine/drafter.hpp"

namespace anybit::llm {
namespace {

/// For one text. It also learns how often it is right. That costs nothing, since it needs no pass
/// through the model: each new token shows whether it would have been.
class NGrams {
 public:
  /// `text` is that of the last call, and more.
  void follow(std::span<const std::int32_t> text) {
    if (text.size() > seen_ + kLongest) {
      seen_ = text.size() - 1;
      matched_ = 0;
    }
    while (seen_ < text.size()) {
      if (matched_ > 0) {
        float& chance = chances_[kind(matched_)];
        chance += ((text[source_] == text[seen_] ? 1.0F : 0.0F) - chance) / 8;
      }
      find(text.first(++seen_));
      resume_copy(text.first(seen_));
    }
  }

  /// Where in the text the draft tokens begin.
  std::size_t source() const { return source_; }
  float chance(std::size_t index) const {
    return matched_ > 0 ? chances_[kind(matched_ + index)] : 0;
  }

 private:
  static constexpr std::size_t kLongest = 16;
  /// A match of so many tokens is a copy, and a small edit has no more.
  static constexpr std::size_t kCopy = 8;

  /// Matches of 1, 2 to 3, 4 to 7, 8 to 15 and 16 tokens.
  static std::size_t kind(std::size_t matched) {
    return static_cast<std::size_t>(std::bit_width(std::min(matched, kLongest))) - 1;
  }

  /// The longest earlier match of the text's end; of several, the latest.
  void find(std::span<const std::int32_t> text) {
    matched_ = 0;
    for (std::size_t end = text.size() - 1; end > matched_ && matched_ < kLongest; --end) {
      std::size_t length = 0;
      while (length < std::min(end, kLongest) &&
             text[end - 1 - length] == text[text.size() - 1 - length])
        ++length;
      if (length > matched_) source_ = end;
      matched_ = std::max(matched_, length);
    }
  }

  /// After a small edit, a copy goes on just behind where it broke off. There, one matching token
  /// says as much as many do elsewhere.
  void resume_copy(std::span<const std::int32_t> text) {
    if (matched_ >= kCopy) {
      copy_source_ = source_;
      copy_end_ = text.size();
    }
    if (matched_ >= kCopy || copy_end_ == 0 || text.size() > copy_end_ + kCopy) return;
    const auto near = text.first(text.size() - 1)
                          .subspan(copy_source_)
                          .first(std::min(kCopy, text.size() - 1 - copy_source_));
    const auto found = std::ranges::find(near, text.back());
    if (found == near.end()) return;
    copy_source_ = source_ = copy_source_ + static_cast<std::size_t>(found - near.begin()) + 1;
    matched_ = kCopy;
  }

  std::size_t copy_source_ = 0;
  std::size_t copy_end_ = 0;
  std::size_t seen_ = 0;
  std::size_t source_ = 0;
  std::size_t matched_ = 0;
  std::array<float, 5> chances_{0.15F, 0.3F, 0.6F, 0.8F, 0.9F};
};

class NGramDrafter final : public Drafter {
 public:
  void follow(const Stream& stream) override {
    texts_[stream.id].follow(stream.sequence->tokens());
  }
  double chance(RequestId id) const override { return texts_.at(id).chance(0); }
  void forget(RequestId id) override { texts_.erase(id); }

  void propose(std::span<Stream> streams) override {
    for (Stream& stream : streams) {
      const NGrams& own = texts_.at(stream.id);
      for (std::size_t i = 0; stream.wants(own.chance(i)); ++i) {
        const std::int32_t token = stream.sequence->tokens()[own.source() + i];
        if (is_media(token)) break;
        stream.offer(token, own.chance(i));
      }
    }
  }

 private:
  std::map<RequestId, NGrams> texts_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter() { return std::make_unique<NGramDrafter>(); }

}  // namespace anybit::llm
