// compressed-tensors, transformers' FP8, ModelOpt and MLX. Each keeps a row's codes together, as
// one little-endian stream of fields, and its scales as [outputs or blocks of them, groups].
#include "core/text.hpp"
#include "io/quantized/grouped.hpp"

namespace anybit::io {
namespace {

constexpr std::initializer_list<int> kAffineBits{2, 3, 4, 5, 6, 8};

/// `flipped` turns a signed byte into that plus 128.
ReadCodes stream_reader(const LayerTensors& layer, const char* suffix, const StoredTensor& codes,
                        int bits, std::uint8_t flipped = 0) {
  if (codes.shape.rank() != 2 || codes.shape[0] != layer.rows())
    layer.reject(suffix, "of a row for each output");
  const std::int64_t row_bytes = codes.bytes.size() / layer.rows();
  if (ceil_div(row_bytes, 4) != ceil_div(layer.columns() * bits, 32) ||
      row_bytes * 8 < layer.columns() * bits)
    layer.reject(suffix, concat("of ", bits, " bits for each weight"));
  return [=, bytes = codes.bytes, columns = layer.columns()](std::int64_t first, std::int64_t count,
                                                             std::uint8_t* out) {
    for (std::int64_t row = 0; row < count; ++row) {
      const std::span to(out + row * columns, static_cast<std::size_t>(columns));
      unpack_stream(bytes_in(bytes) + (first + row) * row_bytes, bits, to);
      if (flipped != 0)
        std::ranges::for_each(to, [flipped](std::uint8_t& code) { code ^= flipped; });
    }
  };
}

struct Table {
  StoredTensor tensor;
  TableLayout layout;
};

/// The sizes of groups and of blocks that the config mentions: along the outputs, or the inputs.
std::vector<std::int64_t> stated_sizes(const Json& settings, bool of_inputs) {
  std::vector<std::int64_t> sizes;
  const auto add_block = [&](const Json& block) {
    if (const std::vector<Json> sides = block.items(); sides.size() == 2)
      sizes.push_back(sides[of_inputs ? 1 : 0].integer(1, INT32_MAX));
  };
  add_block(settings["weight_block_size"]);
  if (const Json groups = settings["config_groups"]) {
    for (const auto& [name, scheme] : groups.members()) {
      add_block(scheme["weights"]["block_structure"]);
      if (of_inputs) sizes.push_back(scheme["weights"]["group_size"].integer(-1, INT32_MAX, -1));
    }
  }
  return sizes;
}

/// A layer with these scales. A tensor of one dimension has one for each output, or for all.
std::pair<GroupedLayer, Table> with_scales(const LayerTensors& layer, const char* suffix) {
  const StoredTensor scales = layer.get(suffix, {"F32", "F16", "BF16", "U8", "F8_E8M0", "F8_E4M3"});
  const std::int64_t groups = scales.shape.rank() == 2 ? scales.shape[1] : 1;
  const Table table{scales,
                    {groups, groups, 1,
                     layer.group_length(suffix, layer.rows(), scales.shape.size() / groups,
                                        stated_sizes(layer.settings(), false))}};
  const DType dtype = scales.known_dtype.value_or(DType::u8);
  return {
      {.format = {.scale_storage = is_floating(dtype) ? ScaleStorage::plain : ScaleStorage::powers},
       .floats = dtype,
       .scales = table_reader(scales, table.layout),
       .groups = groups,
       .group_of = layer.groups_of_columns(".weight_g_idx", suffix, groups,
                                           stated_sizes(layer.settings(), true))},
      table};
}

void set_codes(GroupedLayer& layer, const char* method, Family family, int bits,
               OffsetStorage offsets = OffsetStorage::none) {
  layer.name = family == Family::fp8 ? "fp8" : concat(method, bits, "-bit");
  layer.format.family = family;
  layer.format.bits = bits;
  layer.format.offset_storage = offsets;
}

void set_mxfp4(const LayerTensors& layer, const char* scales, GroupedLayer& result) {
  if (result.format.scale_storage != ScaleStorage::powers ||
      result.groups * kMxfp4.group != layer.columns() || layer.has(".weight_g_idx"))
    layer.reject(scales, "a byte for each 32 weights, as in MXFP4");
  result.name = "mxfp4";
  result.format = kMxfp4;
}

/// The tensor `factors`, if there is one, has a number for the layer or for each of its experts.
/// `meaning` turns that into what their weights are multiplied with.
void set_nvfp4(const LayerTensors& layer, const char* scales, const char* factors,
               float (*meaning)(float), GroupedLayer& result) {
  if (result.groups * kNvfp4.group != layer.columns() || layer.has(".weight_g_idx"))
    layer.reject(scales, "an 8-bit float for each 16 weights, as in NVFP4");
  result.name = "nvfp4";
  result.format = kNvfp4;
  result.row_factors = [](std::int64_t /*row*/) { return 1.0F; };
  if (!layer.has(factors)) return;
  const StoredTensor stored = layer.get(factors, {"F32"});
  if (layer.rows() % stored.shape.size() != 0) layer.reject(factors, "one number for each matrix");
  result.row_factors = [=, rows_each = layer.rows() / stored.shape.size()](std::int64_t row) {
    return meaning(stored.at<float>(row / rows_each));
  };
}

/// ModelOpt multiplies with a layer's factor, and compressed-tensors divides by it.
void set_nvfp4(const LayerTensors& layer, const char* scales, GroupedLayer& result) {
  if (layer.has(".weight_global_scale"))
    return set_nvfp4(layer, scales, ".weight_global_scale", [](float x) { return 1 / x; }, result);
  layer.get(".weight_scale_2", {"F32"});
  set_nvfp4(layer, scales, ".weight_scale_2", [](float x) { return x; }, result);
}

/// They are signed, like the codes: in bytes, or in a stream down each column with the sign
/// flipped.
ReadGroups zero_point_reader(const LayerTensors& layer, const Table& scales, int bits) {
  constexpr const char* kName = ".weight_zero_point";
  const std::int64_t groups = scales.layout.groups;
  if (layer.get(kName, {"I8", "I32"}).dtype == "I8") {
    const StoredTensor zeros = layer.get(kName, {"I8"}, scales.tensor.shape);
    return [read = table_reader(zeros, scales.layout), groups, bits](std::int64_t row,
                                                                     std::uint8_t* out) {
      read(row, out);
      for (std::int64_t i = 0; i < groups; ++i)
        out[i] = static_cast<std::uint8_t>(out[i] + (1 << (bits - 1)));
    };
  }
  const std::int64_t words = ceil_div(layer.rows() * bits, 32);
  const StoredTensor zeros = layer.get(kName, {"I32"}, Shape{words, groups});
  return [=](std::int64_t row, std::uint8_t* out) {
    const std::int64_t word = row * bits / 32;
    for (std::int64_t i = 0; i < groups; ++i) {
      const std::uint64_t next =
          zeros.at<std::uint32_t>(std::min(word + 1, words - 1) * groups + i);
      const std::uint64_t both = zeros.at<std::uint32_t>(word * groups + i) | next << 32;
      out[i] = static_cast<std::uint8_t>(both >> (row * bits % 32) & ((1U << bits) - 1));
    }
  };
}

/// Whether every scheme of the config has zero points, so that no layer may lack them.
bool all_asymmetric(const Json& settings) {
  if (!settings["config_groups"].is_set()) return false;
  return std::ranges::none_of(settings["config_groups"].members(), [](const auto& scheme) {
    return scheme.second["weights"]["symmetric"].boolean(true);
  });
}

}  // namespace

void check_compressed_tensors(const Json& settings) {
  const auto check_format = [](const Json& format) {
    format.refuse_unless_one_of({"pack-quantized", "int-quantized", "float-quantized",
                                 "naive-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
                                 "nvfp4-pack-quantized", "mixed-precision", "dense"});
  };
  check_format(settings["format"]);
  settings["sparsity_config"]["format"].refuse_unless_one_of({"dense"});
  settings["transform_config"].refuse_if_set();
  if (!settings["config_groups"]) return;
  for (const auto& [name, scheme] : settings["config_groups"].members()) {
    const Json weights = scheme["weights"];
    if (weights) check_format(scheme["format"]);
    weights["type"].refuse_unless_one_of({"int", "float"});
    weights["strategy"].refuse_unless_one_of(
        {"tensor", "channel", "group", "tensor_group", "block"});
    weights["sub_block_structure"].refuse_if_set();
  }
}

void check_modelopt(const Json& settings) {
  const auto check = [](const Json& algorithm) {
    algorithm.refuse_unless_one_of({"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN",
                                    "FP8_PB_WO", "MIXED_PRECISION"});
  };
  check(settings["quant_algo"]);
  if (!settings["quantized_layers"]) return;
  for (const auto& [name, own] : settings["quantized_layers"].members()) check(own["quant_algo"]);
}

void check_mlx(const Json& settings) {
  for (const auto& [key, value] : settings.members())
    (value.is_object() ? value["mode"] : settings["mode"])
        .refuse_unless_one_of({"affine", "mxfp4", "mxfp8", "nvfp4"});
}

std::optional<GroupedLayer> read_compressed_tensors(const LayerTensors& layer) {
  const bool packed = layer.has(".weight_packed");
  // Despite its name, `weight_scale_inv` is multiplied with too.
  const char* suffix = layer.has(".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale";
  if (!packed && !layer.has(suffix)) return std::nullopt;
  auto [result, scales] = with_scales(layer, suffix);
  const char* name = packed ? ".weight_packed" : ".weight";
  const bool is_nvfp4 = scales.tensor.dtype == "F8_E4M3";
  const StoredTensor codes =
      is_nvfp4 ? layer.get(name, {"U8"})
      : packed ? layer.get(name, {"I32", "U8"})
               : layer.get(name, {"F8_E4M3", "I8"}, Shape{layer.rows(), layer.columns()});
  if (layer.has(".pre_quant_scale")) layer.reject(".pre_quant_scale", "absent");
  const bool asymmetric = layer.has(".weight_zero_point") || all_asymmetric(layer.settings());
  const int bits = codes.dtype == "U8" ? 4
                   : !packed           ? 8
                                       : layer.bits_for(name, codes.shape.columns(), kAffineBits);
  if (is_nvfp4) {
    set_nvfp4(layer, suffix, result);
  } else if (codes.dtype == "U8") {
    set_mxfp4(layer, suffix, result);
  } else if (codes.dtype == "F8_E4M3") {
    set_codes(result, "", Family::fp8, bits);
  } else if (asymmetric) {
    set_codes(result, "asymmetric ", Family::affine, bits, OffsetStorage::zero_points);
    result.offsets = zero_point_reader(layer, scales, bits);
  } else if (packed) {
    set_codes(result, "symmetric ", Family::affine, bits, OffsetStorage::middle);
  } else {
    set_codes(result, "symmetric ", Family::bytes, bits);
  }
  result.codes =
      stream_reader(layer, name, codes, bits, codes.dtype == "I8" && asymmetric ? 0x80 : 0);
  return std::move(result);
}

std::optional<GroupedLayer> read_mlx(const LayerTensors& layer) {
  if (!layer.has(".scales")) return std::nullopt;
  auto [result, scales] = with_scales(layer, ".scales");
  const StoredTensor codes = layer.get(".weight", {"U32"});
  const int bits = layer.bits_for(".weight", codes.shape.columns(), kAffineBits);
  if (result.format.scale_storage == ScaleStorage::plain) {
    set_codes(result, "mlx ", Family::affine, bits, OffsetStorage::plain);
    result.offsets = table_reader(layer.get(".biases", {scales.tensor.dtype}, scales.tensor.shape),
                                  scales.layout);
  } else if (bits == 8) {
    set_codes(result, "", Family::fp8, bits);
  } else if (result.groups * kNvfp4.group == layer.columns()) {
    // It stores the largest weight, for which stand the largest scale and the largest code.
    set_nvfp4(layer, ".scales", ".global_scale", [](float x) { return x / (448 * 6); }, result);
  } else {
    set_mxfp4(layer, ".scales", result);
  }
  result.codes = stream_reader(layer, ".weight", codes, static_cast<int>(result.format.bits));
  return std::move(result);
}

}  // namespace anybit::io
