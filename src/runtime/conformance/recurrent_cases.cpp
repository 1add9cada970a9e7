#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

constexpr std::int64_t kCells = 4;

/// Appends `from` and `to`. Most rows stay in the cell of the row before them.
Case with_cell_numbers(Cases& cases, Case test) {
  const std::int64_t rows = test.inputs.front().shape()[0];
  const Tensor from = cases.uniform(DType::i32, {rows}, -1, kCells - 1);
  const Tensor to = cases.uniform(DType::i32, {rows}, 0, kCells - 1);
  for (std::int64_t t = 1; t < rows; ++t) {
    if (cases.coin() && cases.coin()) continue;
    from.data<std::int32_t>()[t] = to.data<std::int32_t>()[t - 1];
    if (cases.coin()) to.data<std::int32_t>()[t] = from.data<std::int32_t>()[t];
  }
  test.inputs.insert(test.inputs.end(), {from, to});
  return test;
}

}  // namespace

void add_recurrent_cases(Cases& cases) {
  const auto floats = [&](const Shape& shape, double deviation = 1) {
    return cases.normal(DType::f32, shape, deviation);
  };
  for (const std::int64_t rows : {0, 1, 5, 70}) {
    for (const auto& [taps, width] : {std::pair{1, 3}, {4, 1}, {4, 67}, {3, 1100}}) {
      cases.add(with_cell_numbers(cases, {ops::CausalConv{},
                                          {floats({rows, width}), floats({taps, width}, 0.3),
                                           floats({kCells, taps - 1, width})},
                                          [](std::size_t result, std::int64_t, double) {
                                            return result == 0 ? 16 * kEpsilon : 0;
                                          }}));
    }
    using Sizes = std::array<std::int64_t, 4>;
    for (const auto& [key_heads, heads, key_size, value_size] :
         {Sizes{1, 1, 1, 1}, {2, 6, 5, 19}, {3, 3, 20, 70}, {1, 2, 128, 128}}) {
      const Tensor qkv = floats({rows, 2 * key_heads * key_size + heads * value_size});
      // A zero query and key have no direction, and must not be divided by their length.
      if (rows > 1) std::fill_n(qkv.data<float>(), 2 * key_heads * key_size, 0.0F);
      cases.add(with_cell_numbers(
          cases, {ops::DeltaRule{key_heads},
                  {qkv, floats({rows, heads}, 3), floats({rows, heads}, 3), floats({heads}),
                   floats({heads}), floats({kCells, heads, key_size, value_size})},
                  within(0, 64 * kEpsilon)}));
      cases.add(with_cell_numbers(cases, {ops::SelectiveScan{key_heads},
                                          {floats(qkv.shape(), 0.3), floats({rows, heads}),
                                           floats({heads}), floats({heads}), floats({heads}),
                                           floats({kCells, heads, key_size, value_size}, 0.3)},
                                          within(0, 64 * kEpsilon)}));
    }
  }
}

}  // namespace anybit::conformance
