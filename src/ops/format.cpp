#include "anybit/ops/format.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit {
namespace {

float float_at(const std::uint8_t* elements, DType dtype, std::int64_t index) {
  return visit_floating(dtype, [&]<class T>(T) {
    return static_cast<float>(reinterpret_cast<const T*>(elements)[index]);
  });
}

}  // namespace

BlockScales::BlockScales(const WeightFormat& format, const StoredMatrix& in)
    : stored_(reinterpret_cast<const std::uint8_t*>(in.scales.raw())),
      offsets_(reinterpret_cast<const std::uint8_t*>(in.offsets.raw())),
      nested_(in.nested_scales.raw()),
      nested_offset_(in.nested_offset.raw()),
      code_(format.family == Family::vectors
                ? nullptr
                : reinterpret_cast<const float*>(in.nested_code.raw())),
      dtype_(in.scales.dtype()),
      scale_storage_(format.scale_storage),
      offset_storage_(format.offset_storage),
      bits_(format.bits),
      group_(format.group),
      groups_in_row_(format.scale_storage == ScaleStorage::fp8 && in.nested_scales.size() != 0
                         ? in.scales.size() / in.nested_scales.size()
                         : 1) {}

BlockScales::BlockScales(std::span<const Tensor> in)
    : BlockScales({}, {Tensor(), in.front(), ops::tensor_at(in, 1), ops::tensor_at(in, 2),
                       ops::tensor_at(in, 3), Tensor()}) {}

float BlockScales::upper_level(const void* halves, std::int64_t group) const {
  return static_cast<float>(static_cast<const Float16*>(halves)[group * group_ / kTwoLevelSpan]);
}

float BlockScales::narrow_at(std::int64_t group) const {
  if (is_floating(dtype_)) return float_at(stored_, dtype_, group);
  if (scale_storage_ == ScaleStorage::nibbles) {
    const int nibble = stored_[group / 2] >> (group % 2 * 4) & 15;
    return static_cast<float>(2 * nibble + 1) * upper_level(nested_, group);
  }
  const std::uint8_t byte = stored_[group];
  if (scale_storage_ == ScaleStorage::powers)
    return std::bit_cast<float>(std::uint32_t{byte} << 23);
  if (scale_storage_ == ScaleStorage::fp8)
    return fp8_value(byte) * static_cast<const float*>(nested_)[group / groups_in_row_];
  const int factor = offset_storage_ == OffsetStorage::shared ? byte & 15 : (byte ^ 128) - 128;
  return static_cast<float>(factor) * upper_level(nested_, group);
}

float BlockScales::offset(std::int64_t group) const {
  switch (offset_storage_) {
    case OffsetStorage::none:
      break;
    case OffsetStorage::middle:
      return -std::ldexp((*this)[group], static_cast<int>(bits_) - 1);
    case OffsetStorage::zero_points:
      return -(*this)[group] * static_cast<float>(offsets_[group]);
    case OffsetStorage::plain:
      return float_at(offsets_, dtype_, group);
    case OffsetStorage::two_level:
      return -upper_level(nested_offset_, group) * static_cast<float>(offsets_[group]);
    case OffsetStorage::shared:
      return -upper_level(nested_offset_, group) * static_cast<float>(stored_[group] >> 4);
  }
  return 0;
}

