// Evenly spaced codes and MXFP4 go through MLX's own quantized product, as they are stored.
#include <algorithm>
#include <array>

#include "arrays.hpp"

namespace anybit::ext::mlx {
namespace {

constexpr std::int64_t kRun = 64;
constexpr std::int64_t kLongestGroup = 128;
constexpr std::int64_t kTwoLevelSpan = 256;
constexpr std::int64_t kMxfp4Group = 32;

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

bool is_mxfp4(Node n) {
  constexpr std::array<float, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (n.text("family") != "lookup" || n.text("scale_storage") != "powers" ||
      group_of(n) != kMxfp4Group)
    return false;
  const float* codebook = n.attribute("codebook").reals;
  for (std::size_t code = 0; code < kMagnitudes.size(); ++code) {
    const double wanted = kMagnitudes[code] * n.real("unit");
    if (codebook[code] != wanted || codebook[code + 8] != -wanted) return false;
  }
  return true;
}

mx::array affine_product(Node n, const mx::array& x, const mx::array& words) {
  const int bits = narrow(n.integer("bits"));
  const std::int64_t group = std::min(group_of(n), kLongestGroup);
  const auto by_rows = [&](const mx::array& of_groups) {
    return mx::reshape(mx::repeat(of_groups, narrow(group_of(n) / group)), {words.shape(0), -1});
  };
  const mx::array scales = n.text("scale_storage") == "plain"
                               ? flat(n, "scales")
                               : two_levels(n, mx::int8, "scales", "nested_scales");
  // A word's codes go through its bytes in turns, where MLX fills one byte after the other. So x is
  // put in that order, and the weights stay where they are.
  const mx::array ordered =
      mx::reshape(mx::swapaxes(mx::reshape(x, {-1, 8 / bits, 4}), 1, 2), x.shape());
  return mx::quantized_matmul(ordered, words, by_rows(scales), by_rows(offsets_of(n, scales)),
                              /*transpose=*/true, narrow(group), bits);
}

mx::array mxfp4_product(Node n, const mx::array& x, const mx::array& words) {
  // A byte's first code is its high nibble, and for MLX its low one. So x's neighbours swap.
  const mx::array ordered =
      mx::reshape(mx::roll(mx::reshape(x, {-1, 2}), /*shift=*/1, /*axis=*/1), x.shape());
  const mx::array powers = mx::reshape(view(n.in("scales")), {words.shape(0), -1});
  return mx::quantized_matmul(ordered, words, powers, /*biases=*/std::nullopt, /*transpose=*/true,
                              narrow(kMxfp4Group), /*bits=*/4, "mxfp4");
}

}  // namespace

const char* objection_to_quantized_matmul(Node n) {
  if (can_expand(n)) return nullptr;
  const std::int64_t bits = n.integer("bits");
  const bool is_affine = n.text("family") == "affine" && (bits == 2 || bits == 4 || bits == 8);
  if (!is_affine && !is_mxfp4(n))
    return "MLX's product takes MXFP4, and evenly spaced codes of 2, 4 or 8 bits";
  const std::int64_t group = group_of(n);
  const std::int64_t whole = is_affine ? std::max(group, kRun) : group;
  if (group < 32 || depth_of(n) == 0 || depth_of(n) % whole != 0 ||
      (group > kRun && group % kLongestGroup != 0))
    return "MLX's product takes whole groups of 32 weights or more";
  const std::string_view scales = n.text("scale_storage");
  if (is_affine &&
      ((scales != "plain" && scales != "two_level") || n.text("offset_storage") == "shared"))
    return "it does not read these scales";
  return n.flag("backward") ? "it has no backward product for this format" : nullptr;
}

void quantized_matmul(Node n) {
  if (can_expand(n)) return expanding_product(n);
  const int height = narrow(columns(n.out()));
  const mx::array words = mx::view(mx::reshape(view(n.in("codes")), {height, -1}), mx::uint32);
  const auto product = is_mxfp4(n) ? mxfp4_product : affine_product;
  write_product(n.out(), product(n, matrix(n.in("x")), words), n.in("bias"));
}

}  // namespace anybit::ext::mlx
