// The f16 route against the bounds of docs/ops.md, with the reference's doubles as the oracle. The
// inputs are chosen to come near those bounds, which the kit's random ones do not.
#include <gtest/gtest.h>

#include <numeric>

#include "anybit/anybit.hpp"
#include "anybit/backends/builtin.hpp"
#include "core/elements.hpp"
#include "io/gguf/blocks.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit {
namespace {

class HalfRoute : public testing::Test {
 protected:
  void TearDown() override { unsetenv("ANYBIT_CUDA_TILING"); }

  /// With the inputs from number `first_constant` on as constants, which cuda packs.
  static Tensor on_cuda(const ops::Op& op, const std::vector<Tensor>& inputs,
                        std::size_t first_constant) {
    ir::Graph graph;
    std::vector<ir::ValueId> values;
    values.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      values.push_back(values.size() < first_constant ? graph.input("x", input.type())
                       : input.defined()              ? graph.constant(input)
                                                      : ir::ValueId{});
    }
    graph.output(graph.add(op, values));
    const auto plan = std::make_shared<const Plan>(std::move(graph), registry_for("cuda"));
    EXPECT_EQ(plan->steps().at(0).backend->name(), "cuda");
    return Executor(plan).run(std::span(inputs).first(first_constant))[0];
  }

  /// Each row of `x`, or each `run` of its elements, times a power of two from 2^least to 2^most.
  void scatter_sizes(const Tensor& x, std::int64_t run, std::int64_t least, std::int64_t most) {
    const Tensor powers = cases.uniform(DType::i32, {ceil_div(x.size(), run)}, least, most);
    for (std::int64_t i = 0; i < x.size(); ++i)
      store(x, i, std::ldexp(load(x, i), powers.data<std::int32_t>()[i / run]));
  }

  /// The inputs after x and the bias. Scales differ by far more than f16 spans.
  std::vector<Tensor> random_matrix(const WeightFormat& format, DType floats, const Shape& shape) {
    std::vector<Tensor> tensors;
    for (const auto& type : in_order(ops::storage_types(format, shape, floats))) {
      if (!type) {
        tensors.emplace_back();
      } else if (is_floating(type->dtype)) {
        const std::int64_t range = type->dtype == DType::f16 ? 10 : 40;
        tensors.push_back(cases.normal(type->dtype, type->shape));
        scatter_sizes(tensors.back(), ceil_div(type->shape.size(), shape[0]), -range, range / 2);
        scatter_sizes(tensors.back(), 1, -range / 2, 0);
      } else {
        const bool powers = tensors.size() == 1 && format.scale_storage == ScaleStorage::powers;
        const std::int64_t least = powers ? 90 : type->dtype == DType::i8 ? -128 : 0;
        tensors.push_back(
            cases.uniform(type->dtype, type->shape, least, powers ? 150 : least + 255));
      }
    }
    return tensors;
  }

  /// For each weight, the largest size that its group can hold.
  Tensor largest_of_groups(const WeightFormat& format, const Shape& shape,
                           std::vector<Tensor> inputs) {
    inputs.insert(inputs.begin(), Tensor::empty(DType::i32, {shape[0]}));
    for (std::int64_t i = 0; i < shape[0]; ++i) store(inputs[0], i, static_cast<double>(i));
    Tensor largest = Tensor::zeros(DType::f32, shape);
    for (int pattern = 0; pattern < 18; ++pattern) {
      if (format.family != Family::floats) {
        inputs[1] = Tensor::empty(inputs[1].type());
        std::fill_n(inputs[1].raw(), inputs[1].bytes(),
                    static_cast<std::byte>(pattern < 16 ? 0x11 * pattern : 0x6F + pattern));
      }
      const Tensor weights = cases.compute(ops::QuantizedEmbedding{format, shape}, inputs)[0];
      for (std::int64_t i = 0; i < largest.size(); ++i)
        store(largest, i, std::max(load(largest, i), std::fabs(load(weights, i))));
    }
    return largest;
  }

  std::shared_ptr<Backend> reference = make_reference_backend();
  conformance::Cases cases{*reference, 5};
};

