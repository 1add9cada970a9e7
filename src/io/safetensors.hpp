// The safetensors format: a little-endian u64, that many bytes of JSON that give each tensor's
// dtype, shape and byte range, and then the tensors, with no gap and no overlap.
#pragma once

#include "io/tensor_file.hpp"

namespace anybit::io {

/// Such as "BF16".
std::string_view safetensors_name(DType dtype);

class SafetensorsFile : public TensorFile {
 public:
  /// Maps the file and checks its whole header. Throws FileError or FormatError.
  explicit SafetensorsFile(const std::filesystem::path& path);
};

}  // namespace anybit::io
