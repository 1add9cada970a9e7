#include <cmath>
#include <numeric>

#include "anybit/backends/platform.hpp"
#include "anybit/runtime/executor.hpp"
#include "core/text.hpp"
#include "io/gguf/blocks.hpp"
#include "parts.hpp"
#include "seeded.hpp"

namespace anybit::report {
namespace {

struct Kind {
  std::string name;
  WeightFormat format;
  DType floats;
  Precision precision;
};

std::vector<Kind> kinds_to_time() {
  std::vector<Kind> kinds{{"NF4", format_of(Quant4::nf4, 64), DType::f32, Precision::fast},
                          {"NF4", format_of(Quant4::nf4, 64), DType::f32, Precision::exact},
                          {"f16", {}, DType::f16, Precision::exact}};
  for (const std::string_view name : {"Q4_0", "Q4_K", "Q6_K", "Q8_0"}) {
    const io::GgufType& type = *std::ranges::find(io::gguf_types(), name, &io::GgufType::name);
    kinds.push_back({std::string(name), type.format, type.floats, Precision::fastest});
  }
  return kinds;
}

std::vector<Tensor> random_matrix(const Kind& kind, const Shape& shape, float size) {
  std::vector<Tensor> tensors;
  for (const auto& type : in_order(ops::storage_types(kind.format, shape, kind.floats)))
    tensors.push_back(type ? random_tensor(*type, tensors.size(), size) : Tensor());
  return tensors;
}

/// One whose products are about as large as their x, so that a chain of them stays in range.
std::vector<Tensor> balanced_matrix(const Kind& kind, const Shape& shape) {
  const Shape row{1, shape.columns()};
  std::vector<Tensor> inputs = random_matrix(kind, row, 1);
  inputs.insert(inputs.begin(), Tensor::zeros(DType::i32, {1}));
  const Tensor weights = host_registry().run(ops::QuantizedEmbedding{kind.format, row}, inputs)[0];
  float squares = 0;
  for (const float weight : weights.span<float>()) squares += weight * weight;
  return random_matrix(kind, shape, 1 / std::sqrt(squares));
}

/// Products that each take the result of the one before, with a matrix and then with one of its
/// transposed shape. There are so many copies of the two that no cache holds them.
class Chain {
 public:
  static constexpr std::int64_t kMostRows = 256;

  Chain(const Setting& setting, const Kind& kind, const Shape& shape) {
    const std::array shapes{shape, Shape{shape[1], shape[0]}};
    const std::array matrices{balanced_matrix(kind, shapes[0]), balanced_matrix(kind, shapes[1])};
    for (const Tensor& tensor : matrices[0]) bytes_ += tensor.defined() ? tensor.bytes() : 0;
    length_ = setting.quick ? 2 : 2 * (1 + (std::size_t{512} << 20) / bytes_);

    // Only row numbers go to the device, and one column comes back.
    ir::Graph graph;
    const Tensor rows = random_tensor({DType::f32, {kMostRows, shape[1]}}, 0);
    ir::ValueId x = graph.add(
        ops::Embedding{}, {graph.constant(rows), graph.input("rows", {DType::i32, {kMostRows}})});
    for (std::size_t i = 0; i < length_; ++i) {
      std::vector<ir::ValueId> inputs{x, {}};
      for (const Tensor& tensor : matrices[i % 2]) {
        inputs.push_back(tensor.defined() ? graph.constant(tensor) : ir::ValueId{});
        // Or else the plan would see that the copies are equal, and keep one.
        if (tensor.defined())
          graph.set_fingerprint(inputs.back(), Digest::of(concat(i, " ", inputs.size())));
      }
      x = graph.add(ops::QuantizedMatmul{kind.format, shapes[i % 2], kind.precision}, inputs);
    }
    graph.output(graph.add(ops::Slice{.count = 1}, {x}));
    plan_ = std::make_shared<const Plan>(std::move(graph), registry_for(setting.backend));
  }

  /// Of one matrix.
  double bytes() const { return static_cast<double>(bytes_); }

  struct Run {
    /// Of one product.
    double seconds;
    /// The first row's result, which depends on all that row's products.
    float first;
  };

  Run run(std::int64_t rows) const {
    const Tensor ids = Tensor::empty(DType::i32, {rows});
    std::iota(ids.data<std::int32_t>(), ids.data<std::int32_t>() + rows, 0);
    const Tensor out = Tensor::empty(DType::f32, {rows, 1});
    Executor executor(plan_);
    const double seconds = median_seconds(2, [&] { executor.run({&ids, 1}, {&out, 1}); });
    return {seconds / static_cast<double>(length_), *out.data<float>()};
  }

 private:
  std::size_t bytes_ = 0;
  std::size_t length_;
  std::shared_ptr<const Plan> plan_;
};

/// The bytes that a large copy on the device reads and writes in a second.
double copy_rate(const Setting& setting) {
  constexpr int kCopies = 8;
  Device* device = registry_for(setting.backend).find(setting.backend)->device();
  const Tensor from = random_tensor({DType::u8, {setting.quick ? 1 << 20 : 1 << 29}}, 0).to(device);
  const Tensor to = Tensor::empty(from.type(), device);
  return 2.0 * kCopies * static_cast<double>(from.bytes()) / median_seconds(1, [&] {
           for (int i = 0; i < kCopies; ++i) copy(from, to);
           to.slice(0, 1).to(nullptr);  // Waits for the device.
         });
}

}  // namespace

Json time_products(const Setting& setting) {
  const double bandwidth = copy_rate(setting);
  Json result{{"copy_gb_per_s", bandwidth / 1e9}};
  // Layers of Llama 3 with 8B and with 70B weights.
  std::vector<Shape> shapes{{4096, 4096}, {14336, 4096}, {28672, 8192}};
  if (setting.quick) shapes = {{256, 512}};
  for (const Kind& kind : kinds_to_time()) {
    for (const Shape& shape : shapes) {
      const Chain chain(setting, kind, shape);
      float alone = 0;
      for (const std::int64_t rows : {1, 8, 32, 256}) {
        const auto [seconds, first] = chain.run(rows);
        if (rows == 1) alone = first;
        const bool same_bits = first == alone && std::isnormal(first);
        if (!same_bits) result["ok"] = false;
        result["products"].push_back(
            {{"format", kind.name},
             {"precision", to_string(kind.precision)},
             {"shape", {shape[0], shape[1]}},
             {"rows", rows},
             {"same_bits_as_one_row", same_bits},
             {"microseconds", 1e6 * seconds},
             {"share_of_bandwidth", chain.bytes() / seconds / bandwidth},
             {"tflops", static_cast<double>(2 * rows * shape.size()) / seconds / 1e12}});
      }
    }
  }
  return result;
}

}  // namespace anybit::report
