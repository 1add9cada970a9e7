// What the reader of every quantized format gives: a layer in one of the families of
// `WeightFormat`. Getting there moves bits and never rounds, and waits until the layer is packed.
#pragma once

#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "anybit/core/function_ref.hpp"
#include "anybit/ops/format.hpp"

namespace anybit::io {

struct QuantizedLayer {
  /// What people call its format, such as "Q4_K".
  std::string name;
  WeightFormat format;
  Shape shape;
  /// As `ops::storage_types` takes it.
  DType floats = DType::f32;
  std::function<MatrixInputs<Tensor>()> read;
  /// i32: the input that each column of `shape` is multiplied with, or -1 for none. It is undefined
  /// if they are simply in order.
  Tensor inputs;
  /// If it is set, it reads only `count` rows: one expert of a stack.
  std::function<MatrixInputs<Tensor>(std::int64_t first, std::int64_t count)> read_part = {};

  /// Sets both ways to read. `reader` gets the wanted rows as a layer, and where they begin.
  void read_with(
      const std::function<MatrixInputs<Tensor>(const QuantizedLayer&, std::int64_t first)>& reader);
};

/// E2M1, the 4-bit floats of MXFP4, in groups of 32 whose scales are powers of two.
inline constexpr WeightFormat kMxfp4{
    Family::lookup,       4, 32,
    ScaleStorage::powers, 2, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};

/// The same in groups of 16, whose scales are 8-bit floats.
inline constexpr WeightFormat kNvfp4{Family::lookup, 4, 16, ScaleStorage::fp8, 2, kMxfp4.codebook};

/// Where a reader writes one row of a matrix. Each code takes a byte, except in the family
/// `vectors`, and the rest is as stored.
using RowOut = MatrixInputs<std::uint8_t*>;

/// Rows are read so many at a time, since some files keep the rows of a column together.
inline constexpr std::int64_t kReadTogether = 64;

/// The layer's tensors. `read(first, rows)` fills in the rows from `first` on, on any thread.
MatrixInputs<Tensor> rearrange(
    const QuantizedLayer& layer,
    FunctionRef<void(std::int64_t first, std::span<const RowOut> rows)> read);

/// Eight fields of `bits` bits, from the low end of `fields`, as eight bytes.
constexpr std::uint64_t spread_to_bytes(std::uint64_t fields, int bits) {
  const auto halve = [&](int kept, int distance, std::uint64_t places) {
    const std::uint64_t mask = ((std::uint64_t{1} << kept) - 1) * places;
    fields = (fields & mask) | (fields >> kept & mask) << distance;
  };
  halve(4 * bits, 32, 1);
  halve(2 * bits, 16, 0x1'0000'0001);
  halve(bits, 8, 0x1'0001'0001'0001);
  return fields;
}

/// Two codes of FP8 are NaN, which the family `fp8` lacks. A reader makes their row's scales NaN.
bool has_nan_code(const std::uint8_t* codes, std::int64_t count);

/// Fills `codes` from a little-endian stream of fields of `bits` bits.
void unpack_stream(const std::uint8_t* stream, int bits, std::span<std::uint8_t> codes);

inline const std::uint8_t* bytes_in(const Tensor& tensor) {
  return reinterpret_cast<const std::uint8_t*>(tensor.raw());
}

template <class T>
T load_unaligned(const std::uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

}  // namespace anybit::io
