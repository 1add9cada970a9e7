#include <algorithm>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

std::uint8_t nearest_code(const Codebook4& book, float scaled) {
  std::size_t rank = 0;
  while (rank < book.midpoints.size() && book.midpoints[rank] < scaled) ++rank;
  return book.ascending[rank];
}

}  // namespace

void run(const ops::Quantize4Bit& op, In<ops::Quantize4Bit> in, Out<ops::Quantize4Bit> out) {
  const Tensor& x = in.x;
  auto* absmax = out.absmax.data<float>();
  std::fill_n(absmax, out.absmax.size(), 0.0F);
  for (std::int64_t i = 0; i < x.size(); ++i) {
    store(out.absmax, i / op.blocksize,
          max_or_nan(absmax[i / op.blocksize], std::fabs(load(x, i))));
  }
  const auto code = [&](std::int64_t i) {
    // An odd count is padded with a zero.
    const float value = i < x.size() ? static_cast<float>(load(x, i)) : 0;
    return nearest_code(codebook(op.type), value * inverse_absmax(absmax[i / op.blocksize]));
  };
  for (std::int64_t byte = 0; byte < out.packed.size(); ++byte) {
    store(out.packed, byte, code(2 * byte) << 4 | code(2 * byte + 1));
  }
}

void run(const ops::Dequantize4Bit& op, In<ops::Dequantize4Bit> in, const Tensor& out) {
  const StoredWeights stored(
      format_of(op.type, op.blocksize), out.size(),
      {in.packed, in.absmax, in.nested_absmax, in.nested_code, in.nested_offset, Tensor()});
  for (std::int64_t i = 0; i < out.size(); ++i) store(out, i, stored(0, i));
}

}  // namespace anybit::reference
