#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// The largest elements of each row of x f32[t, n], which are mostly all that a sampler needs of
/// the logits on a device. Column c is in part c % parts, and the parts are searched side by side.
///
/// - values f32[t, parts, kept] are each part's largest, in order. Of equals the earlier is first.
/// - columns i32[t, parts, kept] say where those are in the row.
/// - rest f32[t, parts] is Σ exp(x - the part's last value), over the part's other elements.
///
/// A NaN counts as +infinity, and is given as that. An element that equals the last value adds 1.
struct Shortlist {
  static constexpr std::string_view name = "shortlist";
  ANYBIT_INPUTS(x);
  ANYBIT_OUTPUTS(values, columns, rest);
  static constexpr std::array by_rows{at.x};
  std::int64_t parts = 64;
  std::int64_t kept = 8;
  ANYBIT_ATTRIBUTES(parts, kept);
  OutputTypes infer(const Types& in) const;
};

}  // namespace anybit::ops
#pragma GCC visibility pop
