// The precision `fastest`, on every instruction set.
#include <cmath>

#include "testing.hpp"

namespace anybit {
namespace {

constexpr std::int64_t kWidth = 70;
constexpr std::int64_t kDepth = 512;

class Fastest : public testing::TestWithParam<std::string> {
 protected:
  Tensor run(const ops::Op& op, const std::vector<Tensor>& inputs) const {
    return registry_.run(op, inputs)[0];
  }
  Registry registry_ = only_cpu(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, Fastest, testing::ValuesIn(cpu_targets()),
                         [](const auto& test) { return test.param; });

/// Those whose weights bytes hold exactly, on both sides of each limit of the 16-bit sums.
std::vector<WeightFormat> whole_formats() {
  std::vector<WeightFormat> formats{ops::int8_format(), ops::int8_format(32)};
  formats.push_back({Family::lookup,
                     4,
                     32,
                     ScaleStorage::plain,
                     1,
                     {-127, -90, -64, -33, -9, -2, -1, 0, 1, 3, 12, 40, 65, 100, 126, 127}});
  formats.push_back(
      {Family::lookup, 4, 16, {}, 1, {-16, -8, -3, -1, 0, 1, 2, 3, 4, 6, 8, 9, 12, 14, 15, 16}});
  formats.push_back({Family::ternary, TernaryCodes::kBits, 64, {}, 1, {-63, 0, 1, 63}});
  for (const int bits : VectorCodes::kBits) {
    const float most = bits % 3 == 0 ? 16 : 63;
    formats.push_back({Family::vectors,
                       bits,
                       32,
                       {},
                       1,
                       {1, 2, 3, most, 5, 6, 7, most, -1, -2, -3, -most, -5, -6, -7, -most}});
  }
  for (const std::int64_t bits : {1, 2, 3, 4, 5, 6, 8}) {
    for (const std::int64_t group : {16, 32, 128}) {
      for (const OffsetStorage offsets : {OffsetStorage::middle, OffsetStorage::plain})
        formats.push_back({Family::affine, bits, group, ScaleStorage::plain, 1, {}, offsets});
    }
  }
  return formats;
}

/// x, no bias, and a matrix whose first rows are all ones and all zeros in their bits.
std::vector<Tensor> inputs_for(const WeightFormat& format, const Tensor& x) {
  std::vector<Tensor> inputs{x, {}};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& type : in_order(ops::storage_types(format, {kWidth, kDepth}, DType::f32))) {
    inputs.push_back(!type ? Tensor()
                     : type->dtype == DType::f32
                         ? random_floats(type->shape, static_cast<unsigned>(inputs.size()))
                         : Tensor::empty(*type));
  }
  if (const Tensor& grid = inputs[ops::QuantizedMatmul::at.matrix.nested_code]; grid.defined()) {
    for (std::size_t i = 0; i < grid.bytes(); ++i)
      grid.raw()[i] = static_cast<std::byte>(i < 2 || i + 2 >= grid.bytes() ? 255 : random());
  }
  const Tensor& codes = inputs[ops::QuantizedMatmul::at.matrix.codes];
  const std::size_t row_bytes = codes.bytes() / kWidth;
  for (std::size_t i = 0; i < codes.bytes(); ++i)
    codes.raw()[i] = static_cast<std::byte>(i < row_bytes ? 255 : i < 2 * row_bytes ? 0 : random());
  return inputs;
}

/// The kit's tolerance is too wide to notice one wrong element. This x has nothing to round,
/// also where 16 bits stand in for bytes, since 16383 is 127 · 129.
TEST_P(Fastest, SumsOfBytesAreExactEvenAtTheirLargest) {
  const Tensor x = Tensor::empty(DType::f32, {9, kDepth});
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (std::int64_t i = 0; i < x.size(); ++i) {
    const int any = i % 16 == 5 ? -127 : static_cast<int>(random() % 255) - 127;
    const std::array whole{127, -127, i % 4 < 2 ? 127 : -127, any};
    x.data<float>()[i] = std::ldexp(
        static_cast<float>(whole[std::min<std::size_t>(static_cast<std::size_t>(i / kDepth), 3)]),
        static_cast<int>(i / 64 % 3) - 7);
  }
  for (const WeightFormat& format : whole_formats()) {
    const std::vector<Tensor> inputs = inputs_for(format, x);
    const Tensor y =
        run(ops::QuantizedMatmul{format, {kWidth, kDepth}, Precision::fastest}, inputs);
    const Tensor wanted =
        registry_for("reference").run(ops::QuantizedMatmul{format, {kWidth, kDepth}}, inputs)[0];
    // For the sums in floats. A typical product is some hundred times as much.
    const double allowed =
        std::ldexp(1e-3, static_cast<int>(format.family == Family::affine ? format.bits : 8)) /
        format.unit;
    for (std::int64_t i = 0; i < y.size(); ++i) {
      ASSERT_NEAR(y.data<float>()[i], wanted.data<float>()[i], allowed)
          << to_string(format.family) << " of " << format.bits << " bits in groups of "
          << format.group << ", " << to_string(format.offset_storage);
    }
  }
}

TEST_P(Fastest, ARowHasTheSameBitsAloneInABatchAndOnAnyThreads) {
  const Tensor x = random_floats({135, kDepth}, 1);
  for (const WeightFormat& format : whole_formats()) {
    if (format.group == 128 && format.bits != 4) continue;
    const ops::QuantizedMatmul op{format, {kWidth, kDepth}, Precision::fastest};
    std::vector<Tensor> inputs = inputs_for(format, x);
    const ScopedThreads one(1);
    const Tensor batch = run(op, inputs);
    const ScopedThreads many(5);
    for (const std::int64_t rows : {1, 2, 7, 40}) {
      inputs[0] = x.slice(93, rows);
      EXPECT_TRUE(same_bits(run(op, inputs), batch.slice(93, rows)))
          << format.bits << " bits, " << rows << " rows";
    }
  }
}

/// The bounds that docs/ops.md gives, on activations with outliers.
TEST_P(Fastest, ItAndFastStayWithinTheirDocumentedBounds) {
  const Tensor x = random_floats({kDepth}, 1);
  x.data<float>()[70] = 3000;
  const Quantized4Bit q = quantize_4bit(random_floats({200, kDepth}, 2));
  const Tensor w = dequantize_4bit(q);
  for (const auto& [precision, of_x, of_w] :
       {std::tuple{Precision::fast, 0x1p-14, 0x1p-12},
        std::tuple{Precision::fastest, 1 / 254.0, 1 / 254.0}}) {
    const Tensor y = run(product_of(q, precision), {x, {}, q.packed, q.absmax});
    for (std::int64_t n = 0; n < y.size(); ++n) {
      double exact = 0;
      double bound = 0;
      for (std::int64_t k = 0; k < kDepth; ++k) {
        float x_max = 0;
        const Tensor block = x.slice(k / 64 * 64, 64);
        for (const float value : block.span<float>()) x_max = std::max(x_max, std::fabs(value));
        const double a = x.data<float>()[k];
        const double b = w.data<float>()[n * kDepth + k];
        exact += a * b;
        bound += std::fabs(b) * x_max * of_x +
                 std::fabs(a) * q.absmax.data<float>()[(n * kDepth + k) / 64] * of_w;
      }
      ASSERT_NEAR(y.data<float>()[n], exact, bound) << to_string(precision);
    }
  }
}

}  // namespace
}  // namespace anybit
