#include "quantized_product.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace anybit::ext::mlx {
namespace {

constexpr std::int64_t kRun = 64;
constexpr std::int64_t kShortestGroup = 32;
constexpr std::int64_t kLongestGroup = 128;
constexpr std::int64_t kMxfp4Group = 32;

bool is_mlx_affine(const StoredMatrix& m) {
  return m.family == "affine" && (m.bits == 2 || m.bits == 4 || m.bits == 8) &&
         m.group >= kShortestGroup && m.width % std::max(m.group, kRun) == 0 &&
         (m.group == kShortestGroup || m.group == kRun || m.group % kLongestGroup == 0);
}

bool is_mxfp4(const StoredMatrix& m) {
  constexpr std::array<float, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (m.family != "lookup" || m.scale_storage != "powers" || m.group != kMxfp4Group ||
      m.width % kMxfp4Group != 0)
    return false;
  for (std::size_t code = 0; code < kMagnitudes.size(); ++code) {
    const float wanted = kMagnitudes[code] * m.unit;
    if (m.codebook[code] != wanted || m.codebook[code + 8] != -wanted) return false;
  }
  return true;
}

mx::array words_of(const StoredMatrix& m, const Rows& rows) {
  return mx::view(m.stored(m.codes, rows), mx::uint32);
}

mx::array affine_product(const mx::array& x, const StoredMatrix& m, const Rows& rows) {
  const int bits = narrow(m.bits);
  const std::int64_t group = std::min(m.group, kLongestGroup);
  const auto split = [&](const mx::array& of_groups) {
    return mx::repeat(of_groups, narrow(m.group / group), 1);
  };
  const mx::array scales = m.scales_of(rows);
  // A word's codes go through its bytes in turns, where MLX fills one byte after the other. So x is
  // put in that order, and the weights stay where they are.
  const mx::array ordered =
      mx::reshape(mx::swapaxes(mx::reshape(x, {-1, 8 / bits, 4}), 1, 2), x.shape());
  return mx::quantized_matmul(ordered, words_of(m, rows), split(scales),
                              split(m.offsets_of(rows, scales)), /*transpose=*/true, narrow(group),
                              bits);
}

mx::array mxfp4_product(const mx::array& x, const StoredMatrix& m, const Rows& rows) {
  // A byte's first code is its high nibble, and for MLX its low one. So x's neighbours swap.
  const mx::array ordered =
      mx::reshape(mx::roll(mx::reshape(x, {-1, 2}), /*shift=*/1, /*axis=*/1), x.shape());
  return mx::quantized_matmul(ordered, words_of(m, rows), m.stored(m.scales, rows),
                              /*biases=*/std::nullopt, /*transpose=*/true, narrow(kMxfp4Group),
                              /*bits=*/4, "mxfp4");
}

}  // namespace

mx::array QuantizedProduct::forward(const mx::array& x, std::int64_t first, std::int64_t last) {
  if (matrix_.width == 0) return mx::zeros({x.shape(0), narrow(last - first)});
  if (is_mlx_affine(matrix_)) return affine_product(x, matrix_, {first, last});
  if (is_mxfp4(matrix_)) return mxfp4_product(x, matrix_, {first, last});
  // Weights in f32 are viewed where they are, so they need no bound.
  if (matrix_.codes.dtype == ANYBIT_PLUGIN_F32)
    return mx::matmul(x, mx::transpose(matrix_.expand({first, last})));

  std::vector<mx::array> parts;
  for (std::int64_t row = first, end = 0; row < last; row = end) {
    end = std::min(row + matrix_.rows_at_a_time(), last);
    parts.push_back(mx::matmul(x, mx::transpose(expand(row, end))));
    pending_.push_back(parts.back());
  }
  return mx::concatenate(parts, 1);
}

mx::array QuantizedProduct::backward(const mx::array& x) {
  mx::array sum = mx::zeros({x.shape(0), narrow(matrix_.width)});
  for (std::int64_t row = 0, end = 0; row < matrix_.height; row = end) {
    end = std::min(row + matrix_.rows_at_a_time(), matrix_.height);
    sum = sum + mx::matmul(range(x, 1, row, end), expand(row, end));
    pending_.push_back(sum);
  }
  return sum;
}

mx::array QuantizedProduct::expand(std::int64_t first, std::int64_t last) {
  const std::int64_t weights = (last - first) * matrix_.width;
  if (pending_weights_ + weights > kWeightsAtATime) {
    mx::eval(std::exchange(pending_, {}));
    pending_weights_ = 0;
  }
  pending_weights_ += weights;
  return matrix_.expand({first, last});
}

}  // namespace anybit::ext::mlx
