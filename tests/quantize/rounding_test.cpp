#include "quantize/rounding.hpp"

#include <gmock/gmock.h>

#include <random>

#include "quantize/gguf_budget.hpp"

namespace anybit::quantizer {
namespace {

Tensor normal_matrix(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  const Tensor matrix = Tensor::empty(DType::f32, shape);
  std::ranges::generate(matrix.span<float>(), [&] { return normal(random); });
  return matrix;
}

/// Σ (x · wᵀ - wanted)², in doubles.
double squared_error(const Tensor& x, const Tensor& w, const Tensor& wanted) {
  const std::int64_t columns = x.shape()[1];
  double sum = 0;
  for (std::int64_t i = 0; i < wanted.size(); ++i) {
    const float* row = x.data<float>() + i / w.shape()[0] * columns;
    const double y =
        std::inner_product(row, row + columns, w.data<float>() + i % w.shape()[0] * columns, 0.0);
    sum += std::pow(y - wanted.data<float>()[i], 2);
  }
  return sum;
}

Tensor weights_in_blocks(const io::GgufType& type, const Rounded& rows) {
  const Shape shape = rows.weights.shape();
  const io::BlockEncoder encoder(type);
  const MatrixInputs<Tensor> read = io::rearrange(
      {"", type.format, shape, type.floats},
      [&](std::int64_t row, std::span<const io::RowOut> outs) {
        for (const io::RowOut& out : outs) {
          std::vector<std::uint8_t> blocks(io::GgufWriter::Entry{&type, shape}.row_bytes());
          encoder.encode(row_in(rows.stored, row++, shape[0]), blocks);
          type.read(blocks.data(), blocks.data() + blocks.size(), out);
        }
      });
  std::ranges::copy(std::as_bytes(type.grid), read.nested_code.raw());
  std::vector<std::int32_t> all(static_cast<std::size_t>(shape[0]));
  std::iota(all.begin(), all.end(), 0);
  return compute(ops::QuantizedEmbedding{type.format, shape}, Tensor::from(all), read.codes,
                 read.scales, read.nested_scales, read.nested_code, read.nested_offset,
                 read.offsets);
}

TEST(Rounding, EachTypeHoldsWhatWasChosenForItAndErrsLittleMoreThanItsBitsAllow) {
  const Tensor weights = normal_matrix({5, 512}, 1);
  std::ranges::fill(weights.slice(4, 1).span<float>().first(300), 0);
  for (const char* name : {"IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K",
                           "IQ4_XS", "IQ4_NL", "Q4_K", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"}) {
    const io::GgufType& type = io::gguf_type(name);
    const double loss = round_matrix(
        weights, Moments(512).feedback({groups_of(type.format)}), encoding_of(type),
        [&](const Rounded& rows) {
          const Tensor read = weights_in_blocks(type, rows);
          for (std::int64_t i = 0; i < read.size(); ++i)
            ASSERT_NEAR(read.data<float>()[i], rows.weights.data<float>()[i], 1e-5) << name;
        });
    // No code of b bits has a mean square error below 4⁻ᵇ on normal numbers. Scales take up to 1.
    const double bits = 8.0 * static_cast<double>(type.bytes) / static_cast<double>(type.weights);
    EXPECT_LT(loss / static_cast<double>(weights.size()),
              std::pow(4, -bits + std::min(bits / 3.5, 1.3)))
        << name;
  }
}

TEST(Rounding, MakesUpForADriftOfTheInputsOrOfTheOutputs) {
  constexpr std::int64_t kTokens = 8000;
  const Tensor weights = normal_matrix({3, 160}, 1);
  const Tensor original = normal_matrix({kTokens, 160}, 2);
  const Tensor wanted = compute(ops::Matmul{}, original, compute(ops::Transpose{}, weights));
  // Each input has lost some of itself, and gained some of another that is far away.
  const Tensor x = Tensor::empty(original.type());
  const Tensor drift = Tensor::empty(original.type());
  for (std::int64_t i = 0; i < x.size(); ++i) {
    const float* from = original.data<float>();
    x.data<float>()[i] = 0.8F * from[i] + 0.3F * from[i - i % 160 + (i + 130) % 160];
    drift.data<float>()[i] = from[i] - x.data<float>()[i];
  }
  for (const DriftOf kind : {DriftOf::inputs, DriftOf::outputs}) {
    Moments moments(160, kind);
    moments.add(x, kind == DriftOf::inputs
                       ? drift
                       : compute(ops::Matmul{}, drift, compute(ops::Transpose{}, weights)));
    const io::GgufType& type = io::gguf_type("Q8_0");
    round_matrix(weights, moments.feedback({groups_of(type.format)}), encoding_of(type),
                 [&](const Rounded& rows) {
                   EXPECT_LT(squared_error(x, rows.weights, wanted),
                             0.2 * squared_error(x, weights, wanted));
                 });
  }
}

}  // namespace
}  // namespace anybit::quantizer
