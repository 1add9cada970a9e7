#pragma once

#include <map>

#include "core/file.hpp"
#include "io/gguf/blocks.hpp"

namespace anybit::io {

/// Writes a GGUF file row by row, in any order. It appears with `commit`.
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

  /// Each row once. `row` is as the type's reader gives it; for floats, those are its codes.
  void write(const std::string& name, std::int64_t index, const RowOut& row);
  void commit() { file_.commit(NewFile::Flush::durable); }

 private:
  /// Where a bit of a block is in what the type's reader gives, and whether it is inverted there.
  struct Origin {
    std::size_t member, byte;
    int bit;
    bool inverted;
  };
  struct Layout {
    std::vector<Origin> origins;
    /// What a block has of each member.
    std::array<std::size_t, 6> bytes;
  };
  static Layout layout_of(const GgufType& type);

  NewFile file_;
  Entries entries_;
  std::map<std::string, std::size_t> offsets_;
  std::map<const GgufType*, Layout> layouts_;
};

}  // namespace anybit::io
