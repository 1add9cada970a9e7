#include "api/timing.hpp"

#include <algorithm>
#include <chrono>
#include <random>

#include "anybit/backends/platform.hpp"
#include "anybit/runtime/executor.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

constexpr std::int64_t kSide = 4096;

Tensor random_matrix(std::int64_t rows) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every run times the same work.
  std::minstd_rand random(1);
  Tensor matrix = Tensor::empty(DType::f32, {rows, kSide});
  for (float& value : matrix.span<float>()) value = static_cast<float>(random() % 2001) / 1000 - 1;
  return matrix;
}

/// One node on one backend. All its inputs but the first are constants.
class Work {
 public:
  Work(const std::shared_ptr<Backend>& backend, const ops::Op& op,
       const std::vector<Tensor>& inputs)
      : x_(inputs[0]), executor_(plan(backend, op, inputs)), out_(executor_.run({&x_, 1})) {}

  double time() {
    const auto start = std::chrono::steady_clock::now();
    executor_.run({&x_, 1}, out_);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    return seconds_.emplace_back(took.count());
  }

  double median() {
    std::sort(seconds_.begin(), seconds_.end());
    return seconds_[seconds_.size() / 2];
  }

 private:
  static std::shared_ptr<const Plan> plan(const std::shared_ptr<Backend>& backend,
                                          const ops::Op& op, const std::vector<Tensor>& inputs) {
    ir::Graph graph;
    std::vector<ir::ValueId> values{graph.input("x", inputs[0].type())};
    for (const Tensor& input : std::span(inputs).subspan(1))
      values.push_back(input.defined() ? graph.constant(input) : ir::ValueId{});
    graph.output(graph.add(op, values));
    Registry registry;
    registry.add(backend, 0);
    return std::make_shared<const Plan>(std::move(graph), registry);
  }

  Tensor x_;
  Executor executor_;
  std::vector<Tensor> out_;
  std::vector<double> seconds_;
};

}  // namespace

std::vector<Timing> time_beside_cpu(const std::shared_ptr<Backend>& backend) {
  const Registry host = registry_for("cpu");
  const Tensor weight = random_matrix(kSide);
  const std::vector<Tensor> nf4 = host.run(ops::Quantize4Bit{}, {&weight, 1});
  const std::vector<Tensor> int8 = host.run(ops::Int8VectorwiseQuant{}, {&weight, 1});

  std::vector<Timing> timings;
  const auto add = [&](const char* format, const ops::Op& op, const std::vector<Tensor>& inputs) {
    if (!backend->supports(ir::Node(op), ops::types_of(inputs))) return;
    Work ours(backend, op, inputs);
    Work cpu(host.find("cpu"), op, inputs);
    double spent = 0;
    for (int round = 0; round < 25 && spent < 1; ++round) spent += ours.time() + cpu.time();
    const std::int64_t rows = inputs[0].shape()[0];
    timings.push_back(
        {concat(format, " ", kSide, " x ", kSide, ", ", rows, rows == 1 ? " row" : " rows"),
         ours.median(), cpu.median()});
  };
  for (const std::int64_t rows : {1, 8, 256}) {
    const Tensor x = random_matrix(rows);
    add("NF4", ops::QuantizedMatmul{format_of(Quant4::nf4, 64), weight.shape(), Precision::fast},
        {x, {}, nf4[0], nf4[1]});
    add("int8", ops::QuantizedMatmul{ops::int8_format(), weight.shape(), Precision::fast},
        {x, {}, int8[0], int8[1]});
    add("f32", ops::QuantizedMatmul{.shape = weight.shape()}, {x, {}, weight});
  }
  return timings;
}

}  // namespace anybit
