#include "anybit/ops/shortlist.hpp"

#include "core/text.hpp"

namespace anybit::ops {

OutputTypes Shortlist::infer(const Types& in) const {
  const Shape& x = in.x.of_dtype({DType::f32}).of_rank(2, 2).shape();
  if (x[1] > 1 << 24) in.x.reject("at most 2^24 wide");
  if (parts < 1 || parts > x[1])
    reject("parts", concat(parts), concat("from 1 to the ", x[1], " columns"));
  if (kept < 1 || kept > x[1] / parts)
    reject("kept", concat(kept), concat("from 1 to a part's ", x[1] / parts, " columns"));
  const Shape listed{x[0], parts, kept};
  return {TensorType{DType::f32, listed}, TensorType{DType::i32, listed},
          TensorType{DType::f32, {x[0], parts}}};
}

}  // namespace anybit::ops
