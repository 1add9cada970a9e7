#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace anybit {

/// XXH3's 128 bits, the low half first. It tells data apart and finds damage, but is no defence
/// against someone who can write the data.
struct Digest {
  std::array<std::uint64_t, 2> words{};

  static Digest of(std::span<const std::byte> bytes);
  static Digest of(std::string_view text) { return of(std::as_bytes(std::span(text))); }
  /// The digest of this one's 16 bytes followed by those of `next`.
  Digest then(const Digest& next) const;
  /// 32 digits.
  std::string hex() const;

  std::strong_ordering operator<=>(const Digest& other) const = default;
};

}  // namespace anybit
#pragma GCC visibility pop
