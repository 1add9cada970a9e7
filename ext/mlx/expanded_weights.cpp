// MLX's own quantized products take unsigned, evenly spaced levels. Weights of other formats, such
// as NF4, are expanded to floats, a bounded number of rows at a time.
#include <algorithm>
#include <array>

#include "arrays.hpp"

namespace anybit::ext::mlx {
namespace {

constexpr std::int64_t kWeightsAtATime = std::int64_t{1} << 22;

/// What `dequantize_4bit` and `quantized_matmul` call the parts of a 4-bit tensor.
struct Names {
  const char *codes, *scales, *nested_scales, *group;
};

/// The inputs of a node that hold a 4-bit tensor.
class Stored {
 public:
  Stored(Node n, const Names& names)
      : packed_(mx::flatten(view(n.in(names.codes)))),
        scales_(scales_of(n, names)),
        pairs_(pairs_of(n.attribute("codebook").reals)),
        blocksize_(n.integer(names.group)) {}

  /// Elements [first, last) of the flattened tensor.
  mx::array expand(std::int64_t first, std::int64_t last) const {
    const std::int64_t first_block = first / blocksize_;
    const std::int64_t last_block = ceil_div(last, blocksize_);
    const std::int64_t end = last_block * blocksize_ / 2;
    const std::int64_t stored_end = std::min<std::int64_t>(end, packed_.shape(0));
    mx::array bytes = range(packed_, 0, first_block * blocksize_ / 2, stored_end);
    if (stored_end < end)
      bytes = mx::concatenate({bytes, mx::zeros({narrow(end - stored_end)}, mx::uint8)});
    const mx::array codes = mx::view(mx::take(pairs_, bytes), mx::float32);
    const mx::array blocks = mx::reshape(codes, {-1, narrow(blocksize_)}) *
                             mx::expand_dims(range(scales_, 0, first_block, last_block), 1);
    return range(mx::flatten(blocks), 0, first % blocksize_, first % blocksize_ + last - first);
  }

 private:
  static mx::array scales_of(Node n, const Names& names) {
    mx::array stored = mx::flatten(view(n.in(names.scales)));
    if (!given(n.in(names.nested_scales)) || stored.size() == 0)
      return mx::astype(stored, mx::float32);
    const mx::array nested = mx::repeat(mx::flatten(view(n.in(names.nested_scales))), 256);
    return mx::take(view(n.in("nested_code")), stored) * range(nested, 0, 0, stored.shape(0)) +
           mx::flatten(view(n.in("nested_offset")));
  }

  /// For each byte its two values, as one element: half as many to gather.
  static mx::array pairs_of(const float* codebook) {
    std::array<float, 512> values{};
    for (std::size_t byte = 0; byte < 256; ++byte) {
      values[2 * byte] = codebook[byte >> 4];
      values[2 * byte + 1] = codebook[byte & 15];
    }
    return mx::view(mx::array(values.data(), {512}), mx::complex64);
  }

  mx::array packed_;
  mx::array scales_;
  mx::array pairs_;
  std::int64_t blocksize_;
};

/// Rows [first, last) of a product's weights, times the format's unit.
mx::array expanded_rows(Node n, std::int64_t first, std::int64_t last) {
  const std::int64_t width = n.attribute("shape").integers[1];
  if (n.text("family") == "lookup") {
    const Stored stored(n, {"codes", "scales", "nested_scales", "group"});
    return mx::reshape(stored.expand(first * width, last * width), {-1, narrow(width)});
  }
  const std::int64_t group = n.integer("group") != 0 ? n.integer("group") : width;
  const mx::array scales =
      mx::reshape(floats(n.in("scales")), {-1, narrow(ceil_div(width, group))});
  return mx::astype(range(view(n.in("codes")), 0, first, last), mx::float32) *
         range(mx::repeat(range(scales, 0, first, last), narrow(group), 1), 1, 0, width);
}

}  // namespace

void dequantize_4bit(Node n) {
  const Stored stored(n, {"packed", "absmax", "nested_absmax", "blocksize"});
  const std::int64_t count = size(n.out());
  for (std::int64_t first = 0; first < count; first += kWeightsAtATime)
    write(n.out(), stored.expand(first, std::min(first + kWeightsAtATime, count)), first);
}

bool can_expand(Node n) {
  const std::string_view family = n.text("family");
  const std::string_view scales = n.text("scale_storage");
  if (family == "lookup") return scales == "plain" || scales == "nested";
  return family == "floats" || (family == "bytes" && scales == "plain");
}

void expanding_product(Node n) {
  const bool backward = n.flag("backward");
  const std::int64_t height = n.attribute("shape").integers[0];
  const std::int64_t width = n.attribute("shape").integers[1];
  const mx::array x = matrix(n.in("x"));
  mx::array sum = mx::zeros({x.shape(0), narrow(columns(n.out()))});
  if (height * width == 0) return write_product(n.out(), sum, n.in("bias"));

  if (n.text("family") == "floats") {
    const mx::array weights = floats(n.in("codes"));
    return write_product(n.out(), mx::matmul(x, backward ? weights : mx::transpose(weights)),
                         n.in("bias"));
  }

  const auto unit = static_cast<float>(n.real("unit"));
  std::vector<mx::array> parts;
  const std::int64_t step = std::max<std::int64_t>(kWeightsAtATime / width, 1);
  for (std::int64_t first = 0; first < height; first += step) {
    const std::int64_t last = std::min(first + step, height);
    mx::array weights = expanded_rows(n, first, last);
    if (unit != 1) weights = weights / unit;
    if (backward) {
      sum = sum + mx::matmul(range(x, 1, first, last), weights);
    } else {
      parts.push_back(mx::matmul(x, mx::transpose(weights)));
    }
    // Now, so that these weights are freed before the next are made.
    if (last < height) mx::eval(backward ? sum : parts.back());
  }
  write_product(n.out(), backward ? sum : mx::concatenate(parts, 1), n.in("bias"));
}

}  // namespace anybit::ext::mlx
