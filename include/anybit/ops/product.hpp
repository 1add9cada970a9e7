// The product of activations with weights in any format, alone and with what surrounds it in a
// model.
#pragma once

#include "anybit/ops/format.hpp"

#pragma GCC visibility push(default)
namespace anybit {

enum class Norm : std::uint8_t { none, rms, layer };
constexpr std::array<std::string_view, 3> names_of(Norm /*any*/) {
  return {"none", "rms", "layer"};
}

enum class Activation : std::uint8_t { none, relu, silu, gelu, gelu_tanh };
constexpr std::array<std::string_view, 5> names_of(Activation /*any*/) {
  return {"none", "relu", "silu", "gelu", "gelu_tanh"};
}

namespace ops {

/// x[..., k] · Wᵀ + bias[n], where W of `shape` [n, k] is stored in `format` and never expanded as
/// a whole. With `backward`, it is x · W + bias instead. The output has the dtype of x.
struct QuantizedMatmul {
  static constexpr std::string_view name = "quantized_matmul";
  template <class T>
  struct Inputs {
    T x, bias;
    MatrixInputs<T> matrix;
  };
  ANYBIT_INPUT_NAMES("x, bias, codes, scales, nested_scales, nested_code, nested_offset, offsets");
  static constexpr std::array by_rows{at.x};

  WeightFormat format;
  Shape shape;
  /// Without `rounds_floats`, weights in f32 and `backward` are multiplied exactly. Other `floats`
  /// and `fp8` may meet rows in f16, but no integers.
  Precision precision = Precision::exact;
  bool backward = false;
  /// For x in bf16: lets a backend round the codebook to bf16, and use such instructions.
  bool bf16_codebook = false;
  /// For `floats` or `backward`: lets a backend round the weights to 12 bits, as `fast` does with a
  /// codebook.
  bool rounds_floats = false;
  ANYBIT_ATTRIBUTES(format, shape, precision, backward, bf16_codebook, rounds_floats);

  OutputTypes infer(const Types& in) const;
  /// The columns of x, and those of the output.
  std::int64_t depth() const { return shape[backward ? 0 : 1]; }
  std::int64_t width() const { return shape[backward ? 1 : 0]; }
};

/// The rows of W that ids[...] name → f32[..., k]. It is as exact as a product with W is.
struct QuantizedEmbedding {
  static constexpr std::string_view name = "quantized_embedding";
  template <class T>
  struct Inputs {
    T ids;
    MatrixInputs<T> matrix;
  };
  ANYBIT_INPUT_NAMES("ids, codes, scales, nested_scales, nested_code, nested_offset, offsets");
  static constexpr std::array by_rows{at.ids};
  static constexpr std::array inspects{at.ids};

  WeightFormat format;
  Shape shape;
  Precision precision = Precision::exact;
  ANYBIT_ATTRIBUTES(format, shape, precision);

  OutputTypes infer(const Types& in) const;
  void check_values(std::span<const Tensor> in) const;
};

/// One to three linear layers that read the same x[..., k], in f32. The planner makes it from the
/// ops that it stands for:
///
///   h = norm(x)                   `RmsNorm` or `LayerNorm`, unless `norm` is none
///   yᵢ = h · Wᵢᵀ + biasᵢ          for each layer whose codes are given
///   y₀ = activation(y₀)
///   y₀ = y₀ · y₁                  if `gated`. There are then two layers and one output
///   y₀ = y₀ + residual            if that is given
struct FusedLinear {
  static constexpr std::string_view name = "fused_linear";
  static constexpr std::size_t kMostLayers = 3;
  template <class T>
  struct LayerInputs {
    T bias;
    MatrixInputs<T> matrix;
  };
  template <class T>
  struct Inputs {
    T x, norm_weight, norm_bias, residual;
    std::array<LayerInputs<T>, kMostLayers> layers;
  };
#define ANYBIT_LAYER(i)                                                         \
  ", layers." #i ".bias, layers." #i ".codes, layers." #i ".scales, layers." #i \
  ".nested_scales, layers." #i ".nested_code, layers." #i ".nested_offset, layers." #i ".offsets"
  ANYBIT_INPUT_NAMES("x, norm_weight, norm_bias, residual" ANYBIT_LAYER(0) ANYBIT_LAYER(1)
                         ANYBIT_LAYER(2));
#undef ANYBIT_LAYER
  ANYBIT_OUTPUTS(y0, y1, y2);
  static constexpr std::array by_rows{at.x, at.residual};

  Norm norm = Norm::none;
  float eps = 1e-5F;
  std::array<QuantizedMatmul, kMostLayers> layers;
  Activation activation = Activation::none;
  bool gated = false;
  ANYBIT_ATTRIBUTES(norm, eps, layers, activation, gated);

  OutputTypes infer(const Types& in) const;
  static std::size_t count_layers(const Types& in);
};

/// x[n, k] → codes, and a bf16 scale for every 64 values of a row, in `format`: 5.25 bits a weight.
///
///     scale = (the group's value that is furthest from 0) / -16
///     code = min(round(x / scale), 15) + 16
///
/// Of two that are equally far, the negative one counts. Models are quantized so while they load.
struct QuantizeInt5 {
  static constexpr std::string_view name = "quantize_int5";
  static constexpr WeightFormat format{
      .family = Family::affine, .bits = 5, .group = 64, .offset_storage = OffsetStorage::middle};
  ANYBIT_INPUTS(x);
  ANYBIT_OUTPUTS(codes, scales);
  static OutputTypes infer(const Types& in);
};

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
