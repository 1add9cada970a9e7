// One function for each type, which goes through a block's members in the order in which they are
// stored. The K types have 256 weights in a block, and two-level scales.
#include "io/gguf/blocks.hpp"

#include <utility>

namespace anybit::io {
namespace {

using Cursor = const std::uint8_t*;

/// The next `count` bytes, which it moves past.
template <class Byte>
Byte* take(Byte*& cursor, std::ptrdiff_t count) {
  return std::exchange(cursor, cursor + count);
}

template <std::ptrdiff_t kCount>
void copy_bytes(Cursor& in, std::uint8_t*& out) {
  std::memcpy(take(out, kCount), take(in, kCount), kCount);
}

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

template <auto kReadBlock>
[[gnu::flatten]] void read_blocks(Cursor begin, Cursor end, RowOut out) {
  while (begin < end) kReadBlock(begin, out);
}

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

    GgufType{9, "Q8_1"},     GgufType{15, "Q8_K"},     GgufType{16, "IQ2_XXS"},  GgufType{17, "IQ2_XS"},
    GgufType{18, "IQ3_XXS"}, GgufType{19, "IQ1_S"},    GgufType{21, "IQ3_S"},    GgufType{22, "IQ2_S"},
    GgufType{24, "I8"},      GgufType{25, "I16"},      GgufType{26, "I32"},      GgufType{27, "I64"},
    GgufType{28, "F64"},     GgufType{29, "IQ1_M"},    GgufType{31, "Q4_0_4_4"}, GgufType{32, "Q4_0_4_8"},
    GgufType{34, "TQ1_0"},   GgufType{33, "Q4_0_8_8"}, GgufType{35, "TQ2_0"},    GgufType{40, "NVFP4"},
    GgufType{41, "Q1_0"},    GgufType{42, "Q2_0"},     GgufType{43, "F8_E4M3"},
};
// clang-format on

}  // namespace

std::span<const GgufType> gguf_types() { return kGgufTypes; }

}  // namespace anybit::io
