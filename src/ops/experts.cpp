#include "anybit/ops/experts.hpp"

#include "core/text.hpp"

namespace anybit::ops {

OutputTypes ChooseExperts::infer(const Types& in) const {
  const Shape& scores = in.scores.of_dtype({DType::f32}).of_rank(2, 2).shape();
  in.factors.expect_if_given({DType::f32, {scores[1]}});
  if (slots < 1 || slots > scores[1])
    reject("slots", concat(slots), concat("from 1 to the ", scores[1], " experts"));
  in.shares.expect_if_given(in.scores.type());
  if (groups < 0 || groups > kMostGroups ||
      (groups > 0 && (scores[1] % groups != 0 || scores[1] < 2 * groups))) {
    reject("groups", concat(groups),
           concat("at most ", kMostGroups, ", each with as many of the ", scores[1],
                  " experts, and at least two"));
  }
  if (groups > 0 && (best_groups < 1 || best_groups > groups))
    reject("best_groups", concat(best_groups), concat("from 1 to the ", groups, " groups"));
  const Shape chosen{scores[0], slots};
  return {TensorType{DType::i32, chosen}, TensorType{DType::f32, chosen}};
}

OutputTypes RoutedMatmul::infer(const Types& in) const {
  if (shape.rank() != 2) reject("shape", concat(shape), "2-D");
  if (count < 1 || count > INT32_MAX || shape[0] % count != 0)
    reject("count", concat(count), concat("a divisor of the ", shape[0], " rows"));
  if (first < 0 || first > INT32_MAX) reject("first", concat(first), "the number of an expert");
  if (resident < 0 || resident > count || (resident > 0 && !read_expert))
    reject("resident", concat(resident), "0 or, with read_expert, at most the count");
  if (resident == 0) check_storage(format, shape, in.matrix);
  if (backward && resident > 0) reject("resident", concat(resident), "0 for a backward product");
  if (backward) in.bias.expect_absent("for a backward product");
  in.bias.expect_bias(shape[0]);
  const Shape& slots = in.experts.of_dtype({DType::i32}).of_rank(2, 2).shape();
  const bool shared = in.x.shape().rank() == 2;
  in.x.expect({DType::f32, shared ? Shape{slots[0], depth()} : Shape{slots[0], slots[1], depth()}});
  return TensorType{DType::f32, {slots[0], slots[1], width()}};
}

OutputTypes MixExperts::infer(const Types& in) {
  const Shape& y = in.y.of_dtype({DType::f32}).of_rank(3, 3).shape();
  in.weights.expect({DType::f32, {y[0], y[1]}});
  return TensorType{DType::f32, {y[0], y[2]}};
}

}  // namespace anybit::ops
