#include "io/gguf/file.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>

#include "core/allocator.hpp"
#include "core/text.hpp"
#include "io/gguf/blocks.hpp"

namespace anybit::io {
namespace {

class CutOff : public FormatError {
 public:
  using FormatError::FormatError;
};

/// Goes through a header. It trusts no length, and reserves nothing on the word of a count.
class GgufHeader {
 public:
  GgufHeader(const Tensor& file, const std::string& source)
      : bytes_(reinterpret_cast<const char*>(file.raw()), file.bytes()), source_(source) {
    if (!bytes_.starts_with(std::string_view("GGUF").substr(0, bytes_.size()))) {
      throw FormatError(concat(source,
                               " is a file, but not GGUF; give a GGUF file, or the model's "
                               "folder, the one with config.json"));
    }
    take(4);
    const auto version = number<std::uint32_t>();
    if (version != 2 && version != 3) {
      throw Unsupported(concat(
          source, ": the file is ",
          (version & 0xFFFF) == 0 && version != 0 ? "big-endian" : concat("of version ", version),
          ", but only little-endian GGUF 2 and 3 are supported"));
    }
    tensors = count("tensors", kMaxTensors);
    keys_ = count("keys", kMaxTensors);
  }

  std::uint64_t tensors;
  std::size_t position() const { return position_; }

  /// The keys as a JSON object, without lists of over `longest` items.
  std::string metadata(std::uint64_t longest) {
    std::string json = "{";
    for (std::uint64_t i = 0; i < keys_; ++i) {
      json.append(i == 0 ? "" : ",").append(io::quoted(reading_ = text())).append(":");
      const auto type = number<std::uint32_t>();
      if (type == kList) {
        append_list(json, longest);
      } else {
        append_value(type, &json);
      }
    }
    return json + "}";
  }

  std::pair<std::string, TensorFile::Entry> tensor() {
    const std::string name(text());
    reading_ = "tensor " + name;
    const auto rank = number<std::uint32_t>();
    if (rank > 4) fail(concat("it has ", rank, " dimensions, but the most is 4"));
    std::vector<std::int64_t> dims(rank);
    std::int64_t size = 1;
    for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {  // The innermost is stored first.
      *dim = number<std::int64_t>();
      if (*dim <= 0 || *dim > kLargestFile / size)
        fail(concat("a dimension of ", *dim, " is out of range"));
      size *= *dim;
    }
    const auto id = number<std::uint32_t>();
    // An EAGLE-3 head's list of tokens is the one tensor that holds no weights.
    static constexpr GgufType kTokens{27, "I64", 1, 8, {}, DType::i64};
    const GgufType& type = name == "d2t" && id == kTokens.id ? kTokens : type_of(id);
    const Shape shape(dims);
    if (shape.columns() % type.weights != 0)
      fail(concat("its rows of ", shape.columns(), " are no whole blocks of ", type.name));
    const std::size_t offset = count("bytes before it", kLargestFile);
    return {
        name,
        {std::string(type.name), type.read == nullptr ? std::optional(type.floats) : std::nullopt,
         shape, offset, offset + static_cast<std::size_t>(size / type.weights * type.bytes)}};
  }

 private:
  static constexpr std::uint32_t kList = 9;
  static constexpr std::int64_t kLargestFile = std::int64_t{1} << 48;

  [[noreturn]] void fail(const std::string& what) const {
    throw FormatError(
        concat(source_, ": the header is damaged, at ", reading_.substr(0, 200), ": ", what));
  }

  std::string_view take(std::uint64_t size) {
    if (size > bytes_.size() - position_) {
      throw CutOff(concat(source_, ": the file is cut off or damaged: ", reading_.substr(0, 200),
                          " needs ", size, " bytes at byte ", position_, ", but the file has ",
                          bytes_.size()));
    }
    if (position_ + size > kMaxGgufHeader)
      fail(concat("it is over the limit of ", kMaxGgufHeader, " bytes"));
    return bytes_.substr(std::exchange(position_, position_ + size), size);
  }

  template <class T>
  T number() {
    return load_unaligned<T>(reinterpret_cast<const std::uint8_t*>(take(sizeof(T)).data()));
  }
  std::uint64_t count(const char* things, std::uint64_t most) {
    const auto stated = number<std::uint64_t>();
    if (stated > most) fail(concat(stated, " ", things, " are over the limit of ", most));
    return stated;
  }
  std::string_view text() { return take(number<std::uint64_t>()); }

  const GgufType& type_of(std::uint32_t id) const {
    const auto found = std::ranges::find(gguf_types(), id, &GgufType::id);
    if (found != gguf_types().end() && found->weights != 0) return *found;
    std::vector<std::string_view> supported;
    for (const GgufType& type : gguf_types()) {
      if (type.weights != 0) supported.push_back(type.name);
    }
    throw Unsupported(
        concat(source_, ": ", reading_.substr(0, 200), " is of type ",
               found != gguf_types().end() ? concat(found->name) : concat("number ", id),
               ", but the supported types are: ", join(supported)));
  }

  template <class T>
  void append_number(std::string* json) {
    using Wide = std::conditional_t<std::is_floating_point_v<T>, double, T>;
    const Wide value = number<T>();
    if (json == nullptr) return;
    std::array<char, 32> digits{};
    const char* end = std::to_chars(digits.begin(), digits.end(), value).ptr;
    // JSON has no infinity and no NaN, so those become strings.
    const char* quote = std::isfinite(static_cast<double>(value)) ? "" : "\"";
    json->append(quote).append(std::string_view(digits.data(), end)).append(quote);
  }

