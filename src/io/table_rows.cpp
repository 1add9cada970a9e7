#include "io/table_rows.hpp"

#include <cstring>

#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/gguf/blocks.hpp"
#include "io/gguf/model.hpp"

namespace anybit::io {

MappedTable open_table(const Checkpoint& checkpoint, const std::string& module,
                       std::int64_t columns) {
  std::vector<std::string> names;
  while (checkpoint.has(concat(module, ".shard_", names.size(), ".weight")))
    names.push_back(concat(module, ".shard_", names.size(), ".weight"));
  if (names.empty()) names.push_back(module + ".weight");
  const std::string type_name = checkpoint.entry(names[0]).dtype_name;
  // By their first rows.
  std::map<std::int64_t, Tensor> shards;
  std::int64_t count = 0;
  for (const std::string& name : names) {
    const TensorFile::Entry& entry = checkpoint.entry(name);
    checkpoint.expect_shape(name, {entry.shape.rows(), columns});
    const bool is_known =
        type_name == "F32" || type_name == "F16" || type_name == "BF16" || type_name == "F8_E4M3";
    if (entry.dtype_name != type_name || (!is_known && checkpoint.gguf() == nullptr))
      throw Unsupported(
          concat(checkpoint.path().string(), ": ", name, " is ", entry.dtype_name,
                 ", but all of this table must be one of F32, F16, BF16 and F8_E4M3"));
    shards[count] = checkpoint.bytes(name);
    count += entry.shape[0];
  }
  if (checkpoint.gguf() != nullptr) {
    return {count, [place = checkpoint.gguf()->tensors().at(names[0]),
                    columns](std::span<const std::int64_t> rows) {
              return place.rows({std::ssize(rows), columns}, [rows](std::int64_t i) {
                return rows[static_cast<std::size_t>(i)];
              });
            }};
  }

  // The two formats have the same names for these types.
  const GgufType* type = &gguf_type(type_name);
  const bool is_fp8 = type->format.family == Family::fp8;
  float scale = 1;
  if (const std::string name = module + ".weight_scale"; is_fp8 || checkpoint.has(name)) {
    if (!is_fp8 || checkpoint.tensor(name).size() != 1)
      throw Unsupported(concat(checkpoint.path().string(), ": ", name,
                               " must be one number, for a table in F8_E4M3"));
    scale = static_cast<float>(load(checkpoint.tensor(name), 0));
  }
  const std::int64_t row_bytes = columns / type->weights * type->bytes;
  const auto read_row = [=](std::int64_t row, const RowOut& out) {
    const auto& [first, bytes] = *std::prev(shards.upper_bound(row));
    std::memcpy(out.codes, bytes.raw() + (row - first) * row_bytes,
                static_cast<std::size_t>(row_bytes));
    if (is_fp8) std::memcpy(out.scales, &scale, sizeof(scale));
  };
  return {count, [=](std::span<const std::int64_t> rows) {
            QuantizedLayer layer{
                type_name, type->format, {std::ssize(rows), columns}, type->floats};
            layer.read = [layer, rows, &read_row] {
              return rearrange(layer, [&](std::int64_t i, std::span<const RowOut> outs) {
                for (const RowOut& out : outs) read_row(rows[static_cast<std::size_t>(i++)], out);
              });
            };
            return layer;
          }};
}

}  // namespace anybit::io
