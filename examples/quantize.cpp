// Quantizes a matrix to NF4, and multiplies by it.
#include <anybit/anybit.hpp>
#include <cmath>
#include <cstdio>

int main() try {
  using namespace anybit;
  const Tensor weight = Tensor::empty(DType::f32, {32, 128});
  float angle = 0;
  for (float& value : weight.span<float>()) value = std::sin(angle += 0.4909F);
  const Tensor x = weight.slice(0, 1);

  const Quantized4Bit small = quantize_4bit(weight, Quant4::nf4);
  std::printf("%zu bytes became %zu\n", weight.bytes(),
              small.packed.bytes() + small.absmax.bytes());
  std::printf("float: %.2f, NF4: %.2f\n", *linear(x, weight).data<float>(),
              *matmul_4bit(x, small).data<float>());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
