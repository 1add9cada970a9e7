#include "anybit/timing.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <random>

#include "anybit/backends/platform.hpp"
#include "anybit/core/parallel.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

/// Each element is one of 256.
template <class T>
void fill_from(const std::array<T, 256>& choices, const Tensor& tensor, std::uint64_t seed) {
  constexpr std::int64_t kPiece = 1 << 16;
  T* elements = reinterpret_cast<T*>(tensor.raw());
  parallel_for(ceil_div(tensor.size(), kPiece), 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t piece = first; piece < end; ++piece) {
      std::mt19937_64 random(seed << 32 | static_cast<std::uint64_t>(piece));
      std::uint64_t bits = 0;
      const std::int64_t stop = std::min(tensor.size(), (piece + 1) * kPiece);
      for (std::int64_t i = piece * kPiece; i < stop; ++i) {
        bits = i % 8 == 0 ? random() : bits >> 8;
        elements[i] = choices[bits & 255];
      }
    }
  });
}

std::vector<Tensor> random_matrix(const WeightFormat& format, DType floats, const Shape& shape,
                                  float size) {
  std::vector<Tensor> tensors;
  for (const auto& type : in_order(ops::storage_types(format, shape, floats)))
    tensors.push_back(type ? random_tensor(*type, tensors.size(), size) : Tensor());
  return tensors;
}

/// One whose products are about as large as their x, so that a chain of them stays in range.
std::vector<Tensor> balanced_matrix(const WeightFormat& format, DType floats, const Shape& shape) {
  const Shape row{1, shape.columns()};
  std::vector<Tensor> inputs = random_matrix(format, floats, row, 1);
  inputs.insert(inputs.begin(), Tensor::zeros(DType::i32, {1}));
  const Tensor weights = host_registry().run(ops::QuantizedEmbedding{format, row}, inputs)[0];
  float squares = 0;
  for (const float weight : weights.span<float>()) squares += weight * weight;
  return random_matrix(format, floats, shape, 1 / std::sqrt(squares));
}

}  // namespace

Tensor random_tensor(const TensorType& type, std::uint64_t seed, float size) {
  const Tensor tensor = Tensor::empty(type);
  const auto fill = [&]<class T>(T /*any*/) {
    std::array<T, 256> choices{};
    for (std::size_t i = 0; i < choices.size(); ++i) {
      const auto value = static_cast<float>(i);
      choices[i] = static_cast<T>(std::is_integral_v<T> ? value : (value / 127.5F - 1) * size);
    }
    fill_from(choices, tensor, seed);
  };
  if (is_floating(type.dtype)) {
    visit_floating(type.dtype, fill);
  } else {
    fill(std::uint8_t{});
  }
  return tensor;
}

double median_seconds(int warm_ups, FunctionRef<void()> work) {
  using Clock = std::chrono::steady_clock;
  for (int i = 0; i < warm_ups; ++i) work();
  std::vector<double> seconds;
  double spent = 0;
  while (seconds.size() < 3 || spent < 0.05) {
    const Clock::time_point start = Clock::now();
    work();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    spent += seconds.back();
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

ProductChain::ProductChain(const Registry& registry, const ops::QuantizedMatmul& op, DType floats,
                           std::size_t total_bytes) {
  const std::array shapes{op.shape, Shape{op.shape[1], op.shape[0]}};
  const std::array matrices{balanced_matrix(op.format, floats, shapes[0]),
                            balanced_matrix(op.format, floats, shapes[1])};
  for (const Tensor& tensor : matrices[0]) bytes_ += tensor.defined() ? tensor.bytes() : 0;
  length_ = 2 * (1 + total_bytes / 2 / bytes_);

  // Only row numbers go to the device, and one column comes back.
  ir::Graph graph;
  const Tensor rows = random_tensor({DType::f32, {kMostRows, op.shape[1]}}, 0);
  ir::ValueId x = graph.add(ops::Embedding{},
                            {graph.constant(rows), graph.input("rows", {DType::i32, {kMostRows}})});
  for (std::size_t i = 0; i < length_; ++i) {
    std::vector<ir::ValueId> inputs{x, {}};
    for (const Tensor& tensor : matrices[i % 2]) {
      inputs.push_back(tensor.defined() ? graph.constant(tensor) : ir::ValueId{});
      // Or else the plan would see that the copies are equal, and keep one.
      if (tensor.defined())
        graph.set_fingerprint(inputs.back(), Digest::of(concat(i, " ", inputs.size())));
    }
    x = graph.add(ops::QuantizedMatmul{op.format, shapes[i % 2], op.precision}, inputs);
  }
  graph.output(graph.add(ops::Slice{.count = 1}, {x}));
  plan_ = std::make_shared<const Plan>(std::move(graph), registry);
}

bool ProductChain::runs_on(const Backend& backend) const {
  return plan_->steps()[1].backend.get() == &backend;
}

ProductChain::Run ProductChain::run(std::int64_t rows) const {
  const Tensor ids = Tensor::empty(DType::i32, {rows});
  std::iota(ids.data<std::int32_t>(), ids.data<std::int32_t>() + rows, 0);
  const Tensor out = Tensor::empty(DType::f32, {rows, 1});
  Executor executor(plan_);
  const double seconds = median_seconds(2, [&] { executor.run({&ids, 1}, {&out, 1}); });
  return {seconds / static_cast<double>(length_), out};
}

}  // namespace anybit
