#include "ops/spellings.hpp"

namespace anybit::ops {
namespace {

constexpr ProductPositions kInLinear{Linear::at.x, Linear::at.bias, only_codes(Linear::at.weight)};
constexpr ProductPositions kIn4Bit{
    Matmul4Bit::at.x,
    Matmul4Bit::at.bias,
    {Matmul4Bit::at.packed, Matmul4Bit::at.absmax, Matmul4Bit::at.nested_absmax,
     Matmul4Bit::at.nested_code, Matmul4Bit::at.nested_offset, kNoInput}};
constexpr ProductPositions kIn8Bit{
    Matmul8Bit::at.x,
    Matmul8Bit::at.bias,
    {Matmul8Bit::at.codes, Matmul8Bit::at.absmax, kNoInput, kNoInput, kNoInput, kNoInput}};

}  // namespace

std::optional<Product<QuantizedMatmul>> as_general_product(const Op& op, InputTypes inputs) {
  using General = Product<QuantizedMatmul>;
  if (const auto* general = std::get_if<QuantizedMatmul>(&op))
    return General{*general, QuantizedMatmul::at};
  if (std::holds_alternative<Linear>(op))
    return General{{.shape = named_types<Linear>(inputs).weight.shape()}, kInLinear};
  if (const auto* four = std::get_if<Matmul4Bit>(&op)) {
    const bool nested = named_types<Matmul4Bit>(inputs).nested_absmax.given();
    return General{{format_of(four->type, four->blocksize, nested), four->shape, four->precision,
                    four->backward, four->bf16_codebook},
                   kIn4Bit};
  }
  if (const auto* eight = std::get_if<Matmul8Bit>(&op)) {
    const Matmul8Bit::Types in = named_types<Matmul8Bit>(inputs);
    const WeightFormat format = int8_format(in.absmax.shape().rank() == 2 ? kInt8Block : 0);
    return General{{format, in.codes.shape(), eight->precision, eight->backward}, kIn8Bit};
  }
  return std::nullopt;
}

std::optional<Product<Op>> as_older_product(const QuantizedMatmul& op, InputTypes inputs) {
  const WeightFormat& format = op.format;
  if (format.family == Family::floats) {
    if (op.backward) return std::nullopt;
    return Product<Op>{Linear{}, kInLinear};
  }
  const TensorType& scales = named_types<QuantizedMatmul>(inputs).matrix.scales.type();
  if (scales.dtype != DType::f32 && scales.dtype != DType::u8) return std::nullopt;
  if (const std::optional<Quant4> type = find_quant4(format)) {
    return Product<Op>{
        Matmul4Bit{*type, format.group, op.shape, op.precision, op.backward, op.bf16_codebook},
        kIn4Bit};
  }
  if ((format == int8_format() && scales.shape.rank() == 1) ||
      (format == int8_format(kInt8Block) && scales.shape.rank() == 2 &&
       scales.shape[0] == op.shape[0]))
    return Product<Op>{Matmul8Bit{op.precision, op.backward}, kIn8Bit};
  return std::nullopt;
}

Op op_of(Activation activation) {
  if (activation == Activation::relu) return Relu{};
  if (activation == Activation::silu) return Silu{};
  return Gelu{.tanh_approximation = activation == Activation::gelu_tanh};
}

Activation activation_of(const Op& op) {
  if (const auto* gelu = std::get_if<Gelu>(&op))
    return gelu->tanh_approximation ? Activation::gelu_tanh : Activation::gelu;
  if (std::holds_alternative<Silu>(op)) return Activation::silu;
  return std::holds_alternative<Relu>(op) ? Activation::relu : Activation::none;
}

}  // namespace anybit::ops
