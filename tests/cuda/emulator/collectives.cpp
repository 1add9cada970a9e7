// The instructions that all lanes of a warp do together: shuffles, barriers and the tensor cores'.
// tests/cuda/test_emulator.py holds the layouts of the last against NVIDIA's CuTe library.
#include <cmath>

#include "halves.hpp"
#include "warp.hpp"

namespace emulator {
namespace {

using u32 = std::uint32_t;

void expect_whole_warp(Warp& warp, const Operand& members, Mask mask) {
  if (mask != kAllLanes || warp.words<u32>(members)[0] != kAllLanes)
    throw Fault("the emulator takes this only from all 32 lanes");
}

/// shfl.sync.bfly result|in_range, value, bits, 31, members
void shuffle(Warp& warp, const Instruction& instruction, Mask mask) {
  const auto last = instruction.operands.end();
  expect_whole_warp(warp, last[-1], mask);
  if (warp.words<u32>(last[-2])[0] != kLanes - 1)
    throw Fault("the emulator shuffles only whole warps");
  PerLane<u32> results;
  for (u32 lane = 0; lane < kLanes; ++lane)
    results[lane] = warp.words<u32>(last[-4])[(lane ^ warp.words<u32>(last[-3])[lane]) % kLanes];
  warp.write(instruction.operands[0], results, mask);
  results.fill(1);
  if (instruction.operands.size() == 6) warp.write(instruction.operands[1], results, mask);
}

void meet_in_warp(Warp& warp, const Instruction& instruction, Mask mask) {
  expect_whole_warp(warp, instruction.operands[0], mask);
  warp.grid.shared.pass_warp_barrier(warp.index);
}

/// ldmatrix.x4.trans. Lanes 8i to 8i + 7 name the lines of matrix i, of eight 16-bit elements each.
/// Lane 4g + t gets element g of its lines 2t and 2t + 1.
void load_transposed(Warp& warp, const Instruction& instruction, Mask mask) {
  std::array<std::array<std::uint16_t, 8>, kLanes> lines{};
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const u32 address =
        warp.words<u32>(instruction.operands[4])[lane] + static_cast<u32>(instruction.offsets[0]);
    if (address % 16 != 0) throw Fault("the address of 16 bytes is misaligned");
    std::memcpy(lines[lane].data(),
                warp.grid.shared.at(address, 16, SharedMemory::Use::read, warp.thread(lane)), 16);
  }
  for (u32 matrix = 0; matrix < 4; ++matrix) {
    PerLane<u32> pairs;
    for (u32 lane = 0; lane < kLanes; ++lane) {
      const u32 line = 8 * matrix + lane % 4 * 2;
      pairs[lane] = lines[line][lane / 4] | u32{lines[line + 1][lane / 4]} << 16;
    }
    warp.write(instruction.operands[matrix], pairs, mask);
  }
}

constexpr std::size_t kDepth = 16, kColumns = 8;
using Line = std::array<float, kColumns>;

/// sums += a · b, for one row. It errs as tensor cores do: the exact terms are cut toward zero, 24
/// bits below the largest, and their sum is cut toward zero too. An H200 is a little finer: it cuts
/// 25 bits below the largest sum of two factors' exponents.
void add_products(Line& sums, const std::array<float, kDepth>& a,
                  const std::array<Line, kDepth>& b) {
  Line largest, plain = sums;
  for (std::size_t n = 0; n < kColumns; ++n) largest[n] = std::max(std::fabs(sums[n]), 0x1p-100F);
  for (std::size_t k = 0; k < kDepth; ++k) {
#pragma GCC unroll 1
    for (std::size_t n = 0; n < kColumns; ++n) {
      plain[n] += a[k] * b[k][n];
      largest[n] = std::max(largest[n], std::fabs(a[k] * b[k][n]));
    }
  }
  // The last bit that counts, and its inverse. Where a term is not finite, the steps are not used.
  Line unit, per_unit;
  std::array<std::int32_t, kColumns> steps{};
  const auto cut = [](float term) {
    return static_cast<std::int32_t>(std::fabs(term) < 0x1p26F ? term : 0);
  };
  for (std::size_t n = 0; n < kColumns; ++n) {
    const u32 exponent = (std::bit_cast<u32>(largest[n]) >> 23) - 24;
    unit[n] = std::bit_cast<float>(exponent << 23);
    per_unit[n] = std::bit_cast<float>((254 - exponent) << 23);
    steps[n] = cut(sums[n] * per_unit[n]);
  }
  for (std::size_t k = 0; k < kDepth; ++k) {
#pragma GCC unroll 1
    for (std::size_t n = 0; n < kColumns; ++n) steps[n] += cut(a[k] * b[k][n] * per_unit[n]);
  }
  for (std::size_t n = 0; n < kColumns; ++n) {
    const auto nearest = static_cast<float>(steps[n]);
    const bool is_beyond = std::abs(static_cast<std::int32_t>(nearest)) > std::abs(steps[n]);
    const auto sum = std::bit_cast<float>(std::bit_cast<u32>(nearest) - (is_beyond ? 1 : 0));
    sums[n] = std::fabs(plain[n]) < INFINITY ? sum * unit[n] : plain[n];
  }
}

/// mma.m16n8k16 d[4], a[4], b[2], c[4], with the layouts that ext/cuda/kernels/instructions.cuh
/// draws.
void multiply(Warp& warp, const Instruction& instruction, Mask mask) {
  const auto operand = [&](std::size_t index) {
    return warp.words<u32>(instruction.operands[index]);
  };
  std::array<std::array<float, std::size_t{2} * kLanes>, 6> factors;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const u32* pairs = operand(4 + i);
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      factors[i][2 * lane] = from_half(pairs[lane]);
      factors[i][2 * lane + 1] = from_half(pairs[lane] >> 16);
    }
  }
  std::array<Line, kDepth> b;
  for (std::size_t k = 0; k < kDepth; ++k) {
    for (std::size_t n = 0; n < kColumns; ++n) b[k][n] = factors[4 + k / 8][8 * n + k % 8];
  }
  std::array<PerLane<u32>, 4> results;
  for (std::size_t row = 0; row < 16; ++row) {
    std::array<float, kDepth> a;
    for (std::size_t k = 0; k < kDepth; ++k)
      a[k] = factors[row / 8 + k / 8 * 2][row % 8 * 8 + k % 8];
    Line sums;
    for (std::size_t n = 0; n < kColumns; ++n)
      sums[n] = std::bit_cast<float>(operand(10 + row / 8 * 2 + n % 2)[row % 8 * 4 + n / 2]);
    add_products(sums, a, b);
    for (std::size_t n = 0; n < kColumns; ++n)
      results[row / 8 * 2 + n % 2][row % 8 * 4 + n / 2] = std::bit_cast<u32>(sums[n]);
  }
  for (std::size_t i = 0; i < results.size(); ++i)
    warp.write(instruction.operands[i], results[i], mask);
}

}  // namespace

Handler find_collective(Instruction& instruction) {
  const Handler nothing = [](Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*mask*/) {};
  if (instruction.text == "bar.sync 0") {
    instruction.flow = Instruction::Flow::barrier;
    return nothing;
  }
  for (const auto& [name, handler] : std::initializer_list<std::pair<const char*, Handler>>{
           {"shfl.sync.bfly.b32 ", shuffle},
           {"bar.warp.sync ", meet_in_warp},
           {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 ", load_transposed},
           {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 ", multiply}}) {
    if (!instruction.text.starts_with(name)) continue;
    instruction.flow = Instruction::Flow::collective;
    return handler;
  }
  return nullptr;
}

}  // namespace emulator
