#include "cuda/packing.hpp"

#include <cuda_fp16.h>

#include <cmath>
#include <numeric>
#include <optional>

namespace anybit::ext::cuda {
namespace {

Scales scales_of(const gpu::Format& format, std::int64_t group) {
  const bool two_level = format.scale_storage == static_cast<int>(ScaleStorage::two_level);
  const auto offsets = static_cast<OffsetStorage>(format.offset_storage);
  const std::int32_t bytes = 8 * narrow(kBrickInputs / group) * (two_level ? 2 : 4);
  Scales scales{.shift = std::countr_zero(static_cast<std::uint64_t>(group / kLaneInputs)),
                .bytes = bytes,
                .offsets_at = offsets == OffsetStorage::shared ? 0 : -1,
                .upper_bytes = two_level ? kUpperBytes : 0};
  if (scales.offsets_at == 0 || offsets == OffsetStorage::none || offsets == OffsetStorage::middle)
    return scales;
  scales.offsets_at = bytes;
  scales.bytes *= 2;
  return scales;
}

/// Scales the codebook by a power of two, to between 64 and 128.
void take_codebook(Bundle& bundle, const std::array<float, 16>& codebook) {
  int exponent = 0;
  std::frexp(std::ranges::max(codebook, {}, [](float x) { return std::fabs(x); }), &exponent);
  bundle.unit = std::ldexp(bundle.unit, exponent - 7);
  for (std::size_t code = 0; code < codebook.size(); ++code) {
    const std::uint32_t bits = __half_raw(__half(std::ldexp(codebook[code], 7 - exponent))).x;
    bundle.matrix.table[code / 4] |= (bits & 255) << code % 4 * 8;
    bundle.matrix.table[4 + code / 4] |= bits >> 8 << code % 4 * 8;
  }
}

/// All that does not depend on the layer's width. Nothing if the layer stays in float32.
std::optional<Bundle> bundle_for(const gpu::Linear& linear, std::size_t index) {
  const gpu::Linear::Layer& layer = linear.layers()[index];
  const gpu::Format& format = layer.matrix.format;
  const auto family = static_cast<Family>(format.family);
  // The groups of `lookup` run on from one line into the next.
  const std::int64_t group =
      std::gcd(std::int64_t{1} << format.group_shift, std::gcd(format.group_stride, kBrickInputs));
  const bool two_level = format.scale_storage == static_cast<int>(ScaleStorage::two_level);
  const bool levels_agree =
      two_level == (format.offset_storage >= static_cast<int>(OffsetStorage::two_level)) ||
      format.offset_storage <= static_cast<int>(OffsetStorage::middle);
  // Their bricks would be larger than the stored codes.
  const bool too_narrow =
      family == Family::vectors || family == Family::ternary || format.bits() == 1;
  if (too_narrow || !layer.allows_halves || format.rows == 0 || format.rows > INT32_MAX / 2 ||
      format.columns < kBrickInputs || format.columns > 1 << 24 || group < kLaneInputs ||
      !levels_agree)
    return std::nullopt;

  Bundle bundle{.first_layer = index, .largest_code = 128, .unit = format.per_unit};
  bundle.matrix = {.bricks_in_tile = narrow(ceil_div(format.columns, kBrickInputs)),
                   .bits = std::min(format.bits(), 16)};
  if (family != Family::floats) bundle.matrix.scales = scales_of(format, group);
  bundle.decoder = names_of(family).at(static_cast<std::size_t>(family));
  if (family == Family::affine || family == Family::bytes) {
    bundle.decoder = "affine" + std::to_string(format.bits());
    bundle.largest_code = static_cast<float>(1 << (format.bits() - 1));
  } else if (family == Family::lookup) {
    take_codebook(bundle, layer.matrix.codebook);
  } else if (family == Family::fp8) {
    bundle.largest_code = 2;
    bundle.unit *= 256;
  }
  return bundle;
}

bool can_join(const Bundle& earlier, const Bundle& next) {
  const auto format_of = [](const Bundle& b) {
    return std::tie(b.decoder, b.matrix.scales, b.matrix.table, b.unit);
  };
  return earlier.first_layer + earlier.layers == next.first_layer &&
         format_of(earlier) == format_of(next);
}

std::int64_t width_of(const gpu::Linear& linear, std::size_t layer) {
  return linear.layers()[layer].matrix.format.rows / linear.stack().count;
}

}  // namespace

PackedMatrix Bundle::at(const Tensor& packed) const {
  PackedMatrix placed = matrix;
  placed.bricks = address_of<std::uint8_t>(packed, offset);
  placed.units = address_of<float>(packed, units_offset);
  return placed;
}

std::vector<Bundle> bundles_of(const gpu::Linear& linear, Node n) {
  std::vector<Bundle> bundles;
  if (n.in("x").dtype != ANYBIT_PLUGIN_F32 || linear.stack().count > kMostExperts ||
      rows(n.out()) > INT32_MAX / 2)
    return bundles;
  for (std::size_t layer = 0; layer < linear.layers().size(); ++layer) {
    const std::optional<Bundle> own = bundle_for(linear, layer);
    if (!own) continue;
    if (bundles.empty() || !can_join(bundles.back(), *own)) {
      bundles.push_back(*own);
    } else {
      ++bundles.back().layers;
      bundles.back().paired = linear.is_gated();
    }
    Bundle& bundle = bundles.back();
    if (bundle.paired) bundle.matrix.tiles = 0;
    bundle.first_tiles.at(bundle.layers - 1) = bundle.matrix.tiles;
    bundle.matrix.tiles +=
        narrow(ceil_div(width_of(linear, layer), bundle.paired ? 8 : kTileLines));
  }
  for (std::int64_t offset = 0; Bundle& bundle : bundles) {
    const std::int64_t tiles = linear.stack().count * bundle.matrix.tiles;
    bundle.offset = offset;
    bundle.units_offset = offset + tiles * bundle.matrix.tile_bytes();
    offset = bundle.end = bundle.units_offset + tiles * kTileLines * gpu::kFloatBytes;
  }
  return bundles;
}

void pack(Card& card, const gpu::Linear& linear, Node n) {
  for (const Bundle& bundle : bundles_of(linear, n)) {
    for (std::size_t i = 0; i < (bundle.paired ? 1 : bundle.layers); ++i) {
      for (const std::int32_t half : {0, 1}) {
        const std::size_t layer = bundle.first_layer + (bundle.paired && half == 1 ? 1 : i);
        gpu::Matrix stored = linear.layers()[layer].matrix;
        std::iota(stored.codebook.begin(), stored.codebook.end(), 0.0F);
        const std::int32_t step = bundle.paired ? 8 : kTileLines;
        const std::int32_t width = narrow(width_of(linear, layer));
        const HalfTiles lines{half,
                              bundle.first_tiles.at(i),
                              narrow(ceil_div(width, step)),
                              bundle.paired ? 0 : 8 * half,
                              step,
                              width,
                              bundle.largest_code,
                              bundle.unit};
        card.launch("pack_half_tiles", linear.stack().count * lines.tiles, stored.parameters(),
                    bundle.at(n.packed()), lines);
      }
    }
  }
  card.wait();  // Products read their weights while the kernel before them still runs.
}

}  // namespace anybit::ext::cuda
