#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

struct AttentionShape {
  std::int64_t start, tokens, heads, kv_heads, head_size, window;
};

Case attention_case(Cases& cases, DType dtype, DType cache_dtype, const AttentionShape& s) {
  const ops::KvLayout size{s.kv_heads, s.head_size};
  const std::int64_t pages = ops::KvLayout::pages_for(s.start + s.tokens);
  const Tensor keys = cases.normal(cache_dtype, size.keys(pages));
  const Tensor values = cases.normal(cache_dtype, size.values(pages));
  // What lies past the context is never to be used.
  for (std::int64_t position = s.start; position < pages * ops::kPageTokens; ++position) {
    for (std::int64_t i = 0; i < s.kv_heads * s.head_size; ++i) {
      store(keys, size.key_index(i / s.head_size, position, i % s.head_size), NAN);
      store(values, size.value_index(i / s.head_size, position, i % s.head_size), NAN);
    }
  }
  const Shape kv{s.tokens, s.kv_heads * s.head_size};
  return {ops::Attention{cases.coin() ? std::nullopt : std::optional(0.1F), s.window},
          {cases.normal(dtype, {s.tokens, s.heads * s.head_size}), cases.normal(dtype, kv),
           cases.normal(dtype, kv), keys, values,
           Cases::values(DType::i32, {static_cast<double>(s.start)})},
          [](std::size_t result, std::int64_t, double) { return result == 0 ? 64 * kEpsilon : 0; }};
}

void add_rope_cases(Cases& cases) {
  for (const std::int64_t tokens : {0, 1, 5, 130}) {
    for (const std::int64_t half : {1, 5, 32}) {
      const std::vector<Tensor> inputs{cases.uniform(DType::i32, {tokens}, 0, 100000),
                                       cases.normal(DType::f32, {half}, 0.3)};
      cases.add({ops::RopeTable{}, inputs, within(0, 4 * kEpsilon)});
      for (const DType dtype : kFloatTypes) {
        const Tensor x = cases.normal(dtype, {tokens, 2 * half * cases.pick(std::array{1, 3})});
        cases.add({ops::Rope{},
                   {x, cases.compute(ops::RopeTable{}, inputs)[0]},
                   within(0, 8 * kEpsilon)});
      }
    }
  }
}

}  // namespace

void add_attention_cases(Cases& cases) {
  add_rope_cases(cases);
  constexpr std::array<AttentionShape, 13> kShapes{{{0, 0, 2, 1, 8, 0},
                                                    {0, 1, 1, 1, 1, 0},
                                                    {0, 7, 2, 2, 5, 0},
                                                    {31, 2, 4, 2, 16, 0},
                                                    {3, 37, 6, 2, 64, 0},
                                                    {250, 13, 3, 1, 40, 0},
                                                    {600, 1, 9, 3, 64, 0},
                                                    {256, 1, 26, 1, 8, 0},
                                                    {0, 3, 1, 1, 256, 0},
                                                    {0, 40, 2, 1, 32, 3},
                                                    {500, 30, 1, 1, 32, 250},
                                                    {530, 1, 4, 2, 32, 100},
                                                    {254, 9, 1, 1, 6, 1}}};
  for (const DType cache_dtype : kFloatTypes) {
    for (const AttentionShape& shape : kShapes)
      cases.add(attention_case(cases, cases.pick(kFloatTypes), cache_dtype, shape));
    // A NaN in the last token must not reach the tokens before it.
    const Case poisoned = attention_case(cases, DType::f32, cache_dtype, {2, 4, 2, 1, 32, 0});
    const Tensor& v = poisoned.inputs[ops::Attention::at.v];
    store(v, v.size() - 1, NAN);
    cases.add(poisoned);
  }
}

}  // namespace anybit::conformance
