#include "testing.hpp"

namespace anybit {
namespace {

Tensor f32(const Shape& shape) { return Tensor::zeros(DType::f32, shape); }

void expect_refusal(const ops::Op& op, const std::vector<Tensor>& inputs,
                    const std::string& message) {
  EXPECT_THAT([&] { default_registry().run(op, inputs); }, fails_with<InvalidArgument>(message));
}

TEST(Validation, NamesTheOpTheArgumentWhatItGotAndWhatItNeeds) {
  expect_refusal(ops::Add{}, {f32({2, 3}), f32({3})}, "add: b is f32[3], but must be f32[2, 3]");
  expect_refusal(ops::Add{}, {f32({2})}, "add: b is missing, but must be given");
  expect_refusal(ops::Relu{}, {f32({2}), f32({2})}, "relu: the number of inputs is 2");
  expect_refusal(ops::Relu{}, {ints({1})}, "relu: x is i32[1], but must be one of f32, f16, bf16");
  expect_refusal(ops::Softmax{2}, {f32({2, 3})}, "softmax: dim is 2, but must be from -2 to 1");
  expect_refusal(ops::Matmul{}, {f32({2, 3}), f32({4, 5})},
                 "matmul: b is f32[4, 5], but must be f32[3, 5]");
  expect_refusal(ops::Matmul{}, {f32({2, 3}), f32({3})}, "matmul: b is f32[3], but must be 2-D");
  expect_refusal(product_of(f32({5, 4})), {f32({2, 3}), {}, f32({5, 4})},
                 "quantized_matmul: x is f32[2, 3], but must be [..., 4]");
  expect_refusal(product_of(f32({5, 4})), {f32({4}), f32({4}), f32({5, 4})},
                 "quantized_matmul: bias is f32[4]");
  expect_refusal(ops::RmsNorm{-1}, {f32({4}), f32({4})}, "rms_norm: eps is -1");
  expect_refusal(ops::Slice{3, 2}, {f32({4})}, "slice: the range is 2 columns from 3");
  expect_refusal(ops::Rope{}, {f32({1, 6}), f32({1, 2, 2})}, "whole number of heads of size 4");
}

TEST(Validation, RefusesIndicesOutOfRange) {
  expect_refusal(ops::Embedding{}, {f32({3, 2}), ints({0, 3})},
                 "ids holds 3, but the table has 3 rows");
  expect_refusal(ops::Embedding{}, {f32({3, 2}), ints({-1})}, "ids holds -1");
  const Tensor rows = f32({2, 4});
  std::vector<Tensor> in =
      one_sequence(rows, rows, rows, f32({1, 1, 4, 32}), f32({1, 1, 32, 4}), 31);
  expect_refusal(ops::PagedAttention{}, in, "positions holds 32, but a sequence has 1 pages");
  EXPECT_THAT(
      [&] { attention(rows, rows, rows, in[3], in[4], 31); },
      fails_with<InvalidArgument>("start is 31, but 2 tokens from there do not fit a cache of 32"));
  const Tensor keys = in[3];
  in[3] = Tensor::borrow(static_cast<const void*>(keys.raw()), keys.type());
  expect_refusal(ops::PagedAttention{}, in, "key_cache is read-only");
}

TEST(Validation, RefusesBadBlockSizesAndShortStorage) {
  for (const std::int64_t blocksize : {0, -64, 16, 100, 8192}) {
    expect_refusal(ops::Quantize4Bit{.blocksize = blocksize}, {f32({64})},
                   "blocksize is " + std::to_string(blocksize) + ", but must be a power of two");
  }
  const Tensor packed = Tensor::zeros(DType::u8, {33});
  expect_refusal(ops::Dequantize4Bit{.shape = {65}}, {packed, f32({1})},
                 "absmax is f32[1], but must be f32 with 2");
  expect_refusal(ops::Dequantize4Bit{.shape = {67}}, {packed, f32({2})},
                 "packed is u8[33], but must be u8 with 34");
}

TEST(Validation, IdentityAnswersToThreeNames) {
  for (const char* name : {"identity", "input", "id", "ID"})
    EXPECT_EQ(ir::Node(name).name(), "identity");
  EXPECT_THAT([] { ops::parse("conv"); }, fails_with<InvalidArgument>("one of: identity, cast"));
}

TEST(Validation, RefusesAWeightWithoutItsOutliers) {
  const Tensor x = floats({1, 9, 1, 1}, {2, 2});
  const QuantizedInt8 lacking = int8_vectorwise_quant(x, 6);
  const auto refuses = fails_with<InvalidArgument>("lacks its outlier columns");
  EXPECT_THAT([&] { matmul_8bit(x, lacking); }, refuses);
  EXPECT_THAT([&] { matmul_8bit_backward(x, lacking); }, refuses);
  EXPECT_THAT([&] { int8_scaled_matmul(lacking, lacking); }, refuses);
  EXPECT_THAT([&] { int8_mixed_matmul(x, lacking, lacking); }, refuses);
}

}  // namespace
}  // namespace anybit
