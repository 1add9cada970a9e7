#include <cmath>

#include "anybit/backends/platform.hpp"
#include "io/gguf/blocks.hpp"
#include "parts.hpp"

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
    const io::GgufType& type = io::gguf_type(name);
    kinds.push_back({std::string(name), type.format, type.floats, Precision::fastest});
  }
  return kinds;
}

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
      const ProductChain chain(registry_for(setting.backend), {kind.format, shape, kind.precision},
                               kind.floats, setting.quick ? 0 : std::size_t{1} << 30);
      float alone = 0;
      for (const std::int64_t rows : {1, 8, 32, 256}) {
        const auto [seconds, results] = chain.run(rows);
        const float first = *results.data<float>();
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
