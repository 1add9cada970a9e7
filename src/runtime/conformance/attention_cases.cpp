#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

struct AttentionShape {
  std::int64_t start, tokens, heads, kv_heads, head_size, window;
};

Tensor random_cache(Cases& cases, DType dtype, const Shape& shape) {
  return dtype == DType::i8 ? cases.uniform(dtype, shape, -127, 127) : cases.normal(dtype, shape);
}

Case attention_case(Cases& cases, DType dtype, DType cache_dtype, const AttentionShape& s) {
  const bool in_bytes = cache_dtype == DType::i8;
  const ops::KvLayout size{s.kv_heads,
                           s.head_size + (in_bytes ? ops::Attention8Bit::kScaleBytes : 0)};
  const std::int64_t pages = ops::KvLayout::pages_for(s.start + s.tokens);
  const Tensor keys = random_cache(cases, cache_dtype, size.keys(pages));
  const Tensor values = random_cache(cases, cache_dtype, size.values(pages));
  const auto set = [&](std::int64_t head, std::int64_t position, std::int64_t i, double value) {
    store(keys, size.key_index(head, position, i), value);
    store(values, size.value_index(head, position, i), value);
  };
  for (std::int64_t head = 0; head < s.kv_heads; ++head) {
    for (std::int64_t position = 0; position < pages * ops::kPageTokens; ++position) {
      // What lies past the context is never to be used. As a scale's byte, -1 is NaN too.
      const bool past = position >= s.start;
      if (in_bytes)
        set(head, position, s.head_size, past ? -1 : cases.pick(std::array{115, 122, 127}));
      for (std::int64_t i = 0; past && !in_bytes && i < s.head_size; ++i)
        set(head, position, i, NAN);
    }
  }
  const ops::Attention op{cases.coin() ? std::nullopt : std::optional(0.1F), s.window};
  const Shape kv{s.tokens, s.kv_heads * s.head_size};
  return {in_bytes ? ops::Op(ops::Attention8Bit{op}) : op,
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
  constexpr std::array<AttentionShape, 15> kShapes{{{0, 0, 2, 1, 8, 0},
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
                                                    {254, 9, 1, 1, 6, 1},
                                                    {500, 5, 2, 1, 96, 0},
                                                    {700, 40, 1, 1, 4, 0}}};
  for (const DType cache_dtype : {DType::f32, DType::f16, DType::bf16, DType::i8}) {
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
