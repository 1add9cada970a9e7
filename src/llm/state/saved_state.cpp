#include "llm/state/saved_state.hpp"

#include <cstring>

#include "core/file.hpp"
#include "core/text.hpp"

namespace anybit::llm {
namespace {

constexpr std::array<char, 8> kMagic{'a', 'n', 'y', 'b', 'i', 't', 'k', 'v'};
constexpr std::uint32_t kVersion = 1;
/// The one that it goes on from, and the one near its prompt's end.
constexpr std::size_t kSavedRecurrentStates = 2;

struct Header {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kVersion;
  std::uint32_t tokens = 0;
  std::uint64_t bytes_per_token = 0;
  Digest weights;
  Digest key;
};
static_assert(sizeof(Header) == 56 && std::has_unique_object_representations_v<Header>);

[[noreturn]] void reject_length(const std::string& source, std::size_t tokens) {
  throw FormatError(concat(source, " has ", tokens,
                           " tokens, which does not suit its size or the model's context"));
}

}  // namespace

SavedState::SavedState(std::span<const std::byte> bytes, std::string name)
    : source(std::move(name)) {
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

  bytes = bytes.subspan(sizeof(Header));
  const std::size_t token_bytes = header.tokens * sizeof(std::int32_t);
  if (bytes.size() < token_bytes) reject_length(source, header.tokens);
  tokens.resize(header.tokens);
  std::ranges::copy(bytes.first(token_bytes), writable_bytes_of(tokens).begin());
  weights = header.weights;
  key = header.key;
  bytes_per_token = header.bytes_per_token;
  state = bytes.subspan(token_bytes);
}

std::vector<std::uint8_t> SequenceState::save() const {
  struct Checkpoint {
    const SlotPool* pool;
    std::uint64_t position;
    const Slot* slot;
  };
  std::vector<Checkpoint> window, recurrent;
  for_each_checkpoint([&](const SlotPool& pool, std::size_t position, const Slot& slot) {
    (&pool == &pool_.windows ? window : recurrent).push_back({&pool, position, &slot});
  });
  if (has_both_checkpoints()) window.push_back({});  // Position 0 parts the two kinds.
  for (const Checkpoint& late :
       std::span(recurrent).last(std::min(recurrent.size(), kSavedRecurrentStates)))
    window.push_back(late);

  const std::size_t page_bytes = tokens_.size() * key_.bytes_per_token;
  std::size_t size = sizeof(Header) + bytes_of(tokens_).size() + page_bytes + sizeof(Digest);
  for (const auto& [pool, position, slot] : window)
    size += sizeof(position) + (pool != nullptr ? pool->slot_bytes() : 0);
  std::vector<std::uint8_t> bytes(size);
  std::span<std::byte> rest = writable_bytes_of(bytes);
  const auto next = [&](std::size_t count) {
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  const auto put = [&](std::span<const std::byte> part) {
    std::ranges::copy(part, next(part.size()).begin());
  };

  const Header header{.tokens = static_cast<std::uint32_t>(tokens_.size()),
                      .bytes_per_token = key_.bytes_per_token,
                      .weights = weights_,
                      .key = key_.digest};
  put(bytes_of(header));
  put(bytes_of(tokens_));
  pages_.read({0, tokens_.size(), next(page_bytes)});
  for (const auto& [pool, position, slot] : window) {
    put(bytes_of(position));
    if (pool != nullptr) pool->read(*slot, next(pool->slot_bytes()));
  }
  const Digest checksum = Digest::of(bytes_of(bytes).first(size - sizeof(Digest)));
  put(bytes_of(checksum));
  return bytes;
}

bool SequenceState::load(const SavedState& saved) {
  const std::size_t length = saved.tokens.size();
  if (saved.weights != weights_)
    throw InvalidArgument(concat(saved.source, " was saved with other weights or another adapter"));
  if (std::cmp_greater(length, pool_.info.planned_positions)) reject_length(saved.source, length);
  if (saved.key != key_.digest || saved.bytes_per_token != key_.bytes_per_token) return false;

  std::span<const std::byte> rest = saved.state;
  const auto next = [&](std::size_t count) {
    if (rest.size() < count) reject_length(saved.source, length);
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  const std::span<const std::byte> pages = next(length * key_.bytes_per_token);
  pages_.make_writable(0, length);
  pages_.write({0, length, {const_cast<std::byte*>(pages.data()), pages.size()}}, 0, length);

  SlotPool* pool = pool_.windows.is_used() ? &pool_.windows : &pool_.recurrent;
  for (std::uint64_t position = 0, before = 0; !rest.empty(); before = position) {
    if (!pool->is_used()) reject_length(saved.source, length);
    std::memcpy(&position, next(sizeof(position)).data(), sizeof(position));
    const bool is_page = pool == &pool_.windows;
    if (position == 0 && is_page && has_both_checkpoints()) {
      pool = &pool_.recurrent;
      continue;
    }
    if (position <= before || position > length || (is_page && position % kPageTokens != 0))
      throw FormatError(concat(saved.source, " has checkpoints that do not suit the model"));
    Slot slot = pool->take();
    pool->write(slot, next(pool->slot_bytes()));
    if (is_page) {
      window_.set(position / kPageTokens - 1, std::move(slot));
    } else {
      recurrent_.append(position, std::move(slot));
    }
  }
  tokens_.assign(saved.tokens.begin(), saved.tokens.end());
  computed_ = length;
  rewind(length);
  return true;
}

}  // namespace anybit::llm
