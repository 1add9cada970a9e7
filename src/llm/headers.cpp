// What can be asked of a model's files without loading it.
#include <algorithm>

#include "anybit/llm/model.hpp"
#include "io/gguf/file.hpp"
#include "io/safetensors.hpp"

namespace anybit::llm {

std::string gguf_metadata(const std::filesystem::path& file, bool long_lists) {
  const auto first = io::open_gguf_parts(file).front();
  return long_lists ? first->all_metadata() : first->metadata().text();
}

bool has_whole_gguf_header(const std::filesystem::path& file) {
  return io::has_whole_gguf_header(file);
}

std::vector<std::pair<std::size_t, std::size_t>> ranges_that_are_checked(
    const std::filesystem::path& file, bool is_gguf) {
  // Rope's factors; bitsandbytes' settings and codebooks; the order of GPTQ's columns.
  constexpr std::array kSettings{"rope_f", ".quant_state.", "quant_map", "g_idx"};
  const auto ranges_in = [&](const io::TensorFile& stored) {
    std::vector<std::pair<std::size_t, std::size_t>> ranges;
    for (const auto& named : stored.entries()) {
      const auto is_in_name = [&](const char* part) {
        return named.first.find(part) != std::string::npos;
      };
      if (std::ranges::any_of(kSettings, is_in_name)) {
        ranges.emplace_back(stored.data_offset() + named.second.begin,
                            stored.data_offset() + named.second.end);
      }
    }
    return ranges;
  };
  return is_gguf ? ranges_in(io::GgufFile(file)) : ranges_in(io::SafetensorsFile(file));
}

}  // namespace anybit::llm
