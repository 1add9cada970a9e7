// Evenly spaced codes go through MLX's own quantized product, as they are stored.
#include <algorithm>

#include "arrays.hpp"

namespace anybit::ext::mlx {
namespace {

constexpr std::int64_t kRun = 64;
constexpr std::int64_t kLongestGroup = 128;
constexpr std::int64_t kTwoLevelSpan = 256;

std::int64_t depth_of(Node n) { return n.attribute("shape").integers[1]; }
std::int64_t group_of(Node n) { return n.integer("group") != 0 ? n.integer("group") : depth_of(n); }

mx::array flat(Node n, const char* name) { return mx::flatten(floats(n.in(name))); }

/// A value for each group, from small whole numbers and the floats that several groups share.
mx::array two_levels(Node n, const mx::Dtype& dtype, const char* lower, const char* upper) {
  const mx::array factors = mx::flatten(mx::view(view(n.in(lower)), dtype));
  const mx::array shared = mx::repeat(flat(n, upper), narrow(kTwoLevelSpan / group_of(n)));
  return mx::astype(factors, mx::float32) * range(shared, 0, 0, factors.shape(0));
}

mx::array offsets_of(Node n, const mx::array& scales) {
  const std::string_view storage = n.text("offset_storage");
  if (storage == "middle") return scales * static_cast<float>(-(1 << (n.integer("bits") - 1)));
  if (storage == "zero_points") return -scales * flat(n, "offsets");
  if (storage == "plain") return flat(n, "offsets");
  return -two_levels(n, mx::uint8, "offsets", "nested_offset");
}

}  // namespace

const char* objection_to_quantized_matmul(Node n) {
  const std::int64_t bits = n.integer("bits");
  if (n.text("family") != "affine" || (bits != 2 && bits != 4 && bits != 8))
    return "MLX's product takes evenly spaced codes of 2, 4 or 8 bits";
  const std::int64_t group = group_of(n);
  if (group < 32 || depth_of(n) == 0 || depth_of(n) % std::max(group, kRun) != 0 ||
      (group > kRun && group % kLongestGroup != 0))
    return "MLX's product takes whole groups of 32 weights or more";
  const std::string_view scales = n.text("scale_storage");
  if ((scales != "plain" && scales != "two_level") || n.text("offset_storage") == "shared")
    return "it does not read these scales";
  return n.flag("backward") ? "it has no backward product for this format" : nullptr;
}

void quantized_matmul(Node n) {
  const int bits = narrow(n.integer("bits"));
  const int height = narrow(columns(n.out()));
  const std::int64_t group = std::min(group_of(n), kLongestGroup);
  const auto by_rows = [&](const mx::array& of_groups) {
    return mx::reshape(mx::repeat(of_groups, narrow(group_of(n) / group)), {height, -1});
  };
  const mx::array scales = n.text("scale_storage") == "plain"
                               ? flat(n, "scales")
                               : two_levels(n, mx::int8, "scales", "nested_scales");
  const mx::array words = mx::view(mx::reshape(view(n.in("codes")), {height, -1}), mx::uint32);
  // A word's codes go through its bytes in turns, where MLX fills one byte after the other. So x is
  // put in that order, and the weights stay where they are.
  const mx::array x = matrix(n.in("x"));
  const mx::array ordered =
      mx::reshape(mx::swapaxes(mx::reshape(x, {-1, 8 / bits, 4}), 1, 2), x.shape());
  write_product(
      n.out(),
      mx::quantized_matmul(ordered, words, by_rows(scales), by_rows(offsets_of(n, scales)),
                           /*transpose=*/true, narrow(group), bits),
      n.in("bias"));
}

}  // namespace anybit::ext::mlx
