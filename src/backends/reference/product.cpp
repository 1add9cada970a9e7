#include "backends/reference/kernels.hpp"
#include "ops/code_planes.hpp"

namespace anybit::reference {
namespace {

/// Code `i` of a plane of `bits` bits.
int plane_field(const std::uint8_t* plane, int bits, int i) {
  const int per_byte = 8 / bits;
  const int quad = i / 4;
  return plane[quad / per_byte * 4 + i % 4] >> (quad % per_byte * bits) & ((1 << bits) - 1);
}

int affine_code(const CodePlanes& planes, const std::uint8_t* row, std::int64_t column) {
  const std::uint8_t* run = row + column / CodePlanes::kRun * planes.run_bytes();
  const auto i = static_cast<int>(column % CodePlanes::kRun);
  const int low = plane_field(run, planes.low, i);
  if (planes.high == 0) return low;
  return low | plane_field(run + CodePlanes::kRun / 8 * planes.low, planes.high, i) << planes.low;
}

int bit_at(const std::uint8_t* bytes, int bit) { return bytes[bit / 8] >> bit % 8 & 1; }

/// Code `i` of a run.
int vector_code(const VectorCodes& codes, const std::uint8_t* run, const std::uint8_t* grid,
                int i) {
  const int vector = i / codes.length;
  const std::uint8_t* planes = run + codes.sign_bytes + codes.count();
  std::ptrdiff_t index = run[codes.sign_bytes + vector];
  for (int bit = 8; bit < codes.index_bits; ++bit)
    index |= bit_at(planes, (bit - 8) * codes.count() + vector) << bit;
  const auto entry = static_cast<std::uint16_t>(grid[2 * index] | grid[2 * index + 1] << 8);
  return static_cast<int>(codes.field(entry, i % codes.length)) | bit_at(run, codes.sign_bit(i))
                                                                      << 3;
}

int ternary_code(const std::uint8_t* run, int i) {
  if (i >= 60) return run[12] >> (2 * (i % 4)) & 3;
  return TernaryCodes::digit(run[TernaryCodes::byte_of(i)], TernaryCodes::place_of(i));
}

}  // namespace

StoredWeights::StoredWeights(const WeightFormat& format, std::int64_t columns,
                             const StoredMatrix& in)
    : format_(format),
      columns_(columns),
      codes_(in.codes),
      grid_(in.nested_code),
      group_of_(format, columns) {
  if (in.scales.defined()) scales_.emplace(format, in);
}

double StoredWeights::operator()(std::int64_t row, std::int64_t column) const {
  const std::int64_t index = row * columns_ + column;
  if (!scales_) return load(codes_, index);
  const std::int64_t group = group_of_(row, column);
  const float scale = (*scales_)[group];
  if (format_.family == Family::bytes) return load(codes_, index) * scale / format_.unit;
  const auto* bytes = codes_.data<std::uint8_t>();
  if (format_.family == Family::fp8) return double{fp8_value(bytes[index])} * scale / format_.unit;
  if (format_.codes_share_bits()) {
    const std::uint8_t* run = bytes + index / 64 * format_.bits;
    const auto i = static_cast<int>(column % 64);
    const int code = format_.family == Family::ternary ? ternary_code(run, i)
                                                       : vector_code(VectorCodes(format_.bits), run,
                                                                     grid_.data<std::uint8_t>(), i);
    return double{format_.codebook[static_cast<std::size_t>(code)]} * scale / format_.unit;
  }
  if (format_.family == Family::lookup)
    return format_.codebook[code_at(bytes, index)] * scale / format_.unit;
  const CodePlanes planes(format_.bits);
  const double code = affine_code(planes, bytes + row * planes.row_bytes(columns_), column);
  return code * scale + scales_->offset(group);
}

void run(const ops::QuantizeInt5& /*op*/, In<ops::QuantizeInt5> in, Out<ops::QuantizeInt5> out) {
  constexpr std::int64_t kGroup = ops::QuantizeInt5::format.group;
  const std::int64_t width = in.x.shape()[1];
  for (std::int64_t group = 0; group < out.scales.size(); ++group) {
    const std::int64_t row = group / ceil_div(width, kGroup);
    const std::int64_t first = group % ceil_div(width, kGroup) * kGroup;
    std::array<float, kGroup> x{};
    float furthest = 0;
    for (std::int64_t i = 0; i < std::min(kGroup, width - first); ++i) {
      const float value = x[static_cast<std::size_t>(i)] =
          static_cast<float>(load(in.x, row * width + first + i));
      if (std::isnan(value) || std::fabs(value) > std::fabs(furthest) ||
          (value < 0 && value == -furthest))
        furthest = value;
    }
    store(out.scales, group, furthest / -16);
    const auto scale = static_cast<float>(load(out.scales, group));
    std::array<std::uint8_t, kGroup> codes{};
    std::ranges::transform(x, codes.begin(), [&](float value) {
      const float level = std::clamp(std::nearbyint(value / scale), -16.0F, 15.0F);
      return static_cast<std::uint8_t>(std::isnan(level) ? 16 : level + 16);
    });
    ops::write_planes<5>(codes.data(), kGroup,
                         out.codes.data<std::uint8_t>() + group * CodePlanes(5).run_bytes());
  }
}

void run(const ops::QuantizedEmbedding& op, In<ops::QuantizedEmbedding> in, const Tensor& out) {
  const std::int64_t width = op.shape[1];
  const StoredWeights stored(op.format, width, in.matrix);
  for (std::int64_t i = 0; i < out.size(); ++i)
    store(out, i, stored(ops::index_at(in.ids, i / width), i % width));
}

void run(const ops::QuantizedMatmul& op, In<ops::QuantizedMatmul> in, const Tensor& out) {
  const StoredWeights stored(op.format, op.shape.columns(), in.matrix);
  const auto weight = [&](std::int64_t n, std::int64_t k) {
    return op.backward ? stored(k, n) : stored(n, k);
  };
  product(in.x, weight, in.bias, out);
}

void run(const ops::FusedLinear& op, In<ops::FusedLinear> in, Out<ops::FusedLinear> out) {
  const Tensor h = op.norm == Norm::none ? in.x : Tensor::empty(in.x.type());
  if (op.norm == Norm::rms) run(ops::RmsNorm{op.eps}, {in.x, in.norm_weight}, h);
  if (op.norm == Norm::layer) run(ops::LayerNorm{op.eps}, {in.x, in.norm_weight, in.norm_bias}, h);

  const Tensor& y0 = out.y0;
  const std::array y{y0, op.gated ? Tensor::empty(y0.type()) : out.y1, out.y2};
  for (std::size_t i = 0; i < y.size() && y[i].defined(); ++i)
    run(op.layers[i], {h, in.layers[i].bias, in.layers[i].matrix}, y[i]);

  if (op.activation == Activation::relu) run(ops::Relu{}, {y0}, y0);
  if (op.activation == Activation::silu) run(ops::Silu{}, {y0}, y0);
  if (op.activation == Activation::gelu) run(ops::Gelu{}, {y0}, y0);
  if (op.activation == Activation::gelu_tanh) run(ops::Gelu{.tanh_approximation = true}, {y0}, y0);
  if (op.gated) run(ops::Mul{}, {y0, y[1]}, y0);
  if (in.residual.defined()) run(ops::Add{}, {y0, in.residual}, y0);
}

}  // namespace anybit::reference
