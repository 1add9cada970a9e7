// Each of these types has 256 weights in a block, and an f16 that is multiplied with an odd number
// for each group. One function for each takes a block apart, and `write_block` puts it into the
// form of `VectorCodes`.
#include "io/gguf/vector_blocks.hpp"

#include "io/gguf/cursor.hpp"
#include "io/gguf/grids.hpp"

namespace anybit::io {
namespace {

struct Block {
  std::uint16_t scale;
  /// For each group, n of its factor 2n + 1.
  std::array<std::uint8_t, 16> factors;
  /// For each vector.
  std::array<std::uint16_t, 64> indices;
  /// For every eight weights, a bit for each; or in IQ1, one for all.
  std::array<std::uint8_t, 32> signs;
};

/// A byte of signs as the first eight weights of a run have them.
constexpr auto kSpreadSigns = [] {
  std::array<std::uint32_t, 256> words{};
  for (std::uint32_t signs = 0; signs < 256; ++signs) {
    for (int i = 0; i < 8; ++i) words[signs] |= (signs >> i & 1) << VectorCodes(16).sign_bit(i);
  }
  return words;
}();

/// Bit `bit` of eight numbers, as a byte.
template <class T>
std::uint8_t plane_of(const T* numbers, int bit) {
  int plane = 0;
  for (int i = 0; i < 8; ++i) plane |= (numbers[i] >> bit & 1) << i;
  return static_cast<std::uint8_t>(plane);
}

template <int kBits, int kGroup>
void write_block(const Block& block, RowOut& out) {
  constexpr VectorCodes kCodes(kBits);
  std::memcpy(take(out.nested_scales, 2), &block.scale, 2);
  for (std::size_t i = 0; i < 256 / kGroup; i += 2)
    *out.scales++ = static_cast<std::uint8_t>(block.factors[i] | block.factors[i + 1] << 4);
  for (std::ptrdiff_t run = 0; run < 4; ++run) {
    const std::uint8_t* signs = block.signs.data() + 8 * run;
    if (kCodes.sign_bytes == 1) *out.codes++ = plane_of(signs, 0);
    for (int i = 0; kCodes.sign_bytes == 8 && i < 8; i += 4) {
      std::uint32_t word = 0;
      for (int j = 0; j < 4; ++j) word |= kSpreadSigns[signs[i + j]] << j;
      std::memcpy(take(out.codes, 4), &word, 4);
    }
    const std::uint16_t* indices = block.indices.data() + kCodes.count() * run;
    for (int i = 0; i < kCodes.count(); ++i) *out.codes++ = static_cast<std::uint8_t>(indices[i]);
    for (int bit = 8; bit < kCodes.index_bits; ++bit) {
      for (int i = 0; i < kCodes.count(); i += 8) *out.codes++ = plane_of(indices + i, bit);
    }
  }
}

template <class T>
T next(Cursor& in) {
  return load_unaligned<T>(take(in, sizeof(T)));
}

/// Seven signs are stored. The eighth makes the number of negative weights even.
std::uint8_t with_parity(std::uint32_t seven) {
  seven &= 127;
  return static_cast<std::uint8_t>(seven | (__builtin_parity(seven) != 0 ? 128 : 0));
}

/// A word has 7 signs for each of four eights, and then their factor.
void signs_and_factor(Cursor& in, std::size_t group, Block& block) {
  const auto word = next<std::uint32_t>(in);
  for (std::size_t i = 0; i < 4; ++i) block.signs[4 * group + i] = with_parity(word >> 7 * i);
  block.factors[group] = static_cast<std::uint8_t>(word >> 28);
}

void nibble_factors(Cursor& in, std::size_t count, Block& block) {
  unpack_stream(take(in, static_cast<std::ptrdiff_t>(count / 2)), 4, {block.factors.data(), count});
}

/// The indices' low bytes, and then their kHigh further bits, low end first.
template <std::size_t kCount, std::size_t kHigh>
void split_indices(Cursor low, Cursor high, Block& block) {
  for (std::size_t i = 0; i < kCount; ++i) {
    const int top = high[i * kHigh / 8] >> (i * kHigh % 8) & ((1 << kHigh) - 1);
    block.indices[i] = static_cast<std::uint16_t>(low[i] | top << 8);
  }
}

void iq2_xxs(Cursor& in, Block& block) {
  block.scale = next<std::uint16_t>(in);
  for (std::size_t group = 0; group < 8; ++group) {
    std::copy_n(take(in, 4), 4, &block.indices[4 * group]);
    signs_and_factor(in, group, block);
  }
}

void iq2_xs(Cursor& in, Block& block) {
  block.scale = next<std::uint16_t>(in);
  for (std::size_t i = 0; i < 32; ++i) {
    const auto both = next<std::uint16_t>(in);
    block.indices[i] = both & 511;
    block.signs[i] = with_parity(both >> 9U);
  }
  nibble_factors(in, 16, block);
}

void iq2_s(Cursor& in, Block& block) {
  block.scale = next<std::uint16_t>(in);
  const Cursor low = take(in, 32);
  std::copy_n(take(in, 32), 32, block.signs.begin());
  split_indices<32, 2>(low, take(in, 8), block);
  nibble_factors(in, 16, block);
}

void iq3_xxs(Cursor& in, Block& block) {
  block.scale = next<std::uint16_t>(in);
  std::copy_n(take(in, 64), 64, block.indices.begin());
  for (std::size_t group = 0; group < 8; ++group) signs_and_factor(in, group, block);
}

void iq3_s(Cursor& in, Block& block) {
  block.scale = next<std::uint16_t>(in);
  const Cursor low = take(in, 64);
  split_indices<64, 1>(low, take(in, 8), block);
  std::copy_n(take(in, 32), 32, block.signs.begin());
  nibble_factors(in, 8, block);
}

/// Each group has 16 bits: 3 more for each of its four indices, 3 for its factor, and its sign.
void iq1_s(Cursor& in, Block& block) {
  block.scale = next<std::uint16_t>(in);
  const Cursor low = take(in, 32);
  for (std::size_t group = 0; group < 8; ++group) {
    const auto rest = next<std::uint16_t>(in);
    block.factors[group] = rest >> 12 & 7;
    for (std::size_t i = 4 * group; i < 4 * group + 4; ++i) {
      block.indices[i] = static_cast<std::uint16_t>(low[i] | (rest >> 3 * (i % 4) & 7) << 8);
      block.signs[i] = static_cast<std::uint8_t>(rest >> 15);
    }
  }
}

/// A vector's sign is a twelfth bit of its index. Then every 16 bits have four factors of 3 bits,
/// and a quarter of the scale.
void iq1_m(Cursor& in, Block& block) {
  const Cursor low = take(in, 32);
  split_indices<32, 4>(low, take(in, 16), block);
  for (std::size_t i = 0; i < 32; ++i)
    block.signs[i] = static_cast<std::uint8_t>(block.indices[i] >> 11);
  block.scale = 0;
  for (std::size_t quarter = 0; quarter < 4; ++quarter) {
    const auto word = next<std::uint16_t>(in);
    for (std::size_t i = 0; i < 4; ++i) block.factors[4 * quarter + i] = word >> 3 * i & 7;
    block.scale |= static_cast<std::uint16_t>(word >> 12 << 4 * quarter);
  }
}

using Sizes = std::array<float, 8>;

/// A code's top bit makes it negative.
constexpr std::array<float, 16> with_signs(const Sizes& sizes) {
  std::array<float, 16> codebook{};
  for (std::size_t i = 0; i < 8; ++i) codebook[i + 8] = -(codebook[i] = sizes[i]);
  return codebook;
}

/// In eighths: -1, 0 and 1, all of them moved up by an eighth or, with the top bit, down.
constexpr std::array<float, 16> kIq1{-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
constexpr auto kIq2 = with_signs({8, 25, 43});

template <auto kTakeApart, int kBits, int kGroup>
void read_block(Cursor& in, RowOut& out) {
  Block block;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  kTakeApart(in, block);
  write_block<kBits, kGroup>(block, out);
}

template <auto kTakeApart, int kBits, int kGroup>
constexpr GgufType vectors_of(std::uint32_t id, std::string_view name, std::int64_t bytes,
                              std::span<const std::uint16_t> grid, float unit,
                              const std::array<float, 16>& codebook, bool even_signs = false) {
  const WeightFormat format{Family::vectors, kBits, kGroup, ScaleStorage::nibbles, unit, codebook};
  return {id,
          name,
          256,
          bytes,
          format,
          DType::f16,
          read_blocks<read_block<kTakeApart, kBits, kGroup>>,
          grid,
          even_signs};
}

// clang-format off
constexpr std::array kVectorTypes{
    vectors_of<iq1_s, 12, 32>(19, "IQ1_S", 50, kGridIq1S, 8, kIq1),
    vectors_of<iq1_m, 12, 16>(29, "IQ1_M", 56, kGridIq1S, 8, kIq1),
    vectors_of<iq2_xxs, 16, 32>(16, "IQ2_XXS", 66, kGridIq2Xxs, 8, kIq2, true),
    vectors_of<iq2_xs, 17, 16>(17, "IQ2_XS", 74, kGridIq2Xs, 8, kIq2, true),
    vectors_of<iq2_s, 18, 16>(22, "IQ2_S", 82, kGridIq2S, 8, kIq2),
    vectors_of<iq3_xxs, 24, 32>(18, "IQ3_XXS", 98, kGridIq3Xxs, 4, with_signs({4, 12, 20, 28, 36, 44, 52, 62}), true),
    vectors_of<iq3_s, 26, 32>(21, "IQ3_S", 110, kGridIq3S, 1, with_signs({1, 3, 5, 7, 9, 11, 13, 15})),
};
// clang-format on

}  // namespace

std::span<const GgufType> gguf_vector_types() { return kVectorTypes; }

}  // namespace anybit::io
