#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// One sequence of tokens on a model, with its KV cache and working memory. For one thread at a
/// time.
///
/// A token's logits do not depend on how the tokens were cut into calls, nor on the number of
/// threads. Bad tokens are refused before anything changes; if a call fails later, `tokens()` says
/// how far it got.
class Session {
 public:
  /// `adapter` is a name from `ModelOptions::adapters`; none if empty. Throws InvalidArgument.
  explicit Session(const std::shared_ptr<const Model>& model, const std::string& adapter = {});
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  /// Appends tokens and gives the logits after the last, f32[vocab]. The next call overwrites them.
  const Tensor& feed(std::span<const std::int32_t> tokens, const Progress& progress = {});
  /// Appends tokens and gives the logits after each, f32[tokens, vocab].
  Tensor feed_all(std::span<const std::int32_t> tokens);
  /// Appends tokens and gives the log probability of each but the first. `look` gets the logits
  /// that those come from, some rows at a time.
  std::vector<double> score(std::span<const std::int32_t> tokens, const Progress& progress = {},
                            const std::function<void(const Tensor&)>& look = {});
  /// Forgets all but the first `length` tokens. A model with recurrent layers or windows may go
  /// back to a checkpoint, so the next call may compute some of them again.
  void rewind(std::size_t length);
  /// Makes the session hold exactly `prompt`, computing only what follows the part that it already
  /// holds, and gives the logits as `feed` does. The last token is always computed.
  const Tensor& prefill(std::span<const std::int32_t> prompt, const Progress& progress = {});
  /// How many tokens of `prompt` that would reuse.
  std::size_t reusable_prefix(std::span<const std::int32_t> prompt) const;

  /// Comes to hold the longest beginning of `prompt` that it or the cache has, so that `prefill`
  /// computes less. The bits are those of a cold run.
  void restore(PrefixCache& prefixes, std::span<const std::int32_t> prompt);
  /// Adds what the session holds to the cache.
  void store(PrefixCache& prefixes) const;

  /// Writes the session to a file that only its owner can read, whole or not at all.
  void save(const std::filesystem::path& file) const;
  /// A saved session, which must be of the same weights, and of an adapter that the model has. If
  /// anything else differs, such as the precision or the CPU, its tokens are computed again. Throws
  /// FileError, FormatError or InvalidArgument.
  static Session resume(const std::shared_ptr<const Model>& model,
                        const std::filesystem::path& file, const Progress& progress = {});

  const Model& model() const;
  const std::string& adapter() const;
  const Tokens& tokens() const;

  /// Not API.
  struct __attribute__((visibility("hidden"))) Parts;
  Parts& parts() const { return *parts_; }

 private:
  void check(std::span<const std::int32_t> tokens, std::size_t after) const;

  std::unique_ptr<Parts> parts_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