  /// Without a `json`, it is skipped.
  void append_value(std::uint32_t type, std::string* json) {
    switch (type) {
        // clang-format off
      case 0: return append_number<std::uint8_t>(json);
      case 1: return append_number<std::int8_t>(json);
      case 2: return append_number<std::uint16_t>(json);
      case 3: return append_number<std::int16_t>(json);
      case 4: return append_number<std::uint32_t>(json);
      case 5: return append_number<std::int32_t>(json);
      case 6: return append_number<float>(json);
      case 10: return append_number<std::uint64_t>(json);
      case 11: return append_number<std::int64_t>(json);
      case 12: return append_number<double>(json);
      // clang-format on
      case 7:
        if (const bool value = number<std::uint8_t>() != 0; json != nullptr)
          json->append(value ? "true" : "false");
        return;
      case 8:
        if (const std::string_view value = text(); json != nullptr)
          json->append(io::quoted(std::string(value)));
        return;
      default:
        fail(concat("a value cannot be of type ", type));
    }
  }

  void append_list(std::string& json, std::uint64_t longest) {
    const auto type = number<std::uint32_t>();
    const std::uint64_t items = count("items", kMaxGgufItems);
    items_ += items;
    if (items_ > kMaxGgufItems)
      fail(concat("its lists are over the limit of ", kMaxGgufItems, " items"));
    const bool kept = items <= longest;
    json += kept ? "[" : "null";
    for (std::uint64_t i = 0; i < items; ++i) {
      if (kept && i != 0) json += ',';
      append_value(type, kept ? &json : nullptr);
    }
    if (kept) json += ']';
  }

  std::string_view bytes_;
  const std::string& source_;
  std::size_t position_ = 0;
  std::uint64_t keys_;
  std::uint64_t items_ = 0;
  /// For messages.
  std::string reading_ = "its start";
};

/// The pages that the header was read from leave memory with this view.
Tensor whole_file(const MappedFile& file) {
  return file.tensor(0, {DType::u8, {std::ssize(file.bytes())}});
}

}  // namespace

GgufFile::GgufFile(const std::filesystem::path& path) : TensorFile(path) {
  const Tensor whole = whole_file(*file_);
  GgufHeader header(whole, source_);
  metadata_ = Json::parse(bytes_of(header.metadata(4096)), source_);
  std::map<std::size_t, std::string> by_offset;
  const auto reject = [&](const std::string& name, const char* fault) {
    throw FormatError(concat(source_, ": the header is inconsistent: tensor ", name, fault));
  };
  for (std::uint64_t i = 0; i < header.tensors; ++i) {
    const auto [entry, is_new] = entries_.insert(header.tensor());
    if (!is_new) reject(entry->first, " is listed twice");
    if (!by_offset.emplace(entry->second.begin, entry->first).second)
      reject(entry->first, " overlaps another");
  }

  const Json stated = metadata_["general.alignment"];
  const auto alignment = static_cast<std::size_t>(stated.integer(1, 1 << 30, 32));
  if (!std::has_single_bit(alignment)) stated.reject("a power of two");
  data_offset_ = round_up(header.position(), alignment);
  std::size_t covered = 0;
  for (const auto& [offset, name] : by_offset) {
    if (offset < covered) reject(name, " overlaps another");
    // A wrong type or dimension shows as a gap, if not as an overlap.
    if (offset != round_up(covered, alignment))
      reject(name, " does not begin where the one before it ends");
    covered = entries_.at(name).end;
  }
  if (covered != 0 && data_offset_ + covered > whole.bytes()) {
    throw FormatError(concat(source_, ": the file is cut off: its tensors end at byte ",
                             data_offset_ + covered, ", but it has ", whole.bytes()));
  }
}

bool has_whole_gguf_header(const std::filesystem::path& path) {
  const std::string source = path.string();
  const Tensor whole = whole_file(*std::make_shared<MappedFile>(path));
  try {
    GgufHeader header(whole, source);
    header.metadata(0);
    for (std::uint64_t i = 0; i < header.tensors; ++i) header.tensor();
    return true;
  } catch (const CutOff&) {
    return whole.bytes() >= kMaxGgufHeader;  // More of it would not help.
  }
}

std::vector<std::shared_ptr<const GgufFile>> open_gguf_parts(const std::filesystem::path& path) {
  const auto given = std::make_shared<const GgufFile>(path);
  const std::int64_t count = given->metadata()["split.count"].integer(0, 65535, 0);
  if (count <= 1) return {given};
  const auto ending = [&](std::int64_t number) {
    return concat("-", std::setfill('0'), std::setw(5), number + 1, "-of-", std::setw(5), count,
                  ".gguf");
  };
  const std::string own = ending(given->metadata()["split.no"].integer(0, count - 1));
  std::string stem = path.string();
  if (!stem.ends_with(own)) {
    throw FileError(concat(stem, " is one of ", count,
                           " parts, which are found by their names; its own must end in ", own));
  }
  stem.resize(stem.size() - own.size());
  std::vector<std::shared_ptr<const GgufFile>> parts;
  for (std::int64_t number = 0; number < count; ++number) {
    parts.push_back(std::make_shared<const GgufFile>(stem + ending(number)));
    parts.back()->metadata()["split.no"].integer(number, number);
  }
  return parts;
}

std::string GgufFile::all_metadata() const {
  const Tensor whole = whole_file(*file_);
  return GgufHeader(whole, source_).metadata(kMaxGgufItems);
}

}  // namespace anybit::io
