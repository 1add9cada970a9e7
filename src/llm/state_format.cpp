#include "llm/state_format.hpp"

#include <cstring>

#include "core/file.hpp"
#include "core/text.hpp"

namespace anybit::llm {
namespace {

constexpr std::array<char, 8> kMagic{'a', 'n', 'y', 'b', 'i', 't', 'k', 'v'};
constexpr std::uint32_t kVersion = 1;

struct Header {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kVersion;
  std::uint32_t tokens = 0;
  std::uint64_t bytes_per_token = 0;
  Digest weights;
  Digest key;
};
static_assert(sizeof(Header) == 56 && std::has_unique_object_representations_v<Header>);

}  // namespace

std::vector<std::uint8_t> write_state(const Model& model, std::span<const std::int32_t> tokens,
                                      const KvCache& cache, std::span<const std::byte> trail) {
  const CacheKey& key = model.info().cache_key;
  const Header header{.tokens = static_cast<std::uint32_t>(tokens.size()),
                      .bytes_per_token = key.bytes_per_token,
                      .weights = model.info().weights,
                      .key = key.digest};
  const std::size_t state_bytes = tokens.size() * key.bytes_per_token;
  std::vector<std::uint8_t> bytes(sizeof(Header) + tokens.size_bytes() + state_bytes +
                                  trail.size() + sizeof(Digest));
  const std::span<std::byte> all = writable_bytes_of(bytes);
  const auto after_header = std::ranges::copy(bytes_of(header), all.begin()).out;
  const auto state = std::ranges::copy(bytes_of(tokens), after_header).out;
  cache.read({0, tokens.size(), {state, state_bytes}});
  std::ranges::copy(trail, state + static_cast<std::ptrdiff_t>(state_bytes));
  const Digest checksum = Digest::of(all.first(all.size() - sizeof(Digest)));
  std::ranges::copy(bytes_of(checksum), all.last(sizeof(Digest)).begin());
  return bytes;
}

State read_state(const Model& model, std::span<const std::byte> bytes, const std::string& source) {
  Header header;
  Digest checksum;
  if (bytes.size() < sizeof(Header) + sizeof(Digest))
    throw FormatError(concat(source, " is cut off, or is no saved session"));
  std::memcpy(&header, bytes.data(), sizeof(Header));
  std::memcpy(&checksum, bytes.last(sizeof(Digest)).data(), sizeof(Digest));
  if (header.magic != kMagic) throw FormatError(concat(source, " is no saved session"));
  if (header.version != kVersion) {
    throw FormatError(concat(source, " has format version ", header.version,
                             ", but this anybit reads ", kVersion,
                             "; it is damaged, or from a newer release"));
  }
  bytes = bytes.first(bytes.size() - sizeof(Digest));
  if (Digest::of(bytes) != checksum)
    throw FormatError(concat(source, " is damaged or cut off: its checksum is wrong"));
  const ModelInfo& info = model.info();
  if (header.weights != info.weights)
    throw InvalidArgument(concat(source, " was saved with other weights or another adapter"));

  bytes = bytes.subspan(sizeof(Header));
  const std::size_t token_bytes = header.tokens * sizeof(std::int32_t);
  const bool same_key = header.key == info.cache_key.digest;
  const std::size_t kv_end = token_bytes + header.tokens * info.cache_key.bytes_per_token;
  if (header.tokens > info.planned_positions || bytes.size() < token_bytes ||
      (same_key && (info.cells.empty() ? bytes.size() != kv_end : bytes.size() < kv_end))) {
    throw FormatError(concat(source, " has ", header.tokens,
                             " tokens, which does not suit its size or the model's context"));
  }
  State state{Tokens(header.tokens)};
  std::ranges::copy(bytes.first(token_bytes), writable_bytes_of(state.tokens).begin());
  if (!same_key) return state;
  KvCache& cache = state.cache.emplace(model);
  cache.reserve(header.tokens);
  const std::span<const std::byte> rest = bytes.first(kv_end).subspan(token_bytes);
  state.trail = bytes.subspan(kv_end);
  cache.write({0, header.tokens, {const_cast<std::byte*>(rest.data()), rest.size()}}, 0,
              header.tokens);
  return state;
}

}  // namespace anybit::llm
