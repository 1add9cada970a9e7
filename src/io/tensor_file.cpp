#include "io/tensor_file.hpp"

#include "core/text.hpp"

namespace anybit::io {

TensorFile::TensorFile(const std::filesystem::path& path)
    : source_(path.string()), file_(std::make_shared<MappedFile>(path)) {
  const std::span<const std::byte> bytes = file_->bytes();
  if (std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size())
          .starts_with("version ")) {
    throw FormatError(
        concat(source_, ": this is a Git LFS pointer, not the weights; run `git lfs pull`"));
  }
}

Digest TensorFile::digest(const Entry* only) const {
  if (only == nullptr) return file_->digest(0, file_->bytes().size());
  return file_->digest(data_offset_ + only->begin, only->end - only->begin);
}

Tensor TensorFile::tensor(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  if (!entry.dtype) {
    throw Unsupported(concat(source_, ": tensor ", name, " has dtype ", entry.dtype_name,
                             ", which is not supported"));
  }
  return file_->tensor(data_offset_ + entry.begin, {*entry.dtype, entry.shape});
}

Tensor TensorFile::bytes(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  return file_->tensor(data_offset_ + entry.begin,
                       {DType::u8, {static_cast<std::int64_t>(entry.end - entry.begin)}});
}

}  // namespace anybit::io
