#include "io/gguf/writer.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit::io {
namespace {

constexpr std::size_t kDataAlignment = 32;

class HeaderText {
 public:
  template <class T>
  void number(T value) {
    text.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  void string(const std::string& value) {
    number<std::uint64_t>(value.size());
    text += value;
  }

  /// With its type before it.
  void value(const nlohmann::json& given) {
    const bool is_list = given.is_array();
    const nlohmann::json& first = is_list ? given.at(0) : given;
    const Kind whole = is_list ? Kind::i32 : Kind::u32;
    const Kind kind = first.is_string()         ? Kind::string
                      : first.is_boolean()      ? Kind::truth
                      : first.is_number_float() ? Kind::f32
                                                : whole;
    if (is_list) number(Kind::list);
    number(kind);
    if (!is_list) return item(kind, given);
    number<std::uint64_t>(given.size());
    for (const nlohmann::json& each : given) item(kind, each);
  }

  std::string text;

 private:
  // NOLINTNEXTLINE(performance-enum-size): as it is stored.
  enum class Kind : std::uint32_t { u32 = 4, i32, f32, truth, string, list };

  void item(Kind kind, const nlohmann::json& given) {
    if (kind == Kind::string) return string(given.get<std::string>());
    if (kind == Kind::truth) return number(given.get<bool>());
    if (kind == Kind::f32) return number(given.get<float>());
    number(static_cast<std::uint32_t>(given.get<std::int64_t>()));
  }
};

}  // namespace

std::size_t GgufWriter::Entry::bytes() const {
  return round_up(static_cast<std::size_t>(shape.rows()) * row_bytes(), kDataAlignment);
}

std::string GgufWriter::header(std::span<const std::string> metadata, const Entries& entries) {
  HeaderText out{"GGUF"};
  out.number<std::uint32_t>(3);
  out.number<std::uint64_t>(entries.size());
  try {
    auto all = nlohmann::json::object();
    for (const std::string& part : metadata) all.update(nlohmann::json::parse(part));
    out.number<std::uint64_t>(all.size());
    for (const auto& [key, value] : all.items()) {
      out.string(key);
      out.value(value);
    }
  } catch (const nlohmann::json::exception& error) {
    throw InvalidArgument(concat("the metadata is not valid: ", error.what()));
  }
  std::uint64_t offset = 0;
  for (const auto& [name, entry] : entries) {
    out.string(name);
    out.number(static_cast<std::uint32_t>(entry.shape.rank()));
    for (std::size_t i = entry.shape.rank(); i-- > 0;) out.number(entry.shape[i]);
    out.number(entry.type->id);
    out.number(std::exchange(offset, offset + entry.bytes()));
  }
  out.text.resize(round_up(out.text.size(), kDataAlignment));
  return out.text;
}

GgufWriter::GgufWriter(const std::filesystem::path& path, std::span<const std::string> metadata,
                       Entries entries)
    : file_(path, NewFile::Access::usual), entries_(std::move(entries)) {
  const std::string text = header(metadata, entries_);
  file_.append(bytes_of(text));
  std::size_t offset = text.size();
  for (const auto& [name, entry] : entries_)
    offsets_[name] = std::exchange(offset, offset + entry.bytes());
  file_.write(offset - 1, bytes_of(std::uint8_t{0}));  // The last padding.
}

void GgufWriter::write(const std::string& name, const Tensor& bytes) {
  const Entry& entry = entries_.at(name);
  if (bytes.bytes() != static_cast<std::size_t>(entry.shape.rows()) * entry.row_bytes())
    throw FormatError(concat("tensor ", name, " is not as it was declared"));
  file_.write(offsets_.at(name), {bytes.raw(), bytes.bytes()});
}

// A reader only moves bits, and at most inverts or repeats a sign. So reading a block with one bit
// set shows where that goes, and no type needs a writer of its own.
BlockEncoder::BlockEncoder(const GgufType& type) {
  using Members = std::array<std::array<std::uint8_t, kTwoLevelSpan>, 6>;
  std::vector<std::uint8_t> block(static_cast<std::size_t>(type.bytes));
  const auto read = [&] {
    Members m{};
    type.read(block.data(), block.data() + block.size(),
              {m[0].data(), m[1].data(), m[2].data(), m[3].data(), m[4].data(), m[5].data()});
    return m;
  };
  const Members zero = read();
  for (std::size_t i = 0; i < 8 * block.size(); ++i) {
    block[i / 8] = static_cast<std::uint8_t>(1U << i % 8);
    const Members changed = read();
    block[i / 8] = 0;
    const auto member =
        static_cast<std::size_t>(std::ranges::mismatch(zero, changed).in1 - zero.begin());
    const auto [was, is] = std::ranges::mismatch(zero.at(member), changed.at(member));
    const auto byte = static_cast<std::size_t>(was - zero[member].begin());
    const int bit = std::countr_zero(static_cast<unsigned>(*was ^ *is));
    origins_.push_back({member, byte, bit, (*was >> bit & 1) != 0});
    bytes_.at(member) = std::max(bytes_.at(member), byte + 1);
  }
}

void BlockEncoder::encode(const RowOut& row, std::span<std::uint8_t> blocks) const {
  auto members = in_order(row);
  for (auto out = blocks.begin(); out != blocks.end();) {
    for (auto origin = origins_.begin(); origin != origins_.end(); ++out) {
      int byte = 0;
      for (int bit = 0; bit < 8; ++bit, ++origin)
        byte |= ((members[origin->member][origin->byte] >> origin->bit & 1) ^
                 (origin->inverted ? 1 : 0))
                << bit;
      *out = static_cast<std::uint8_t>(byte);
    }
    for (std::size_t i = 0; i < members.size(); ++i) members[i] += bytes_[i];
  }
}

}  // namespace anybit::io
