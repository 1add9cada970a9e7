#include "io/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "core/file.hpp"
#include "core/text.hpp"
#include "io/json.hpp"

namespace anybit::io {
namespace {

constexpr std::int64_t kLargest = std::int64_t{1} << 52;

constexpr std::array<std::pair<std::string_view, DType>, 7> kDTypes{{{"F32", DType::f32},
                                                                     {"F16", DType::f16},
                                                                     {"BF16", DType::bf16},
                                                                     {"I8", DType::i8},
                                                                     {"U8", DType::u8},
                                                                     {"I32", DType::i32},
                                                                     {"I64", DType::i64}}};

SafetensorsFile::Entry read_entry(const Json& json) {
  SafetensorsFile::Entry entry{json["dtype"].string()};
  for (const auto& [name, dtype] : kDTypes) {
    if (equal_ignoring_case(name, entry.dtype_name)) entry.dtype = dtype;
  }
  if (!json["shape"]) json["shape"].reject("a list");
  std::vector<std::int64_t> dims;
  for (const Json& dim : json["shape"].items()) dims.push_back(dim.integer(0, kLargest));
  try {
    entry.shape = Shape(dims);
  } catch (const InvalidArgument&) {
    json["shape"].reject("at most 8 dimensions and 2^56 elements");
  }
  const std::vector<Json> range = json["data_offsets"].items();
  if (range.size() != 2) json["data_offsets"].reject("two numbers");
  const std::int64_t begin = range[0].integer(0, kLargest);
  entry.begin = static_cast<std::size_t>(begin);
  entry.end = static_cast<std::size_t>(range[1].integer(begin, kLargest));
  if (entry.dtype) {
    const TensorType type{*entry.dtype, entry.shape};
    if (type.bytes() != entry.end - entry.begin) {
      json["data_offsets"].reject(concat(type.bytes(), " bytes apart for ", type));
    }
  }
  return entry;
}

void check_coverage(const std::map<std::string, SafetensorsFile::Entry>& entries,
                    std::size_t data_size, const std::string& source) {
  std::vector<std::tuple<std::size_t, std::size_t, std::string_view>> ranges;
  ranges.reserve(entries.size());
  for (const auto& [name, entry] : entries) ranges.emplace_back(entry.begin, entry.end, name);
  std::sort(ranges.begin(), ranges.end());
  std::size_t covered = 0;
  for (const auto& [begin, end, name] : ranges) {
    if (begin != covered) {
      throw FormatError(concat(source, ": the header is inconsistent: tensor ", name,
                               begin < covered ? " overlaps" : " leaves a gap after",
                               " the one before it"));
    }
    covered = end;
  }
  if (covered != data_size) {
    throw FormatError(concat(
        source, covered > data_size ? ": the file is cut off" : ": the header is inconsistent",
        ": it lists ", covered, " bytes of tensors, but there are ", data_size));
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : TensorFile(path) {
  const std::span<const std::byte> bytes = file_->bytes();
  std::uint64_t header_size = 0;
  if (bytes.size() < sizeof(header_size)) {
    throw FormatError(
        concat(source_, ": the file is cut off: it has only ", bytes.size(), " bytes"));
  }
  std::memcpy(&header_size, bytes.data(), sizeof(header_size));
  if (header_size > bytes.size() - sizeof(header_size)) {
    throw FormatError(concat(source_,
                             ": the file is cut off, or is not safetensors: its header needs ",
                             header_size, " bytes, but the file has ", bytes.size()));
  }
  data_offset_ = sizeof(header_size) + header_size;
  const Json header = Json::parse(bytes.subspan(sizeof(header_size), header_size), source_);
  const auto members = header.members();
  if (members.size() > kMaxTensors) {
    throw FormatError(
        concat(source_, ": ", members.size(), " tensors are over the limit of ", kMaxTensors));
  }
  for (const auto& [name, json] : members) {
    if (name != "__metadata__") entries_.emplace(name, read_entry(json));
  }
  check_coverage(entries_, bytes.size() - data_offset_, source_);
}

std::string_view safetensors_name(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &std::pair<std::string_view, DType>::second)->first;
}

}  // namespace anybit::io
