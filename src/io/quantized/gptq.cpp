// GPTQ and AWQ, and auto-round, which uses their layouts. Both keep a layer transposed, with weight
// = scale · (code - zero point):
//
//              GPTQ                            AWQ
//   qweight    i32[inputs · bits / 32, outputs]  i32[inputs, outputs / 8]
//   qzeros     i32[groups, outputs · bits / 32]  i32[groups, outputs / 8]
//   scales     [groups, outputs]                 the same
//   g_idx      the group of each input           none
//
// A word's fields go from its low end up. AWQ's are the outputs 0 2 4 6 1 3 5 7.
#include "core/text.hpp"
#include "io/quantized/grouped.hpp"

namespace anybit::io {
namespace {

/// Where in its word AWQ keeps each of eight outputs.
constexpr std::array<std::size_t, 8> kAwqPlaces{0, 4, 1, 5, 2, 6, 3, 7};

/// `write(first, count, words, stride)` gives some rows of codes as streams of 32-bit words. This
/// unpacks them.
template <class Write>
ReadCodes from_streams(std::int64_t columns, int bits, const Write& write) {
  return [=](std::int64_t first, std::int64_t count, std::uint8_t* codes) {
    // With one cache line more, rows do not evict each other.
    const std::int64_t stride = ceil_div(columns * bits, 32) + 16;
    std::vector<std::uint32_t> words(static_cast<std::size_t>(count * stride));
    write(first, count, words.data(), stride);
    for (std::int64_t row = 0; row < count; ++row) {
      unpack_stream(reinterpret_cast<const std::uint8_t*>(words.data() + row * stride), bits,
                    {codes + row * columns, static_cast<std::size_t>(columns)});
    }
  };
}

/// Transposes 8 × 8 nibbles, by swapping ever smaller squares across the diagonal.
void transpose_nibbles(std::array<std::uint32_t, 8>& words) {
  const auto swap_squares = [&](std::size_t size, std::uint32_t mask) {
    for (std::size_t i = 0; i < 8; ++i) {
      if ((i & size) != 0) continue;
      const std::uint32_t difference = (words[i] >> (4 * size) ^ words[i + size]) & mask;
      words[i] ^= difference << (4 * size);
      words[i + size] ^= difference;
    }
  };
  swap_squares(4, 0x0000FFFF);
  swap_squares(2, 0x00FF00FF);
  swap_squares(1, 0x0F0F0F0F);
}

/// All but the codes. `too_low` is added to each word of zero points.
GroupedLayer scales_and_zero_points(const LayerTensors& layer, const char* method, int bits,
                                    std::uint32_t too_low) {
  const StoredTensor scales = layer.get(".scales", {"F16", "BF16", "F32"});
  if (scales.shape.rank() != 2 || scales.shape[1] != layer.rows())
    layer.reject(".scales", "of a column for each output");
  const std::int64_t groups = scales.shape[0];
  const std::int64_t words = ceil_div(layer.rows() * bits, 32);
  const StoredTensor zeros = layer.get(".qzeros", {"I32"}, Shape{groups, words});

  std::vector<std::int64_t> stated;
  const auto add_stated = [&](const Json& size) {
    stated.push_back(size.integer(-1, INT32_MAX, -1));
  };
  add_stated(layer.settings()["group_size"]);
  add_stated(layer.settings()["q_group_size"]);
  for (const Json& rules : {layer.settings()["dynamic"], layer.settings()["extra_config"]}) {
    if (!rules) continue;
    for (const auto& rule : rules.members())
      add_stated(rule.second.is_object() ? rule.second["group_size"] : Json());
  }
  const auto zero_points = [=, awq = method == std::string_view("awq")](std::int64_t row,
                                                                        std::uint8_t* out) {
    const auto place = static_cast<std::int64_t>(kAwqPlaces[static_cast<std::size_t>(row % 8)]);
    const std::int64_t bit = (awq ? row - row % 8 + place : row) * bits;
    for (std::int64_t group = 0, at = bit / 32; group < groups; ++group, at += words) {
      std::uint64_t field = zeros.at<std::uint32_t>(at) + (bits == 3 ? 0 : too_low);
      // Fields of 3 bits lie across words, so each is raised by itself.
      if (bit % 32 + bits > 32) field |= std::uint64_t{zeros.at<std::uint32_t>(at + 1)} << 32;
      field = (field >> bit % 32) + (bits == 3 ? too_low : 0);
      out[group] = static_cast<std::uint8_t>(field & ((1U << bits) - 1));
    }
  };
  return {.name = concat(method, " ", bits, "-bit"),
          .format = {.family = Family::affine,
                     .bits = bits,
                     .offset_storage = OffsetStorage::zero_points},
          .floats = scales.known_dtype.value_or(DType::f32),
          .scales = table_reader(scales, {groups, 1, layer.rows()}),
          .offsets = zero_points,
          .groups = groups,
          .group_of = layer.groups_of_columns(".g_idx", ".scales", groups, stated)};
}

/// The first convention takes 1 off each zero point. GPTQModel does that to whole words, so a zero
/// point of 0 borrows from its neighbour; adding to whole words gives that back.
std::optional<GroupedLayer> like_gptq(const LayerTensors& layer, std::initializer_list<int> choices,
                                      bool first_convention) {
  if (!layer.has(".qweight")) return std::nullopt;
  const StoredTensor codes = layer.get(".qweight", {"I32"});
  if (codes.shape.rank() != 2 || codes.shape[1] != layer.rows())
    layer.reject(".qweight", "of a column for each output");
  const int bits = layer.bits_for(".qweight", codes.shape[0], choices);
  const std::uint32_t ones = bits == 3 ? 1 : UINT32_MAX / ((1U << bits) - 1);
  GroupedLayer result = scales_and_zero_points(layer, "gptq", bits, first_convention ? ones : 0);
  result.codes = from_streams(
      layer.columns(), bits,
      [codes](std::int64_t first, std::int64_t count, std::uint32_t* out, std::int64_t stride) {
        const std::int64_t outputs = codes.shape[1];
        for (std::int64_t word = 0; word < codes.shape[0]; ++word) {
          const std::uint8_t* from = bytes_in(codes.bytes) + 4 * (word * outputs + first);
          for (std::int64_t row = 0; row < count; ++row)
            out[row * stride + word] = load_unaligned<std::uint32_t>(from + 4 * row);
        }
      });
  return result;
}

Json checkpoint_format(const Json& settings) {
  return settings["checkpoint_format"] ? settings["checkpoint_format"] : settings["format"];
}

void refuse_bits_but(const Json& settings, std::initializer_list<int> supported) {
  for (const Json& bits : {settings["bits"], settings["w_bit"]}) {
    if (bits && std::ranges::count(supported, bits.number()) == 0)
      throw Unsupported(concat(bits.describe(), ", but the supported ones are: ", join(supported)));
  }
}

}  // namespace

void check_gptq(const Json& settings) {
  checkpoint_format(settings).refuse_unless_one_of({"gptq", "gptq_v2"});
  for (const char* key : {"is_marlin_format", "rotation", "adapter"}) settings[key].refuse_if_set();
  refuse_bits_but(settings, {2, 4, 8});
}

void check_awq(const Json& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"})
    settings[key].refuse_unless_one_of({"gemm"});
  refuse_bits_but(settings, {4});
}

void check_auto_round(const Json& settings) {
  settings["packing_format"].refuse_unless_one_of({"auto_round", "auto_round:auto_gptq",
                                                   "auto_round:gptqmodel", "auto_round:auto_awq",
                                                   "auto_round:llm_compressor"});
  for (const char* key : {"rotation_config", "spinquant_config"}) settings[key].refuse_if_set();
}

std::optional<GroupedLayer> read_gptq(const LayerTensors& layer) {
  const std::string format = checkpoint_format(layer.settings()).string("gptq");
  return like_gptq(layer, {2, 4, 8}, !equal_ignoring_case(format, "gptq_v2"));
}

std::optional<GroupedLayer> read_auto_round(const LayerTensors& layer) {
  if (!layer.has(".qweight")) return read_compressed_tensors(layer);
  const std::string format = layer.settings()["packing_format"].string("auto_round:auto_gptq");
  if (equal_ignoring_case(format, "auto_round:auto_awq")) return read_awq(layer);
  return like_gptq(layer, {2, 3, 4, 8}, equal_ignoring_case(format, "auto_round:auto_gptq"));
}

std::optional<GroupedLayer> read_awq(const LayerTensors& layer) {
  if (!layer.has(".qweight")) return std::nullopt;
  const StoredTensor codes =
      layer.get(".qweight", {"I32"}, Shape{layer.columns(), layer.rows() / 8});
  if (layer.rows() % 8 != 0) layer.reject(".qweight", "of whole words for each input");
  GroupedLayer result = scales_and_zero_points(layer, "awq", 4, 0);
  result.codes = from_streams(
      layer.columns(), 4,
      [codes](std::int64_t first, std::int64_t count, std::uint32_t* out, std::int64_t stride) {
        const std::int64_t inputs = codes.shape[0];
        const std::int64_t words = codes.shape[1];
        const std::uint8_t* stored = bytes_in(codes.bytes);
        for (std::int64_t input = 0; input < inputs; input += 8) {
          for (std::int64_t row = 0; row < count; row += 8) {
            std::array<std::uint32_t, 8> square{};
            for (std::int64_t i = 0; i < 8; ++i) {
              const std::int64_t word = std::min(input + i, inputs - 1) * words + (first + row) / 8;
              square[static_cast<std::size_t>(i)] =
                  load_unaligned<std::uint32_t>(stored + 4 * word);
            }
            transpose_nibbles(square);
            for (std::int64_t i = 0; i < 8; ++i)
              out[(row + i) * stride + input / 8] = square[kAwqPlaces[static_cast<std::size_t>(i)]];
          }
        }
      });
  return result;
}

}  // namespace anybit::io
