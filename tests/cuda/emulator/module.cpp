#include "module.hpp"

#include <zstd.h>

#include <cstring>
#include <regex>
#include <sstream>

namespace emulator {
namespace {

/// A fat binary is a header and then entries, each a header and its contents. nvcc 13 compresses
/// those with Zstandard.
struct FatHeader {
  std::uint32_t magic;
  std::uint16_t version, header_bytes;
  std::uint64_t bytes;
};
struct EntryHeader {
  std::uint16_t kind, version;
  std::uint32_t header_bytes;
  std::uint64_t padded_bytes;
  std::uint32_t compressed_bytes;
};
constexpr std::uint32_t kFatMagic = 0xBA55ED50;
constexpr std::uint16_t kPtxEntry = 1;

std::string ptx_of(const char* image) {
  FatHeader fat{};
  std::memcpy(&fat, image, sizeof(fat));
  if (fat.magic != kFatMagic) return image;
  const char* const end = image + fat.header_bytes + fat.bytes;
  EntryHeader entry{};
  for (image += fat.header_bytes; image < end; image += entry.padded_bytes) {
    std::memcpy(&entry, image, sizeof(entry));
    image += entry.header_bytes;
    const unsigned long long size = ZSTD_getFrameContentSize(image, entry.compressed_bytes);
    if (entry.kind != kPtxEntry || size >= ZSTD_CONTENTSIZE_ERROR) continue;
    std::string text(size, '\0');
    if (ZSTD_decompress(text.data(), size, image, entry.compressed_bytes) == size) return text;
  }
  throw Fault("the fat binary has no PTX that nvcc 13 has compressed");
}

std::string edited(const std::string& name, const std::string& text) {
  const char* edit = std::getenv("CUDA_EMULATOR_EDIT");
  std::istringstream parts(edit != nullptr ? edit : "");
  std::string kernels, pattern, replacement, result;
  std::getline(std::getline(std::getline(parts, kernels), pattern), replacement);
  if (kernels.empty() || !std::regex_match(name, std::regex(kernels))) return text;
  const std::regex wanted(pattern);
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);)
    result += std::regex_replace(line, wanted, replacement) + "\n";
  return result;
}

}  // namespace

Module::Module(const void* image, GlobalMemory& memory)
    : text_(ptx_of(static_cast<const char*>(image))),
      capability_(std::stoi(text_.substr(text_.find(".target sm_") + 11, 3))) {
  // The math library's tables, as in: .global .align 4 .b8 name[2] = {65, 144};
  for (std::size_t at = 0; (at = text_.find("\n.global", at + 1)) != std::string::npos;) {
    std::istringstream line(text_.substr(at, text_.find(';', at) - at));
    std::string word, name;
    std::size_t size = 0;
    std::getline(line >> word >> word >> word >> word >> std::ws, name, '[') >> size;
    line.ignore(INT32_MAX, '{');
    std::uint8_t* bytes = memory.at(globals_[name] = memory.allocate(size, SIZE_MAX), size);
    for (std::size_t i = 0; i < size; ++i) {
      unsigned byte = 0;
      (line >> byte).ignore();
      bytes[i] = static_cast<std::uint8_t>(byte);
    }
  }
}

const Kernel* Module::find(const std::string& name) {
  if (!kernels_.contains(name)) {
    const std::size_t start = text_.find(".entry " + name + "(");
    if (start == std::string::npos) return nullptr;
    const std::string text = text_.substr(start, text_.find(".entry ", start + 1) - start);
    kernels_.emplace(name, parse_kernel(edited(name, text), globals_));
  }
  return &kernels_.at(name);
}

}  // namespace emulator
