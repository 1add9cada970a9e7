#pragma once

#include <map>

#include "core/file.hpp"
#include "io/gguf/blocks.hpp"

namespace anybit::io {

/// The reverse of a type's reader.
class BlockEncoder {
 public:
  explicit BlockEncoder(const GgufType& type);

  /// `row` is as the type's reader gives it.
  void encode(const RowOut& row, std::span<std::uint8_t> blocks) const;

 private:
  /// Where a bit of a block is in what the reader gives, and whether it is inverted there.
  struct Origin {
    std::size_t member, byte;
    int bit;
    bool inverted;
  };
  std::vector<Origin> origins_;
  /// What a block has of each member.
  std::array<std::size_t, 6> bytes_{};
};

/// Writes a GGUF file tensor by tensor, in any order. It appears with `commit`.
class GgufWriter {
 public:
  struct Entry {
    const GgufType* type;
    Shape shape;

    std::size_t row_bytes() const {
      return static_cast<std::size_t>(shape.columns() / type->weights * type->bytes);
    }
    /// With the padding that follows it.
    std::size_t bytes() const;
  };
  using Entries = std::map<std::string, Entry>;

  /// All that comes before the tensors' data. Its length does not depend on their types. Each of
  /// `metadata` is a JSON object of strings, truth values, numbers and lists of one of those. Whole
  /// numbers become u32, or i32 in a list, and the others f32.
  static std::string header(std::span<const std::string> metadata, const Entries& entries);

  GgufWriter(const std::filesystem::path& path, std::span<const std::string> metadata,
             Entries entries);

  /// Each once, as it is stored.
  void write(const std::string& name, const Tensor& bytes);
  /// Until `commit`, it is there, with zeros for the tensors that are still missing.
  const std::filesystem::path& partial_path() const { return file_.partial_path(); }
  void commit() { file_.commit(NewFile::Flush::durable); }

 private:
  NewFile file_;
  Entries entries_;
  std::map<std::string, std::size_t> offsets_;
};

}  // namespace anybit::io
