#include "anybit/core/digest.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace anybit {

Digest Digest::of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {{hash.low64, hash.high64}};
}

Digest Digest::then(const Digest& next) const {
  const std::array both{*this, next};
  return of(std::as_bytes(std::span(both)));
}

std::string Digest::hex() const {
  std::string text;
  for (const std::uint64_t word : {words[1], words[0]}) {
    for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[word >> shift & 15];
  }
  return text;
}

}  // namespace anybit
