#include "runtime/cache/segment_file.hpp"

#include <cstring>

#include "anybit/core/parallel.hpp"
#include "core/text.hpp"

namespace anybit::cache {
namespace {

constexpr std::array<char, 8> kMagic{'a', 'n', 'y', 'b', 'i', 't', 'p', 'c'};
constexpr std::uint32_t kVersion = 1;
/// The state is checksummed in pieces, so that threads can read it, each piece while it is in
/// cache.
constexpr std::size_t kPiece = std::size_t{256} << 10;

struct Header {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kVersion;
  std::uint32_t tokens = 0;
  std::uint64_t bytes_per_token = 0;
  Digest key;
  Digest id;
  std::array<char, 168> label{};
  Digest state_checksum;
  /// Of the bytes before it, and then of the tokens.
  Digest checksum;

  Digest expected_checksum(std::span<const std::int32_t> ids) const {
    return Digest::of(bytes_of(*this).first(sizeof(Header) - sizeof(Digest)))
        .then(Digest::of(bytes_of(ids)));
  }
};
static_assert(sizeof(Header) == 256 && std::has_unique_object_representations_v<Header>);

/// `fetch(offset, piece)` is called for each piece before it is summed.
template <class Fetch>
Digest checksum_of(const Tensor& state, const Fetch& fetch) {
  const std::span bytes(state.raw(), state.bytes());
  std::vector<Digest> pieces((bytes.size() + kPiece - 1) / kPiece);
  parallel_for(std::ssize(pieces), 1, [&](std::int64_t begin, std::int64_t end) {
    for (auto i = static_cast<std::size_t>(begin); i < static_cast<std::size_t>(end); ++i) {
      const std::span piece =
          bytes.subspan(i * kPiece, std::min(kPiece, bytes.size() - i * kPiece));
      fetch(i * kPiece, piece);
      pieces[i] = Digest::of(piece);
    }
  });
  return Digest::of(bytes_of(pieces));
}

}  // namespace

std::size_t SegmentFile::size_for(const CacheKey& key, std::size_t tokens) {
  return sizeof(Header) + tokens * (sizeof(std::int32_t) + key.bytes_per_token);
}

void SegmentFile::write(const std::filesystem::path& path, const CacheKey& key, const Digest& id,
                        std::span<const std::int32_t> tokens, const Tensor& state) {
  Header header{.tokens = static_cast<std::uint32_t>(tokens.size()),
                .bytes_per_token = key.bytes_per_token,
                .key = key.digest,
                .id = id,
                .state_checksum = checksum_of(state, [](std::size_t, std::span<std::byte>) {})};
  key.label.copy(header.label.data(), header.label.size());
  header.checksum = header.expected_checksum(tokens);
  NewFile file(path, NewFile::Access::owner_only);
  file.append(bytes_of(header));
  file.append(bytes_of(tokens));
  file.append({state.raw(), state.bytes()});
  file.commit(NewFile::Flush::lazy);  // What a power cut spoils fails its checksum.
}

SegmentFile::SegmentFile(const std::filesystem::path& path) : file_(path) {
  if (!file_.belongs_to_this_user())
    throw FileError(concat(path.string(), " belongs to another user"));
  Header header;
  file_.read(0, writable_bytes_of(header));
  if (header.magic != kMagic || header.version != kVersion || header.tokens == 0 ||
      header.tokens > kSegmentTokens) {
    reject("its header is damaged");
  }
  tokens_.resize(header.tokens);
  file_.read(sizeof(Header), writable_bytes_of(tokens_));
  if (header.checksum != header.expected_checksum(tokens_)) reject("its header is damaged");
  key_ = {header.key, header.bytes_per_token,
          std::string(header.label.data(), strnlen(header.label.data(), header.label.size()))};
  if (header.bytes_per_token > file_.size() || file_.size() != size_for(key_, tokens_.size()))
    reject("the file is cut off, or too long");
  id_ = header.id;
  state_checksum_ = header.state_checksum;
}

Tensor SegmentFile::read_state() const {
  const std::size_t bytes = tokens_.size() * key_.bytes_per_token;
  Tensor state = Tensor::empty(DType::u8, {static_cast<std::int64_t>(bytes)});
  const auto fetch = [&](std::size_t offset, std::span<std::byte> piece) {
    file_.read(file_.size() - bytes + offset, piece);
  };
  if (checksum_of(state, fetch) != state_checksum_) reject("its checksum is wrong");
  return state;
}

void SegmentFile::reject(const char* reason) const {
  throw FormatError(concat(file_.path().string(), ": ", reason));
}

}  // namespace anybit::cache
