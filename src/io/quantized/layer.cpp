#include "io/quantized/layer.hpp"

#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "core/allocator.hpp"
#include "ops/code_planes.hpp"

namespace anybit::io {
namespace {

void write_nibbles(const std::uint8_t* __restrict codes, std::int64_t count,
                   std::uint8_t* __restrict out) {
  for (std::int64_t i = 0; i < count / 2; ++i)
    out[i] = static_cast<std::uint8_t>(codes[2 * i] << 4 | codes[2 * i + 1]);
}

void write_digits(const std::uint8_t* __restrict codes, std::int64_t count,
                  std::uint8_t* __restrict out) {
  const auto quad = [&](std::ptrdiff_t number) {
    return load_unaligned<std::uint32_t>(codes + 4 * number);
  };
  for (; count > 0; count -= TernaryCodes::kRun, codes += TernaryCodes::kRun) {
    for (int word = 0; word < 3; ++word) {
      // Four numbers below 243, a byte each.
      std::uint32_t numbers = 0;
      for (int i = 0; i < 4; ++i) numbers = 3 * numbers + quad(4 * word + i);
      numbers = 3 * numbers + quad(12 + word);
      for (int shift = 0; shift < 32; shift += 8)
        *out++ = static_cast<std::uint8_t>(((numbers >> shift & 255) * 256 + 242) / 243);
    }
    *out++ =
        static_cast<std::uint8_t>(codes[60] | codes[61] << 2 | codes[62] << 4 | codes[63] << 6);
  }
}

using WriteCodes = void (*)(const std::uint8_t* codes, std::int64_t count, std::uint8_t* out);

/// Null if the reader writes the stored form itself.
WriteCodes code_writer(const WeightFormat& format) {
  using ops::write_planes;
  constexpr std::array<WriteCodes, 9> kByBits{nullptr,         write_planes<1>, write_planes<2>,
                                              write_planes<3>, write_planes<4>, write_planes<5>,
                                              write_planes<6>, nullptr,         write_planes<8>};
  if (format.family == Family::ternary) return write_digits;
  if (format.family == Family::affine) return kByBits.at(static_cast<std::size_t>(format.bits));
  return format.family == Family::lookup ? write_nibbles : nullptr;
}

}  // namespace

void QuantizedLayer::read_with(
    const std::function<MatrixInputs<Tensor>(const QuantizedLayer&, std::int64_t)>& reader) {
  read_part = [reader, whole = *this](std::int64_t first, std::int64_t count) {
    return reader({whole.name, whole.format, whole.shape.with(0, count), whole.floats}, first);
  };
  read = [part = read_part, rows = shape[0]] { return part(0, rows); };
}

MatrixInputs<Tensor> rearrange(const QuantizedLayer& layer,
                               FunctionRef<void(std::int64_t, std::span<const RowOut>)> read) {
  const auto types = ops::storage_types(layer.format, layer.shape, layer.floats);
  const auto result = transformed(types, [](const std::optional<TensorType>& type) {
    if (!type) return Tensor();
    // An expert that is not in memory is read again and again, and fresh pages would double that
    // time.
    const bool is_small = type->bytes() <= std::size_t{16} << 20;
    return allocate_tensor(*type, is_small ? WhenFreed::cache : WhenFreed::release, nullptr);
  });
  const std::int64_t rows = layer.shape[0];
  const std::int64_t columns = layer.shape[1];
  const std::int64_t padded = ceil_div(columns, CodePlanes::kRun) * CodePlanes::kRun;
  const WriteCodes write_codes = code_writer(layer.format);
  const auto row_of = [&](std::int64_t row) {
    return transformed(result, [&](const Tensor& tensor) {
      return reinterpret_cast<std::uint8_t*>(tensor.raw()) +
             static_cast<std::int64_t>(tensor.bytes()) / rows * row;
    });
  };
  parallel_for(ceil_div(rows, kReadTogether), 1, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> bytes(
        write_codes != nullptr ? static_cast<std::size_t>(kReadTogether * padded) : 0);
    std::vector<RowOut> out;
    for (std::int64_t first = begin * kReadTogether; first < std::min(end * kReadTogether, rows);
         first += kReadTogether) {
      const std::int64_t count = std::min(kReadTogether, rows - first);
      out.clear();
      for (std::int64_t i = 0; i < count; ++i) {
        out.push_back(row_of(first + i));
        if (write_codes != nullptr) out.back().codes = bytes.data() + i * padded;
      }
      read(first, out);
      for (std::int64_t i = 0; write_codes != nullptr && i < count; ++i)
        write_codes(bytes.data() + i * padded, columns, row_of(first + i).codes);
    }
  });
  return result;
}

bool has_nan_code(const std::uint8_t* codes, std::int64_t count) {
  std::uint8_t largest = 0;
  for (std::int64_t i = 0; i < count; ++i)
    largest = std::max(largest, static_cast<std::uint8_t>(codes[i] | 0x80));
  return largest == 0xFF;
}

void unpack_stream(const std::uint8_t* stream, int bits, std::span<std::uint8_t> codes) {
  std::uint8_t* to = codes.data();
  std::int64_t count = std::ssize(codes);
  if (bits == 8) {
    std::copy_n(stream, count, to);
    return;
  }
  // Eight bytes are read at a time, so the last few codes go through a buffer.
  for (; count * bits >= 64; count -= 8, stream += bits, to += 8) {
    const std::uint64_t eight = spread_to_bytes(load_unaligned<std::uint64_t>(stream), bits);
    std::memcpy(to, &eight, sizeof(eight));
  }
  std::uint64_t rest = 0;
  std::memcpy(&rest, stream, static_cast<std::size_t>(ceil_div(count * bits, 8)));
  for (; count > 0; --count, rest >>= bits)
    *to++ = static_cast<std::uint8_t>(rest & ((1U << bits) - 1));
}

}  // namespace anybit::io
