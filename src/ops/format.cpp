#include "anybit/ops/format.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit {

BlockScales::BlockScales(const StoredMatrix& in)
    : stored_(reinterpret_cast<const std::uint8_t*>(in.scales.raw())), dtype_(in.scales.dtype()) {
  if (dtype_ != DType::u8) return;
  nested_ = in.nested_scales.data<float>();
  code_ = in.nested_code.data<float>();
  offset_ = *in.nested_offset.data<float>();
}

BlockScales::BlockScales(std::span<const Tensor> in)
    : BlockScales(StoredMatrix{Tensor(), in.front(), ops::tensor_at(in, 1), ops::tensor_at(in, 2),
                               ops::tensor_at(in, 3)}) {}

float BlockScales::half_at(std::int64_t group) const {
  if (dtype_ == DType::f16)
    return static_cast<float>(reinterpret_cast<const Float16*>(stored_)[group]);
  return static_cast<float>(reinterpret_cast<const BFloat16*>(stored_)[group]);
}

namespace ops {
namespace {

void check_format(const WeightFormat& format) {
  const bool lookup = format.family == Family::lookup;
  const std::int64_t bits = format.family == Family::floats ? 0 : lookup ? 4 : 8;
  if (format.bits != bits)
    reject("bits", concat(format.bits), concat(bits, " for ", to_string(format.family)));
  if (format.family == Family::floats) return;
  const std::int64_t least = lookup ? 32 : 16;
  const bool power_of_two = std::has_single_bit(static_cast<std::uint64_t>(format.group));
  if ((lookup || format.group != 0) &&
      (format.group < least || format.group > 4096 || !power_of_two))
    reject("group", concat(format.group), concat("a power of two from ", least, " to 4096"));
  const auto is_moderate = [](float x) {
    return std::fabs(x) >= 0x1p-20F && std::fabs(x) <= 0x1p20F;
  };
  if (!is_moderate(format.unit)) reject("unit", concat(format.unit), "from 2^-20 to 2^20 in size");
  for (const float entry : format.codebook) {
    if (entry != 0 && !is_moderate(entry))
      reject("an entry of the codebook", concat(entry), "0, or from 2^-20 to 2^20 in size");
  }
}

}  // namespace

void check_storage(const WeightFormat& format, const Shape& shape,
                   const MatrixInputs<Operand>& in) {
  check_format(format);
  const bool has_scales = format.family != Family::floats;
  const std::int64_t groups = GroupIndex(format, shape.columns()).count(shape.rows());
  if (format.family == Family::lookup) {
    in.codes.expect_flat(DType::u8, ceil_div(shape.size(), 2));
  } else {
    in.codes.expect({has_scales ? DType::i8 : in.codes.floating().dtype(), shape});
  }
  if (has_scales && format.scale_storage == ScaleStorage::nested) {
    in.scales.expect_flat(DType::u8, groups);
    in.nested_scales.expect_flat(DType::f32, ceil_div(groups, kNestedBlock));
    in.nested_code.expect_flat(DType::f32, 256);
    in.nested_offset.expect_flat(DType::f32, 1);
    return;
  }
  if (has_scales) {
    in.scales.expect_flat(in.scales.floating().dtype(), groups);
  } else {
    in.scales.expect_absent("for floats");
  }
  for (const Operand& nested : {in.nested_scales, in.nested_code, in.nested_offset})
    nested.expect_absent("unless the scales are nested");
}

}  // namespace ops
}  // namespace anybit