std::vector<std::pair<WeightFormat, DType>> formats_to_try() {
  using enum OffsetStorage;
  std::vector<std::pair<WeightFormat, DType>> formats{
      {format_of(Quant4::nf4, 64), DType::f32},
      {format_of(Quant4::fp4, 128, true), DType::f32},
      {ops::int8_format(), DType::f32},
      {ops::QuantizeInt5::format, DType::bf16},
      {{Family::fp8, 8, 128, {}, 3}, DType::f32},
      {{Family::affine, 4, 128, {}, 1, {}, zero_points}, DType::f16},
      {{Family::affine, 3, 64, {}, 1, {}, plain}, DType::bf16},
      {{Family::affine, 8, 16, {}, 1, {}, plain}, DType::f32}};
  for (const io::GgufType& type : io::gguf_types()) {
    // The narrowest stay in float32, on the portable kernels.
    const bool is_packed = !type.format.codes_share_bits() && type.format.bits != 1;
    if (type.name != "F32" && is_packed) formats.emplace_back(type.format, type.floats);
  }
  return formats;
}

std::vector<double> sizes_of_row(const Tensor& matrix, std::int64_t row, double least_share) {
  std::vector<double> sizes;
  for (const float value : matrix.slice(row, 1).span<float>()) sizes.push_back(std::fabs(value));
  const double least = least_share * std::ranges::max(sizes);
  for (double& size : sizes) size = std::max(size, least);
  return sizes;
}

TEST_F(HalfRoute, ProductsKeepTheirBound) {
  for (const auto& [format, floats] : formats_to_try()) {
    for (const std::int64_t depth : {256, 14336}) {
      const Shape shape{9, depth};
      const Tensor x = cases.normal(DType::f32, {16, depth});
      scatter_sizes(x.slice(0, 4), 1, -30, 0);
      // With one element, or with one sign, no error cancels another.
      for (std::int64_t i = 4 * depth; i < x.size(); ++i) {
        const bool is_kept = i / depth < 8 || i % depth == i / depth * 13;
        store(x, i, is_kept ? std::fabs(load(x, i)) : 0);
      }
      scatter_sizes(x, depth, -40, 40);
      const std::vector<Tensor> matrix = random_matrix(format, floats, shape);
      std::vector<Tensor> inputs{x, {}};
      inputs.insert(inputs.end(), matrix.begin(), matrix.end());
      const ops::QuantizedMatmul op{format, shape, Precision::fast};
      const Tensor got = on_cuda(op, inputs, 1);
      const Tensor wanted = cases.compute(op, inputs)[0];
      const Tensor largest = largest_of_groups(format, shape, matrix);

      double worst = 0;
      for (std::int64_t i = 0; i < got.size(); ++i) {
        const std::vector<double> a = sizes_of_row(x, i / shape[0], 0x1p-28);
        const std::vector<double> b = sizes_of_row(largest, i % shape[0], 0x1p-16);
        const double bound = 3 * 0x1p-10 * std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
        const double error = std::fabs(load(got, i) - load(wanted, i));
        ASSERT_LE(error, bound) << to_string(format.family) << format.bits << ", output " << i;
        worst = std::max(worst, error / bound);
      }
      // Float32 would be a thousand times as near, so this shows that tensor cores were used.
      EXPECT_GT(worst, 0.01) << to_string(format.family) << format.bits;
    }
  }
}

TEST_F(HalfRoute, ExactStaysInFloat32) {
  const Shape shape{20, 512};
  const WeightFormat format = format_of(Quant4::nf4, 64);
  const Tensor x = cases.normal(DType::f32, {9, 512});
  const std::vector<Tensor> inputs{x,
                                   {},
                                   cases.uniform(DType::u8, {shape.size() / 2}, 0, 255),
                                   cases.normal(DType::f32, {shape.size() / 64})};
  const ops::QuantizedMatmul op{format, shape};
  const Tensor got = on_cuda(op, inputs, 1);
  const Tensor wanted = cases.compute(op, inputs)[0];
  for (std::int64_t i = 0; i < got.size(); ++i) ASSERT_NEAR(load(got, i), load(wanted, i), 2e-5);
}

