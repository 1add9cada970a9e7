#pragma once

#include <cstdint>
#include <string>

namespace anybit {

/// The bytes of a safetensors file.
inline std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
}

}  // namespace anybit
