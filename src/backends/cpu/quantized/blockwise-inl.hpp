// One block to and from 8-bit codes, with one gather per vector each way.
#if defined(ANYBIT_CPU_QUANTIZED_BLOCKWISE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_QUANTIZED_BLOCKWISE_INL
#undef ANYBIT_CPU_QUANTIZED_BLOCKWISE_INL
#else
#define ANYBIT_CPU_QUANTIZED_BLOCKWISE_INL
#endif

#include <cmath>

#include "backends/cpu/quantized/code_search.hpp"
#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

HWY_INLINE Ints search_buckets(const CodeSearch& search, Floats scaled) {
  const Ints above =
      hn::Max(hn::Sub(magnitude_bits(scaled), splat_int(search.floor)), hn::Zero(di32));
  const Ints key = hn::Xor(above, hn::ShiftRight<31>(bits_of(scaled)));
  const Ints index = hn::Add(hn::ShiftRight<16>(key),
                             splat_int(static_cast<std::int32_t>(search.buckets.size() / 2)));
  const Ints bucket = hn::GatherIndex(di32, search.buckets.data(), index);
  const Ints boundary = hn::BitCast(di32, hn::ShiftRight<16>(hn::BitCast(du32, bucket)));
  const auto is_above = hn::Gt(hn::And(key, splat_int(0xFFFF)), boundary);
  return hn::And(hn::IfThenElse(is_above, hn::ShiftRight<8>(bucket), bucket), splat_int(0xFF));
}

HWY_INLINE Ints search_boundaries(const CodeSearch& search, Floats scaled) {
  Ints rank = hn::Zero(di32);
  for (std::int32_t step = 128; step > 0; step /= 2) {
    const Floats boundary = hn::GatherIndex(df, search.boundaries.data() + step - 1, rank);
    rank = hn::Add(
        rank, hn::And(splat_int(step), bits_of(hn::VecFromMask(df, hn::Gt(scaled, boundary)))));
  }
  return hn::GatherIndex(di32, search.codes.data(), rank);
}

/// Codes values of a block that has this absmax.
inline void code_values(const CodeSearch& search, const float* values, std::int64_t count,
                        float absmax, std::uint8_t* HWY_RESTRICT codes) {
  const auto code_all = [&](const auto& find) HWY_ATTR {
    for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
      part.store_bytes(find(hn::Div(part.load(values + i), splat(absmax))), codes + i);
    });
  };
  if (absmax == 0 || !std::isfinite(absmax)) {
    std::fill_n(codes, count,
                static_cast<std::uint8_t>(hn::GetLane(search_boundaries(search, hn::Zero(df)))));
  } else if (search.buckets.empty()) {
    code_all([&](Floats scaled) HWY_ATTR { return search_boundaries(search, scaled); });
  } else {
    code_all([&](Floats scaled) HWY_ATTR { return search_buckets(search, scaled); });
  }
}

/// Adding -0 changes no float, not even the sign of a zero.
template <class T>
void dequantize_block(const float* codebook, const std::uint8_t* codes, std::int64_t count,
                      float absmax, T* out, float offset = -0.0F) {
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats entries = hn::GatherIndex(df, codebook, part.load_ints(codes + i));
    part.store(hn::Add(hn::Mul(entries, splat(absmax)), splat(offset)), out + i);
  });
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
