// One function for each type, which goes through a block's members in the order in which they are
// stored. The K types have 256 weights in a block, and two-level scales.
#include "io/gguf/blocks.hpp"

#include "io/gguf/cursor.hpp"
#include "io/gguf/vector_blocks.hpp"

namespace anybit::io {
namespace {

/// kCount fields of kBits bits. The first kRun of them are at the low ends of kRun bytes, the next
/// kRun above those, and so on; then come the next kRun bytes. With a kTo, they are the bits from
/// there on of values whose lower bits `out` has already.
template <int kCount, int kBits, int kRun, int kTo = 0>
void unpack_fields(const std::uint8_t* __restrict in, std::uint8_t* __restrict out) {
  for (int done = 0; done < kCount; done += kRun * 8 / kBits, in += kRun) {
    for (int shift = 0; shift < 8; shift += kBits, out += kRun) {
      for (int i = 0; i < kRun; ++i) {
        const int field = in[i] >> shift & ((1 << kBits) - 1);
        out[i] = static_cast<std::uint8_t>(kTo == 0 ? field : out[i] | field << kTo);
      }
    }
  }
}

void low_nibbles_of_32(Cursor& in, RowOut& out) {
  unpack_fields<32, 4, 16>(take(in, 16), take(out.codes, 32));
}

void five_bits_of_32(Cursor& in, RowOut& out) {
  const Cursor fifth_bits = take(in, 4);
  std::uint8_t* codes = out.codes;
  low_nibbles_of_32(in, out);
  for (int i = 0; i < 4; ++i, codes += 8) {
    const std::uint64_t eight =
        load_unaligned<std::uint64_t>(codes) | spread_to_bytes(fifth_bits[i], 1) << 4;
    std::memcpy(codes, &eight, sizeof(eight));
  }
}

/// A block of 32 begins with its scale, and perhaps an offset.
template <int kScaleBytes, bool kHasOffset, auto kReadCodes>
void block_of_32(Cursor& in, RowOut& out) {
  copy_bytes<kScaleBytes>(in, out.scales);
  if constexpr (kHasOffset) copy_bytes<2>(in, out.offsets);
  kReadCodes(in, out);
}

void bytes_of_32(Cursor& in, RowOut& out) { copy_bytes<32>(in, out.codes); }

/// Scales of 6 bits that are stored with 32 added.
template <int kCount, int kLowRun, int kHighRun>
void signed_scales(Cursor low, Cursor high, RowOut& out) {
  std::uint8_t* scales = take(out.scales, kCount);
  unpack_fields<kCount, 4, kLowRun>(low, scales);
  unpack_fields<kCount, 2, kHighRun, 4>(high, scales);
  for (int i = 0; i < kCount; ++i) scales[i] = static_cast<std::uint8_t>(scales[i] - 32);
}

/// How Q4_K and Q5_K begin. Eight scales and eight offsets of 6 bits share 12 bytes: the first four
/// of each have a byte, whose two spare bits are the high ones of the other four.
void scales_and_offsets(Cursor& in, RowOut& out) {
  copy_bytes<2>(in, out.nested_scales);
  copy_bytes<2>(in, out.nested_offset);
  const auto scales = load_unaligned<std::uint32_t>(take(in, 4));
  const auto offsets = load_unaligned<std::uint32_t>(take(in, 4));
  const auto nibbles = load_unaligned<std::uint32_t>(take(in, 4));
  const auto write = [](std::uint32_t own, std::uint32_t low, std::uint8_t*& to) {
    const std::array eight{own & 0x3F3F3F3FU, (low & 0x0F0F0F0FU) | (own >> 2 & 0x30303030U)};
    std::memcpy(take(to, 8), eight.data(), sizeof(eight));
  };
  write(scales, nibbles, out.scales);
  write(offsets, nibbles >> 4, out.offsets);
}

void q2_k(Cursor& in, RowOut& out) {
  copy_bytes<16>(in, out.scales);
  unpack_fields<256, 2, 32>(take(in, 64), take(out.codes, 256));
  copy_bytes<2>(in, out.nested_scales);
  copy_bytes<2>(in, out.nested_offset);
}

void q3_k(Cursor& in, RowOut& out) {
  const Cursor high = take(in, 32);
  unpack_fields<256, 2, 32>(take(in, 64), out.codes);
  unpack_fields<256, 1, 32, 2>(high, take(out.codes, 256));
  const Cursor low_scales = take(in, 8);
  signed_scales<16, 8, 4>(low_scales, take(in, 4), out);
  copy_bytes<2>(in, out.nested_scales);
}

void q4_k(Cursor& in, RowOut& out) {
  scales_and_offsets(in, out);
  unpack_fields<256, 4, 32>(take(in, 128), take(out.codes, 256));
}

void q5_k(Cursor& in, RowOut& out) {
  scales_and_offsets(in, out);
  const Cursor high = take(in, 32);
  unpack_fields<256, 4, 32>(take(in, 128), out.codes);
  unpack_fields<256, 1, 32, 4>(high, take(out.codes, 256));
}

void q6_k(Cursor& in, RowOut& out) {
  unpack_fields<256, 4, 64>(take(in, 128), out.codes);
  unpack_fields<256, 2, 32, 4>(take(in, 64), take(out.codes, 256));
  copy_bytes<16>(in, out.scales);
  copy_bytes<2>(in, out.nested_scales);
}

void iq4_xs(Cursor& in, RowOut& out) {
  copy_bytes<2>(in, out.nested_scales);
  const Cursor high_scales = take(in, 2);
  signed_scales<8, 1, 1>(take(in, 4), high_scales, out);
  unpack_fields<256, 4, 16>(take(in, 128), take(out.codes, 256));
}

/// A weight is (code - 1) · scale, which is the same as (3 - code - 2) · -scale. In that form the
/// zero point is the middle of the codes, and needs no room.
template <int kCount, int kRun>
void two_bits_from_minus_one(Cursor codes, Cursor scale, RowOut& out) {
  std::uint8_t* to = take(out.codes, kCount);
  unpack_fields<kCount, 2, kRun>(codes, to);
  for (int i = 0; i < kCount; ++i) to[i] ^= 3;
  copy_bytes<2>(scale, out.scales);
  out.scales[-1] ^= 0x80;
}

void q2_0(Cursor& in, RowOut& out) {
  const Cursor scale = take(in, 2);
  two_bits_from_minus_one<64, 1>(take(in, 16), scale, out);
}

void tq2_0(Cursor& in, RowOut& out) {
  const Cursor codes = take(in, 64);
  two_bits_from_minus_one<256, 32>(codes, take(in, 2), out);
}

/// The first kDigits digits of kBytes fractions in base 3: all first digits, then all second ones.
template <int kBytes, int kDigits>
void unpack_digits(Cursor& in, RowOut& out) {
  const Cursor bytes = take(in, kBytes);
  for (int n = 0; n < kDigits; ++n) {
    std::uint8_t* codes = take(out.codes, kBytes);
    for (int i = 0; i < kBytes; ++i)
      codes[i] = static_cast<std::uint8_t>(TernaryCodes::digit(bytes[i], n));
  }
}

void tq1_0(Cursor& in, RowOut& out) {
  unpack_digits<32, 5>(in, out);
  unpack_digits<16, 5>(in, out);
  unpack_digits<4, 4>(in, out);
  copy_bytes<2>(in, out.scales);
}

/// A weight is ±scale: its bit times twice the scale, less the scale.
void q1_0(Cursor& in, RowOut& out) {
  const auto scale = static_cast<float>(load_unaligned<Float16>(take(in, 2)));
  const Float16 twice(2 * scale);
  const Float16 negative(-scale);
  std::memcpy(take(out.scales, 2), &twice, 2);
  std::memcpy(take(out.offsets, 2), &negative, 2);
  unpack_stream(take(in, 16), 1, {take(out.codes, 128), 128});
}

/// llama.cpp ignores the sign of a scale, and takes a NaN as 0.
void nvfp4(Cursor& in, RowOut& out) {
  for (int i = 0; i < 4; ++i) {
    const std::uint8_t scale = *in++;
    *out.scales++ = scale == 0x7F ? 0 : scale & 0x7F;
  }
  unpack_fields<64, 4, 8>(take(in, 32), take(out.codes, 64));
}

void copy_codes(Cursor begin, Cursor end, RowOut out) { std::copy(begin, end, out.codes); }

template <auto kReadBlock>
constexpr GgufType blocks_of(std::uint32_t id, std::string_view name, std::int64_t weights,
                             std::int64_t bytes, const WeightFormat& format) {
  return {id, name, weights, bytes, format, DType::f16, read_blocks<kReadBlock>};
}

constexpr WeightFormat small_blocks(std::int64_t bits, OffsetStorage offsets) {
  return {Family::affine, bits, 32, ScaleStorage::plain, 1, {}, offsets};
}

constexpr WeightFormat k_blocks(std::int64_t bits, std::int64_t group, OffsetStorage offsets) {
  return {Family::affine, bits, group, ScaleStorage::two_level, 1, {}, offsets};
}

constexpr WeightFormat non_linear(ScaleStorage scales) {
  return {Family::lookup,
          4,
          32,
          scales,
          1,
          {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// clang-format off
constexpr std::array kGgufTypes{
    GgufType{0, "F32", 1, 4, {}, DType::f32},
    GgufType{1, "F16", 1, 2, {}, DType::f16},
    GgufType{30, "BF16", 1, 2, {}, DType::bf16},
    blocks_of<block_of_32<2, false, bytes_of_32>>(8, "Q8_0", 32, 34, {Family::bytes, 8, 32}),
    blocks_of<block_of_32<2, false, low_nibbles_of_32>>(2, "Q4_0", 32, 18, small_blocks(4, OffsetStorage::middle)),
    blocks_of<block_of_32<2, true, low_nibbles_of_32>>(3, "Q4_1", 32, 20, small_blocks(4, OffsetStorage::plain)),
    blocks_of<block_of_32<2, false, five_bits_of_32>>(6, "Q5_0", 32, 22, small_blocks(5, OffsetStorage::middle)),
    blocks_of<block_of_32<2, true, five_bits_of_32>>(7, "Q5_1", 32, 24, small_blocks(5, OffsetStorage::plain)),
    blocks_of<q2_k>(10, "Q2_K", 256, 84, k_blocks(2, 16, OffsetStorage::shared)),
    blocks_of<q3_k>(11, "Q3_K", 256, 110, k_blocks(3, 16, OffsetStorage::middle)),
    blocks_of<q4_k>(12, "Q4_K", 256, 144, k_blocks(4, 32, OffsetStorage::two_level)),
    blocks_of<q5_k>(13, "Q5_K", 256, 176, k_blocks(5, 32, OffsetStorage::two_level)),
    blocks_of<q6_k>(14, "Q6_K", 256, 210, k_blocks(6, 16, OffsetStorage::middle)),
    blocks_of<block_of_32<2, false, low_nibbles_of_32>>(20, "IQ4_NL", 32, 18, non_linear(ScaleStorage::plain)),
    blocks_of<iq4_xs>(23, "IQ4_XS", 256, 136, non_linear(ScaleStorage::two_level)),
    blocks_of<block_of_32<1, false, low_nibbles_of_32>>(39, "MXFP4", 32, 17, kMxfp4),
    blocks_of<nvfp4>(40, "NVFP4", 64, 36, kNvfp4),
    GgufType{43, "F8_E4M3", 1, 1, {Family::fp8, 8}, DType::f32, copy_codes},
    blocks_of<q1_0>(41, "Q1_0", 128, 18, {Family::affine, 1, 128, {}, 1, {}, OffsetStorage::plain}),
    blocks_of<q2_0>(42, "Q2_0", 64, 18, {Family::affine, 2, 64, {}, 1, {}, OffsetStorage::middle}),
    blocks_of<tq2_0>(35, "TQ2_0", 256, 66, {Family::affine, 2, 256, {}, 1, {}, OffsetStorage::middle}),
    blocks_of<tq1_0>(34, "TQ1_0", 256, 54, {Family::ternary, TernaryCodes::kBits, 256, {}, 1, {-1, 0, 1}}),

    GgufType{9, "Q8_1"},      GgufType{15, "Q8_K"},     GgufType{24, "I8"},  GgufType{25, "I16"},
    GgufType{26, "I32"},      GgufType{27, "I64"},      GgufType{28, "F64"}, GgufType{31, "Q4_0_4_4"},
    GgufType{32, "Q4_0_4_8"}, GgufType{33, "Q4_0_8_8"},
};
// clang-format on

}  // namespace

std::span<const GgufType> gguf_types() {
  static const std::vector<GgufType> all = [] {
    std::vector<GgufType> types(kGgufTypes.begin(), kGgufTypes.end());
    std::ranges::copy(gguf_vector_types(), std::back_inserter(types));
    return types;
  }();
  return all;
}

const GgufType& gguf_type(std::string_view name) {
  return *std::ranges::find(gguf_types(), name, &GgufType::name);
}

}  // namespace anybit::io
