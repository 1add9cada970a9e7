// One segment of the prefix cache on disk. docs/formats.md has the layout.
#pragma once

#include "core/file.hpp"
#include "runtime/cache/tier.hpp"

namespace anybit::cache {

class SegmentFile {
 public:
  static std::size_t size_for(const CacheKey& key, std::size_t tokens);
  static void write(const std::filesystem::path& path, const CacheKey& key, const Digest& id,
                    std::span<const std::int32_t> tokens, const Tensor& state);

  /// Reads and checks all but the state. Throws FileError or FormatError.
  explicit SegmentFile(const std::filesystem::path& path);

  const CacheKey& key() const { return key_; }
  const Digest& id() const { return id_; }
  const Tokens& tokens() const { return tokens_; }
  /// Throws FormatError if its checksum is wrong.
  Tensor read_state() const;

 private:
  [[noreturn]] void reject(const char* reason) const;

  InputFile file_;
  CacheKey key_{};
  Digest id_;
  Tokens tokens_;
  Digest state_checksum_;
};

}  // namespace anybit::cache
