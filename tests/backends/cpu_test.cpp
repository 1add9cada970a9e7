#include <sys/mman.h>

#include <cmath>

#include "testing.hpp"

namespace anybit {
namespace {

class CpuTarget : public testing::TestWithParam<std::string> {
 protected:
  Tensor run(const ops::Op& op, const std::vector<Tensor>& inputs) const {
    return registry_.run(op, inputs)[0];
  }
  Registry registry_ = only_cpu(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, CpuTarget, testing::ValuesIn(cpu_targets()),
                         [](const auto& test) { return test.param; });

/// A copy that ends where an unreadable page begins.
Tensor before_a_wall(const Tensor& tensor) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t size = (tensor.bytes() / page + 1) * page;
  auto* start = static_cast<std::byte*>(
      mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + size, page, PROT_NONE);
  std::byte* data = std::copy_backward(tensor.raw(), tensor.raw() + tensor.bytes(), start + size);
  return Tensor::borrow(data, tensor.type(),
                        {start, [=](void* mapped) { munmap(mapped, size + page); }});
}

TEST_P(CpuTarget, ConformsOnEveryOp) {
  for (const std::uint64_t seed : {1U, 2U}) {
    const auto reports =
        check_conformance(*make_cpu_backend(GetParam()), *make_reference_backend(), {seed});
    EXPECT_EQ(reports.size(), ops::tensor_ops().size());
    for (const OpConformance& report : reports) {
      EXPECT_THAT(report.failures, IsEmpty()) << "seed " << seed;
      EXPECT_GT(report.passed, 0) << report.op;
      EXPECT_EQ(report.unsupported, 0) << report.op;
    }
  }
  const volatile long double two = 2;
  EXPECT_EQ(two * two, 4) << "a kernel has left the MMX registers in use";
}

TEST_P(CpuTarget, ARowHasTheSameBitsAloneInABatchAndOnAnyThreads) {
  const Tensor x = random_floats({135, 320}, 1);
  const Tensor w = random_floats({70, 320}, 2);
  const Quantized4Bit q = quantize_4bit(w);
  const std::vector<Tensor> int8 = registry_.run(ops::QuantizeBlockInt8{}, {&w, 1});
  const WeightFormat in_blocks = ops::int8_format(ops::kInt8Block);
  const std::vector<std::pair<ops::Op, std::vector<Tensor>>> calls{
      {product_of(w), {x, {}, w}},
      {product_of(w), {x, {}, cast(w, DType::bf16)}},
      {product_of(q), {x, {}, q.packed, q.absmax}},
      {product_of(q, Precision::fast), {x, {}, q.packed, q.absmax}},
      {ops::QuantizedMatmul{in_blocks, w.shape(), Precision::fast}, {x, {}, int8[0], int8[1]}},
      {ops::QuantizedMatmul{in_blocks, w.shape()}, {x, {}, int8[0], int8[1]}},
      {ops::Softmax{}, {x}},
      {ops::Gelu{}, {x}}};
  for (auto [op, inputs] : calls) {
    const Tensor batch = run(op, inputs);
    for (const int threads : {1, 5}) {
      const ScopedThreads scope(threads);
      for (const std::int64_t rows : {1, 2, 7, 132}) {
        inputs[0] = x.slice(3, rows);
        EXPECT_TRUE(same_bits(run(op, inputs), batch.slice(3, rows)))
            << ops::name(op) << ", " << rows << " rows";
      }
    }
  }
}

TEST_P(CpuTarget, OneRowThatIsSharedOutHasTheBitsOfOneThread) {
  const Tensor x = random_floats({1, 1024}, 1);
  const Tensor w = random_floats({700, 1024}, 2);
  const Quantized4Bit q = quantize_4bit(w);
  const Quantized4Bit q32 = quantize_4bit(w, Quant4::nf4, 32);
  const QuantizedInt8 q8 = int8_vectorwise_quant(w);
  const Tensor token = random_floats({1, 128}, 3);
  const std::vector<std::pair<ops::Op, std::vector<Tensor>>> calls{
      {product_of(w), {x, {}, w}},
      {product_of(q), {x, {}, q.packed, q.absmax}},
      {product_of(q, Precision::fast), {x, {}, q.packed, q.absmax}},
      {product_of(q32, Precision::fast), {x, {}, q32.packed, q32.absmax}},
      {ops::QuantizedMatmul{ops::int8_format(), w.shape(), Precision::fast},
       {x, {}, q8.codes, q8.absmax}},
      {ops::PagedAttention{},
       one_sequence(random_floats({1, 256}, 4), token, token, random_floats({64, 2, 64, 32}, 5),
                    random_floats({64, 2, 32, 64}, 6), 2000)}};
  for (const auto& [op, inputs] : calls) {
    const ScopedThreads one(1);
    const Tensor alone = run(op, inputs);
    for (const int threads : {2, 5}) {
      const ForkJoins fork_joins(threads);
      EXPECT_TRUE(same_bits(run(op, inputs), alone)) << ops::name(op);
      EXPECT_TRUE(fork_joins.count > 0 || !has_simd()) << ops::name(op) << " ran inline";
    }
  }
}

/// Unpacked weights are read in ways of their own for one row, and for nested scales.
TEST_P(CpuTarget, Unpacked4BitWeightsGiveTheSameBitsInEveryWay) {
  for (const Shape& shape : {Shape{64, 128}, Shape{128, 384}, Shape{200, 1152}, Shape{64, 4096}}) {
    const Quantized4Bit q = quantize_4bit(random_floats(shape, 1), Quant4::nf4, 64, true);
    const std::vector nested{q.absmax, q.nested_absmax, q.nested_code, q.nested_offset};
    const Tensor plain = Tensor::empty(DType::f32, q.absmax.shape());
    for (std::int64_t i = 0; i < plain.size(); ++i) plain.data<float>()[i] = BlockScales(nested)[i];
    const Tensor x = random_floats({2, shape[1]}, 2);
    const Tensor both = run(product_of(q, Precision::fast), {x, {}, q.packed, plain});

    for (const std::vector<Tensor>& scales : {std::vector{plain}, nested}) {
      ops::QuantizedMatmul op = product_of(q, Precision::fast);
      if (scales.size() > 1) op.format.scale_storage = ScaleStorage::nested;
      for (const std::int64_t rows : {1, 2}) {
        std::vector<Tensor> inputs{x.slice(0, rows), {}, before_a_wall(q.packed)};
        for (const Tensor& part : scales) inputs.push_back(before_a_wall(part));
        EXPECT_TRUE(same_bits(run(op, inputs), both.slice(0, rows)))
            << rows << " rows of " << shape[1] << ", " << scales.size() << " tensors of scales";
      }
    }
  }
}

TEST_P(CpuTarget, NeverReadsPastTheEnd) {
  for (const Shape& shape : {Shape{1, 65}, Shape{3, 33}, Shape{16, 64}, Shape{17, 128}}) {
    const Tensor w = random_floats(shape, 1);
    const Tensor x = random_floats({2, shape[1]}, 2);
    const Quantized4Bit q = quantize_4bit(w);
    const std::vector<std::pair<ops::Op, std::vector<Tensor>>> calls{
        {ops::Quantize4Bit{}, {w}},
        {ops::Dequantize4Bit{.shape = shape}, {q.packed, q.absmax}},
        {product_of(q, Precision::fast), {x, random_floats({shape[0]}, 3), q.packed, q.absmax}},
        {product_of(q, Precision::exact, /*backward=*/true),
         {random_floats({shape[0]}, 3), {}, q.packed, q.absmax}},
        {product_of(w), {x, {}, cast(w, DType::f16)}},
        {ops::Softmax{0}, {w}}};
    for (auto [op, inputs] : calls) {
      const Tensor expected = run(op, inputs);
      for (Tensor& input : inputs) input = input.defined() ? before_a_wall(input) : input;
      EXPECT_TRUE(same_bits(run(op, inputs), expected)) << ops::name(op);
    }
  }
}

/// 9,000 positions are more than the scratch memory has partials for, so they take several waves.
TEST_P(CpuTarget, AFewTokensShareOutTheirContextAndKeepTheirBits) {
  constexpr std::int64_t kStart = 9000;
  const Tensor q = random_floats({40, 16}, 1);
  const Tensor kv = random_floats({40, 8}, 2);
  const Tensor keys = random_floats({290, 1, 8, 32}, 3);
  const Tensor values = random_floats({290, 1, 32, 8}, 4);
  const auto attend = [&](std::int64_t tokens) {
    return run(ops::PagedAttention{}, one_sequence(q.slice(0, tokens), kv.slice(0, tokens),
                                                   kv.slice(0, tokens), keys, values, kStart));
  };
  const ScopedThreads one(1);
  const Tensor together = attend(40);
  for (const std::int64_t tokens : {1, 3, 16, 40}) {
    const ForkJoins fork_joins(8);
    EXPECT_TRUE(same_bits(attend(tokens), together.slice(0, tokens))) << tokens;
    EXPECT_TRUE(fork_joins.most_threads == 8 || !has_simd()) << tokens;
  }
}

TEST(Cpu, FusedMatmulAndAttentionNeedLittleMemory) {
  const Quantized4Bit q = quantize_4bit(random_floats({1024, 1024}, 1));
  const Tensor x = random_floats({4, 1024}, 2);
  reset_peak_memory();
  matmul_4bit(x, q);
  EXPECT_LT(get_peak_memory() - get_active_memory(), q.packed.bytes() / 8);

  const Tensor tokens = random_floats({2048, 16}, 3);
  const Tensor keys = Tensor::zeros(DType::f32, {64, 1, 16, 32});
  const Tensor values = Tensor::zeros(DType::f32, {64, 1, 32, 16});
  reset_peak_memory();
  attention(tokens, tokens, tokens, keys, values, 0);
  EXPECT_LT(get_peak_memory() - get_active_memory(), 2 * tokens.bytes());
}

TEST(Cpu, AnUnknownTargetListsTheValidOnes) {
  EXPECT_THAT([] { make_cpu_backend("Z80"); }, fails_with<InvalidArgument>(cpu_targets().front()));
}

}  // namespace
}  // namespace anybit