TEST_F(HalfRoute, EveryTilingGivesARowTheBitsThatItHasAlone) {
  for (const auto& [format, floats] : formats_to_try()) {
    // In eight slices of unequal length, and for three experts in two.
    for (const std::int64_t count : {1, 3}) {
      const bool takes_any_depth = 32 % format.row_multiple() == 0;
      const std::int64_t depth = (count == 1 ? 2304 : 512) + (takes_any_depth ? 32 : 0);
      const Shape shape{count * 21, depth};
      const std::int64_t rows = count == 1 ? 70 : 150;
      const Tensor x = cases.normal(DType::f32, {rows, depth});
      const Tensor experts = cases.uniform(DType::i32, {rows, 1}, 0, 2);
      const std::vector<Tensor> matrix = random_matrix(format, floats, shape);
      const auto product = [&](std::int64_t first, std::int64_t size) {
        std::vector<Tensor> inputs{x.slice(first, size), experts.slice(first, size), {}};
        inputs.insert(inputs.end(), matrix.begin(), matrix.end());
        if (count > 1)
          return on_cuda(ops::RoutedMatmul{format, shape, Precision::fast, 0, count}, inputs, 2);
        inputs.erase(inputs.begin() + 1);
        return on_cuda(ops::QuantizedMatmul{format, shape, Precision::fast}, inputs, 1);
      };
      const auto bytes_of = [](const Tensor& y) {
        return std::vector(y.raw(), y.raw() + y.bytes());
      };
      unsetenv("ANYBIT_CUDA_TILING");
      const Tensor all = product(0, rows);
      for (const char* tiling : {"rows8", "rows16", "rows32", "rows64", "rows128"}) {
        setenv("ANYBIT_CUDA_TILING", tiling, 1);
        for (const auto& [first, size] : {std::pair{rows - 67, 67}, {11, 1}}) {
          ASSERT_TRUE(bytes_of(product(first, size)) == bytes_of(all.slice(first, size)))
              << to_string(format.family) << format.bits << ", " << tiling << ", " << size
              << " rows";
        }
      }
    }
  }
}

TEST_F(HalfRoute, AttentionKeepsItsBound) {
  constexpr std::int64_t kSize = 64, kTokens = 4, kPages = 140;
  const ops::KvLayout layout{1, kSize};
  std::vector<std::int32_t> table(kPages);
  std::iota(table.begin(), table.end(), 0);
  // Flat scores, in which every value counts, and steep ones, which move most when q is rounded.
  for (const double sharpness : {0.01, 1.0, 30.0}) {
    const Tensor q = cases.normal(DType::f32, {kTokens, kSize}, sharpness);
    const Tensor keys = cases.normal(DType::f16, layout.keys(kPages));
    const Tensor values = cases.uniform(DType::f16, layout.values(kPages), 0, 2000);
    const Tensor zeros = Tensor::zeros(DType::f32, q.shape());
    const std::vector<Tensor> inputs{q,
                                     zeros,
                                     zeros,
                                     keys,
                                     values,
                                     Tensor::from(std::vector{4470, 4471, 4472, 4473}),
                                     Tensor::zeros(DType::i32, {kTokens}),
                                     Tensor::from(table, {1, kPages})};
    const ops::PagedAttention op{.precision = Precision::fast};
    const Tensor got = registry_for("cuda").run(op, inputs)[0];
    const Tensor wanted = cases.compute(op, inputs)[0];
    double worst = 0;
    for (std::int64_t token = 0; token < kTokens; ++token) {
      double largest_score = 0;
      for (std::int64_t position = 0; position <= 4470 + token; ++position) {
        double sum = 0;
        for (std::int64_t i = 0; i < kSize; ++i)
          sum +=
              std::fabs(load(q, token * kSize + i) * load(keys, layout.key_index(0, position, i)));
        largest_score = std::max(largest_score, sum * op.scale_for(kSize));
      }
      for (std::int64_t i = token * kSize; i < (token + 1) * kSize; ++i) {
        const double error = std::fabs(load(got, i) - load(wanted, i));
        ASSERT_LE(error, 0x1p-10 * (1 + largest_score) * 2000) << sharpness;
        worst = std::max(worst, error);
      }
    }
    EXPECT_GT(worst, 0.002) << "float32 would be nearer";
  }
}

}  // namespace
}  // namespace anybit