namespace ops {
namespace {

/// CPUs multiply the weights of these families as bytes, and add two products in 16 bits.
void check_shared_bits(const WeightFormat& format) {
  if (format.family == Family::ternary && format.bits != TernaryCodes::kBits)
    reject("bits", concat(format.bits), concat(TernaryCodes::kBits, " for ternary"));
  if (format.family == Family::vectors && std::ranges::count(VectorCodes::kBits, format.bits) == 0)
    reject("bits", concat(format.bits), "for vectors one of " + join(VectorCodes::kBits));
  if (format.scale_storage == ScaleStorage::nested)
    reject("scale_storage", "nested", concat("another for ", to_string(format.family)));
  for (const float entry : format.codebook) {
    if (entry != std::rint(entry) || std::fabs(entry) > 63)
      reject("an entry of the codebook", concat(entry), "a whole number from -63 to 63");
  }
}

void check_codes(const WeightFormat& format) {
  const std::int64_t bits = format.bits;
  if (format.family == Family::affine) {
    if (bits < 1 || bits == 7 || bits > 8) reject("bits", concat(bits), "1 to 6, or 8");
    if (format.unit != 1) reject("unit", concat(format.unit), "1 for affine");
    return;
  }
  const int only = format.family == Family::floats ? 0 : format.family == Family::lookup ? 4 : 8;
  if (format.codes_share_bits()) {
    check_shared_bits(format);
  } else if (bits != only) {
    reject("bits", concat(bits), concat(only, " for ", to_string(format.family)));
  }
  if (format.family == Family::floats) return;
  const auto is_moderate = [](float x) {
    return std::fabs(x) >= 0x1p-20F && std::fabs(x) <= 0x1p20F;
  };
  if (!is_moderate(format.unit)) reject("unit", concat(format.unit), "from 2^-20 to 2^20 in size");
  for (const float entry : format.codebook) {
    if (entry != 0 && !is_moderate(entry))
      reject("an entry of the codebook", concat(entry), "0, or from 2^-20 to 2^20 in size");
  }
}

void check_groups(const WeightFormat& format, const Shape& shape) {
  const bool may_be_a_row = format.family != Family::lookup && !format.has_two_level_scales() &&
                            format.scale_storage != ScaleStorage::fp8;
  const std::int64_t most = format.scale_storage == ScaleStorage::nibbles ? kTwoLevelSpan / 2
                            : format.has_two_level_scales()               ? kTwoLevelSpan
                                                                          : 4096;
  const bool power_of_two = std::has_single_bit(static_cast<std::uint64_t>(format.group));
  if ((!may_be_a_row || format.group != 0) &&
      (format.group < 16 || format.group > most || !power_of_two))
    reject("group", concat(format.group), concat("a power of two from 16 to ", most));
  if (shape.columns() % format.row_multiple() != 0)
    reject("shape", concat(shape), concat("of rows that are multiples of ", format.row_multiple()));
}

void check_offsets(const WeightFormat& format) {
  const std::string given(to_string(format.offset_storage));
  if ((format.family == Family::affine) == (format.offset_storage == OffsetStorage::none))
    reject("offset_storage", given, "none for every family but affine, and only for those");
  if ((format.has_two_level_offsets() && format.scale_storage != ScaleStorage::two_level) ||
      (format.offset_storage == OffsetStorage::plain &&
       format.scale_storage != ScaleStorage::plain))
    reject("offset_storage", given, "one that goes with the scale_storage");
}

}  // namespace

MatrixInputs<std::optional<TensorType>> storage_types(const WeightFormat& format,
                                                      const Shape& shape, DType floats) {
  if (format.family == Family::floats) return {TensorType{floats, shape}};
  MatrixInputs<std::optional<TensorType>> types{
      TensorType{format.family == Family::bytes ? DType::i8 : DType::u8, shape}};
  if (format.family == Family::lookup) types.codes = {DType::u8, {ceil_div(shape.size(), 2)}};
  if (format.family == Family::affine)
    types.codes = {DType::u8, {shape.rows(), CodePlanes(format.bits).row_bytes(shape.columns())}};
  if (format.codes_share_bits())
    types.codes = {DType::u8, {shape.rows(), shape.columns() / 64 * format.bits}};
  if (format.family == Family::vectors)
    types.nested_code = {DType::u8, {std::int64_t{1} << VectorCodes(format.bits).index_bits, 2}};

  const std::int64_t groups = GroupIndex(format, shape.columns()).count(shape.rows());
  const TensorType upper_level{DType::f16, {shape.size() / kTwoLevelSpan}};
  types.scales = {format.scale_storage == ScaleStorage::plain ? floats : DType::u8, {groups}};
  if (format.scale_storage == ScaleStorage::nested) {
    types.nested_scales = {DType::f32, {ceil_div(groups, kNestedBlock)}};
    types.nested_code = {DType::f32, {256}};
    types.nested_offset = {DType::f32, {1}};
  } else if (format.scale_storage == ScaleStorage::two_level) {
    types.scales = {DType::i8, {groups}};
    types.nested_scales = upper_level;
  } else if (format.scale_storage == ScaleStorage::nibbles) {
    types.scales = {DType::u8, {groups / 2}};
    types.nested_scales = upper_level;
  } else if (format.scale_storage == ScaleStorage::fp8) {
    types.nested_scales = {DType::f32, {shape.rows()}};
  }

  if (format.has_two_level_offsets()) types.nested_offset = upper_level;
  if (format.offset_storage == OffsetStorage::plain) types.offsets = types.scales;
  if (format.offset_storage == OffsetStorage::zero_points ||
      format.offset_storage == OffsetStorage::two_level)
    types.offsets = {DType::u8, {groups}};
  return types;
}

void check_storage(const WeightFormat& format, const Shape& shape,
                   const MatrixInputs<Operand>& in) {
  check_codes(format);
  check_offsets(format);
  DType floats = DType::f32;
  if (format.family == Family::floats) {
    floats = in.codes.floating().dtype();
  } else {
    check_groups(format, shape);
    if (format.scale_storage == ScaleStorage::plain) floats = in.scales.floating().dtype();
  }
  const auto types = in_order(storage_types(format, shape, floats));
  const auto operands = in_order(in);
  for (std::size_t i = 0; i < types.size(); ++i) {
    const std::optional<TensorType>& type = types[i];
    if (!type) {
      operands[i].expect_absent("in this format");
    } else if (type->shape.rank() == 1) {
      operands[i].expect_flat(type->dtype, type->shape.size());
    } else {
      operands[i].expect(*type);
    }
  }
}

}  // namespace ops
}  // namespace anybit
