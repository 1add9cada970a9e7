#pragma once

#include <map>
#include <string>

#include "anybit/core/tensor.hpp"
#include "core/file.hpp"

namespace anybit::io {

/// Writes a safetensors file tensor by tensor, in any order. It appears with `commit`.
class SafetensorsWriter {
 public:
  using Types = std::map<std::string, TensorType>;

  SafetensorsWriter(const std::filesystem::path& path, const Types& types);

  /// Each declared tensor once, with as many bytes as its type has.
  void write(const std::string& name, std::span<const std::byte> bytes);
  void write(const std::string& name, const Tensor& tensor) {
    write(name, {tensor.raw(), tensor.bytes()});
  }
  void commit();

 private:
  struct Place {
    std::size_t offset, bytes;
  };

  NewFile file_;
  std::map<std::string, Place> unwritten_;
  std::size_t data_offset_ = 0;
};

}  // namespace anybit::io
