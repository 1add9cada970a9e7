#include "io/tensor_file.hpp"

#include "anybit/core/parallel.hpp"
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
  constexpr std::int64_t kPiece = std::int64_t{4} << 20;
  const std::size_t start = only != nullptr ? data_offset_ + only->begin : 0;
  const auto size =
      static_cast<std::int64_t>(only != nullptr ? only->end - only->begin : file_->bytes().size());
  std::vector<Digest> pieces(static_cast<std::size_t>(ceil_div(size, kPiece)));
  parallel_for(std::ssize(pieces), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const Tensor piece = file_->tensor(start + static_cast<std::size_t>(i * kPiece),
                                         {DType::u8, {std::min(kPiece, size - i * kPiece)}});
      pieces[static_cast<std::size_t>(i)] = Digest::of({piece.raw(), piece.bytes()});
    }
  });
  return Digest::of(bytes_of(pieces));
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
