#include <algorithm>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

std::uint8_t nearest_code(const Codebook4& book, float scaled) {
  std::size_t rank = 0;
  while (rank < book.midpoints.size() && book.midpoints[rank] < scaled) ++rank;
  return book.ascending[rank];
}

/// The elements of a stored tensor. `in` holds the packed codes and then the scales.
auto elements(Quant4 type, std::int64_t blocksize, Tensors in) {
  return [&values = codebook(type).values, blocksize, packed = in[0].data<std::uint8_t>(),
          absmax = BlockScales(in.subspan(1))](std::int64_t index) -> double {
    return values[code_at(packed, index)] * absmax[index / blocksize];
  };
}

}  // namespace

void run(const ops::Quantize4Bit& op, Tensors in, Tensors out) {
  const Tensor& x = in[0];
  auto* absmax = out[1].data<float>();
  std::fill_n(absmax, out[1].size(), 0.0F);
  for (std::int64_t i = 0; i < x.size(); ++i) {
    store(out[1], i / op.blocksize, max_or_nan(absmax[i / op.blocksize], std::fabs(load(x, i))));
  }
  const auto code = [&](std::int64_t i) {
    // An odd count is padded with a zero.
    const float value = i < x.size() ? static_cast<float>(load(x, i)) : 0;
    return nearest_code(codebook(op.type), value * inverse_absmax(absmax[i / op.blocksize]));
  };
  for (std::int64_t byte = 0; byte < out[0].size(); ++byte) {
    store(out[0], byte, code(2 * byte) << 4 | code(2 * byte + 1));
  }
}

void run(const ops::Dequantize4Bit& op, Tensors in, Tensors out) {
  const auto element = elements(op.type, op.blocksize, in);
  for (std::int64_t i = 0; i < out[0].size(); ++i) store(out[0], i, element(i));
}

void run(const ops::Matmul4Bit& op, Tensors in, Tensors out) {
  const auto element = elements(op.type, op.blocksize, in.subspan(2));
  const auto weight = [&](std::int64_t n, std::int64_t k) {
    return element(op.backward ? k * op.shape[1] + n : n * op.shape[1] + k);
  };
  product(in[0], weight, in[1], out[0]);
}

}  // namespace anybit::reference
