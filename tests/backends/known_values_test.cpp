#include <cmath>
#include <numbers>

#include "testing.hpp"

namespace anybit {
namespace {

/// Results worked out on paper. The conformance kit only shows that backends agree.
class KnownValues : public testing::TestWithParam<const char*> {
 protected:
  static std::vector<Tensor> run_all(const ops::Op& op, const std::vector<Tensor>& inputs) {
    return platform_registry().preferring(GetParam()).run(op, inputs);
  }
  static std::vector<float> run(const ops::Op& op, const std::vector<Tensor>& inputs) {
    return values_of(run_all(op, inputs)[0]);
  }
  static auto close_to(const std::vector<float>& values) {
    return Pointwise(FloatNear(1e-6F), values);
  }
};

INSTANTIATE_TEST_SUITE_P(Backends, KnownValues, testing::Values("reference", "cpu"),
                         [](const auto& test) { return std::string(test.param); });

TEST_P(KnownValues, Elementwise) {
  const Tensor x = floats({-1, 0, 2});
  EXPECT_THAT(run(ops::Identity{}, {x}), ElementsAre(-1, 0, 2));
  EXPECT_THAT(run(ops::Relu{}, {x}), ElementsAre(0, 0, 2));
  EXPECT_THAT(run(ops::Add{}, {x, x}), ElementsAre(-2, 0, 4));
  EXPECT_THAT(run(ops::Mul{}, {x, x}), ElementsAre(1, 0, 4));
  EXPECT_THAT(run(ops::Silu{}, {x}), close_to({-0.26894142F, 0, 1.76159416F}));
  EXPECT_THAT(run(ops::Gelu{}, {x}), close_to({-0.15865525F, 0, 1.95449974F}));
  EXPECT_THAT(run(ops::Gelu{.tanh_approximation = true}, {x}),
              close_to({-0.15880801F, 0, 1.95459769F}));
  EXPECT_THAT(run(ops::Cast{DType::i8}, {floats({-1.9F, 300, NAN})}), ElementsAre(-1, 127, 0));
}

TEST_P(KnownValues, SoftmaxAlongAnyDimension) {
  const Tensor x = floats({0, std::log(3.0F), 0, -INFINITY}, {2, 2});
  EXPECT_THAT(run(ops::Softmax{}, {x}), close_to({0.25, 0.75, 1, 0}));
  EXPECT_THAT(run(ops::Softmax{0}, {x}), close_to({0.5, 1, 0.5, 0}));
}

TEST_P(KnownValues, Norms) {
  EXPECT_THAT(run(ops::RmsNorm{0}, {floats({1, 7}), floats({10, 5})}), close_to({2, 7}));
  EXPECT_THAT(run(ops::LayerNorm{7}, {floats({1, 7}), floats({4, 8}), floats({1, 1})}),
              close_to({-2, 7}));
}

TEST_P(KnownValues, Products) {
  const Tensor a = floats({1, 2, 3, 4, 5, 6}, {2, 3});
  EXPECT_THAT(run(ops::Matmul{}, {a, a.reshape({3, 2})}), ElementsAre(22, 28, 49, 64));
  EXPECT_THAT(run(product_of(a), {a, floats({1, 0}), cast(a, DType::bf16)}),
              ElementsAre(15, 32, 33, 77));
  const Tensor dot = run_all(ops::Matmul{}, {floats({1, 2, 3}), floats({4, 5, 6})})[0];
  EXPECT_EQ(dot.shape(), Shape{});
  EXPECT_THAT(values_of(dot), ElementsAre(32));
  EXPECT_THAT(run(ops::Embedding{}, {a, ints({1, 0})}), ElementsAre(4, 5, 6, 1, 2, 3));
}

TEST_P(KnownValues, RopeTurnsTheTwoHalvesOfAHead) {
  const Tensor table =
      run_all(ops::RopeTable{}, {ints({2}), floats({std::numbers::pi_v<float> / 4, 0})})[0];
  EXPECT_THAT(run(ops::Rope{}, {floats({1, 2, 3, 4}, {1, 4}), table}), close_to({-3, 2, 1, 4}));
}

TEST_P(KnownValues, AttentionIsCausalAndSharesKvHeads) {
  // Two query heads on one kv head. The second token's scores are 0 and ±ln 3.
  const Tensor keys = Tensor::zeros(DType::f32, {1, 1, 1, 32});
  const Tensor values = Tensor::zeros(DType::f32, {1, 1, 32, 1});
  EXPECT_THAT(run(ops::PagedAttention{},
                  one_sequence(floats({5, 5, 1, -1}, {2, 2}), floats({0, std::log(3.0F)}, {2, 1}),
                               floats({4, 8}, {2, 1}), keys, values, 0)),
              close_to({4, 4, 7, 5}));
  EXPECT_EQ(values.data<float>()[1], 8);
}

TEST_P(KnownValues, ValuesMayBeNarrowerThanKeysOrBeTheirFirstElements) {
  // The second token's scores are 0 and ln 3.
  const Tensor q = floats({0, 0, 0, std::log(3.0F)}, {2, 2});
  const Tensor k = floats({4, 0, 8, 1}, {2, 2});
  const Tensor keys = Tensor::zeros(DType::f32, {1, 1, 2, 32});
  const ops::PagedAttention op{.scale = 1, .value_size = 1};
  EXPECT_THAT(run(op, one_sequence(q, k, floats({1, 5}, {2, 1}), keys,
                                   Tensor::zeros(DType::f32, {1, 1, 32, 1}), 0)),
              close_to({1, 4}));
  EXPECT_THAT(run(op, one_sequence(q, k, {}, keys, {}, 0)), close_to({4, 7}));
}

TEST_P(KnownValues, Nf4PutsTheEarlierCodeInTheHighNibble) {
  const std::vector<Tensor> stored =
      run_all(ops::Quantize4Bit{}, {floats({2, -2, 0, 0.9F, -0.2F})});
  EXPECT_THAT(stored[0].to_vector<std::uint8_t>(), ElementsAre(0xF0, 0x7C, 0x67));
  EXPECT_THAT(values_of(stored[1]), ElementsAre(2));
  EXPECT_THAT(run(ops::Dequantize4Bit{.shape = {5}}, stored),
              close_to({2, -2, 0, 0.88141966F, -0.18210007F}));
}

}  // namespace
}  // namespace anybit
