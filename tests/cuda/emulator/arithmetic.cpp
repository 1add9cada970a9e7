// The instructions that each lane does by itself, on registers. Those that a GPU only approximates,
// such as `ex2.approx`, are as exact here as the C library makes them.
#include <cmath>
#include <limits>

#include "halves.hpp"
#include "warp.hpp"

namespace emulator {
namespace {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

/// `eq`, or for floats also `equ`, which holds if either is NaN.
template <class T>
Handler find_comparison(const std::string& test) {
  if (test == "eq") return each_lane([](T a, T b) -> u32 { return a == b; });
  if (test == "lt" || test == "lo") return each_lane([](T a, T b) -> u32 { return a < b; });
  if (test == "le" || test == "ls") return each_lane([](T a, T b) -> u32 { return a <= b; });
  if (test == "gt" || test == "hi") return each_lane([](T a, T b) -> u32 { return a > b; });
  if (test == "ge" || test == "hs") return each_lane([](T a, T b) -> u32 { return a >= b; });
  if (test == "ne") return each_lane([](T a, T b) -> u32 { return a < b || a > b; });
  if constexpr (std::is_floating_point_v<T>) {
    if (test == "equ") return each_lane([](T a, T b) -> u32 { return !(a < b || a > b); });
    if (test == "neu") return each_lane([](T a, T b) -> u32 { return a != b; });
    if (test == "ltu") return each_lane([](T a, T b) -> u32 { return !(a >= b); });
    if (test == "leu") return each_lane([](T a, T b) -> u32 { return !(a > b); });
    if (test == "gtu") return each_lane([](T a, T b) -> u32 { return !(a <= b); });
    if (test == "geu") return each_lane([](T a, T b) -> u32 { return !(a < b); });
    if (test == "nan") return each_lane([](T a, T b) -> u32 { return std::isunordered(a, b); });
    if (test == "num") return each_lane([](T a, T b) -> u32 { return !std::isunordered(a, b); });
  }
  return nullptr;
}

float flushed(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

float rounded_down(double x) {
  const auto nearest = static_cast<float>(x);
  return nearest > x ? std::nextafter(nearest, -INFINITY) : nearest;
}

/// Those with another rounding than to the nearest, which the math library uses.
Handler find_special_float(const Opcode& op) {
  const std::string& name = op.name();
  if (name == "ex2" && op.has("ftz"))
    return each_lane([](float a) { return flushed(std::exp2(a)); });
  if (name == "rcp" && op.has("ftz"))
    return each_lane([](float a) { return flushed(1 / flushed(a)); });
  if (name == "fma" && op.has("rm"))
    return each_lane([](float a, float b, float c) { return rounded_down(double{a} * b + c); });
  if (name == "add" && op.has("rz")) {
    return each_lane([](float a, float b) {
      return std::copysign(rounded_down(std::fabs(double{a} + b)), a + b);
    });
  }
  return nullptr;
}

template <class T>
Handler find_float(const Opcode& op) {
  for (const char* special : {"ftz", "rm", "rz", "rp", "sat", "NaN"}) {
    if (op.has(special)) return std::is_same_v<T, float> ? find_special_float(op) : nullptr;
  }
  const std::string& name = op.name();
  if (name == "mul") return each_lane([](T a, T b) { return a * b; });
  if (name == "fma") return each_lane([](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "div") return each_lane([](T a, T b) { return a / b; });
  if (name == "rcp") return each_lane([](T a) { return 1 / a; });
  if (name == "sqrt") return each_lane([](T a) { return std::sqrt(a); });
  if (name == "ex2") return each_lane([](T a) { return std::exp2(a); });
  if (name == "abs") return each_lane([](T a) { return std::fabs(a); });
  if (name == "copysign") return each_lane([](T sign, T a) { return std::copysign(a, sign); });
  // A NaN loses, and -0 is below 0.
  if (name == "max")
    return each_lane(
        [](T a, T b) { return a > b || std::isnan(b) || (a == b && std::signbit(b)) ? a : b; });
  if (name == "min")
    return each_lane(
        [](T a, T b) { return a < b || std::isnan(b) || (a == b && std::signbit(a)) ? a : b; });
  return nullptr;
}

template <class T>
Handler find_product(const Opcode& op) {
  __extension__ using Longest =
      std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  using Wide = std::conditional_t<std::is_signed_v<T>,
                                  std::conditional_t<sizeof(T) == 2, std::int32_t, std::int64_t>,
                                  std::conditional_t<sizeof(T) == 2, u32, u64>>;
  const std::string kind = op.name() + "." + op[1];
  if (kind == "mul.lo") return each_lane([](T a, T b) { return static_cast<T>(a * b); });
  if (kind == "mad.lo") return each_lane([](T a, T b, T c) { return static_cast<T>(a * b + c); });
  if (kind == "mul.wide") return each_lane([](T a, T b) { return Wide{a} * b; });
  if (kind == "mad.wide") return each_lane([](T a, T b, Wide c) { return Wide{a} * b + c; });
  if (kind == "mul.hi")
    return each_lane([](T a, T b) { return static_cast<T>(Longest{a} * b >> kBits<T>); });
  return nullptr;
}

/// A GPU gives some number for a division by zero.
template <class T>
T quotient(T a, T b) {
  if (std::is_signed_v<T> && b == static_cast<T>(-1)) return static_cast<T>(-a);
  return static_cast<T>(b == 0 ? ~T{0} : a / b);
}

template <class T>
Handler find_integer(const Opcode& op) {
  const std::string& name = op.name();
  if (name == "mul" || name == "mad") return find_product<T>(op);
  if (name == "div") return each_lane([](T a, T b) { return quotient(a, b); });
  if (name == "rem")
    return each_lane([](T a, T b) { return static_cast<T>(a - quotient(a, b) * b); });
  if (name == "min") return each_lane([](T a, T b) { return a < b ? a : b; });
  if (name == "max") return each_lane([](T a, T b) { return a > b ? a : b; });
  if (name == "and") return each_lane([](T a, T b) { return static_cast<T>(a & b); });
  if (name == "or") return each_lane([](T a, T b) { return static_cast<T>(a | b); });
  if (name == "xor") return each_lane([](T a, T b) { return static_cast<T>(a ^ b); });
  if (name == "not") return each_lane([](T a) { return static_cast<T>(~a); });
  if (name == "shl")
    return each_lane([](T a, u32 n) { return static_cast<T>(n < kBits<T> ? a << n : 0); });
  if (name == "shr") {
    return each_lane([](T a, u32 n) {
      return static_cast<T>(n < kBits<T> || std::is_signed_v<T> ? a >> std::min(n, kBits<T> - 1)
                                                                : 0);
    });
  }
  if constexpr (std::is_unsigned_v<T>) {
    if (name == "bfi") {
      return each_lane([](T field, T into, u32 first, u32 count) {
        if (first >= kBits<T>) return into;
        const u64 mask = (count >= 64 ? ~u64{0} : (u64{1} << count) - 1) << first;
        return static_cast<T>((into & ~mask) | (u64{field} << first & mask));
      });
    }
    if (name == "bfe") {
      return each_lane([](T a, u32 first, u32 count) {
        return static_cast<T>(
            first >= kBits<T> ? 0
                              : u64{a} >> first & (count >= 64 ? ~u64{0} : (u64{1} << count) - 1));
      });
    }
  }
  return nullptr;
}

template <class T>
Handler find_typed(const Opcode& op) {
  const std::string& name = op.name();
  if (name == "setp") return op.has("ftz") || op[2] != op[-1] ? nullptr : find_comparison<T>(op[1]);
  if (name == "mov") return each_lane([](Word<T> a) { return a; });
  if (name == "selp")
    return each_lane([](Word<T> a, Word<T> b, u32 first) { return (first & 1) != 0 ? a : b; });
  const bool is_plain = op[1] == op[-1] || (op[1] == "rn" && op[2] == op[-1]);
  if (is_plain && name == "add") return each_lane([](T a, T b) { return static_cast<T>(a + b); });
  if (is_plain && name == "sub") return each_lane([](T a, T b) { return static_cast<T>(a - b); });
  if (is_plain && name == "neg") return each_lane([](T a) { return static_cast<T>(-a); });
  if constexpr (std::is_floating_point_v<T>)
    return find_float<T>(op);
  else
    return find_integer<T>(op);
}

/// `function` of the operands' low halves, and of their high ones.
template <class... Pairs>
u32 on_halves(const auto& function, Pairs... pairs) {
  return to_half(function(double{from_half(pairs)}...)) |
         to_half(function(double{from_half(pairs >> 16)}...)) << 16;
}

Handler find_on_halves(const Opcode& op) {
  if (op[1] != "rn" && op[1] != "f16x2") return nullptr;
  if (op.name() == "sub")
    return each_lane([](u32 a, u32 b) { return on_halves(std::minus(), a, b); });
  if (op.name() == "mul")
    return each_lane([](u32 a, u32 b) { return on_halves(std::multiplies(), a, b); });
  if (op.name() != "fma") return nullptr;
  return each_lane([](u32 a, u32 b, u32 c) {
    return on_halves([](double x, double y, double z) { return x * y + z; }, a, b, c);
  });
}

/// `mov` between a register and its two halves.
template <class Whole>
Handler find_halving(bool splits) {
  constexpr u32 kHalf = kBits<Whole> / 2;
  if (!splits) {
    return each_lane([](u32 low, u32 high) {
      return static_cast<Whole>((low & ((u64{1} << kHalf) - 1)) | u64{high} << kHalf);
    });
  }
  return [](Warp& warp, const Instruction& instruction, Mask mask) {
    const Whole* whole = warp.words<Whole>(instruction.operands[2]);
    for (const u32 half : {0U, 1U}) {
      PerLane<u32> parts;
      for (std::size_t lane = 0; lane < kLanes; ++lane)
        parts[lane] = static_cast<u32>(whole[lane] >> half * kHalf);
      warp.write(instruction.operands[half], parts, mask);
    }
  };
}

u32 permuted(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (u32 i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i;
    const u32 byte = ((selector & 4) != 0 ? high : low) >> 8 * (selector & 3) & 255;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

u32 by_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (u32 row = 0; row < 8; ++row)
    result |= (a ^ ((row >> 2 & 1) - 1)) & (b ^ ((row >> 1 & 1) - 1)) & (c ^ ((row & 1) - 1)) &
              -(table >> row & 1);
  return result;
}

}  // namespace

Handler find_arithmetic(const Opcode& op, const Instruction& instruction, bool splits) {
  const std::string& name = op.name();
  if (op[-1] == "f16x2") return find_on_halves(op);
  if (name == "mov" && instruction.operands.size() == 3)
    return op[-1] == "b64" ? find_halving<u64>(splits) : find_halving<u32>(splits);
  if (name == "prmt" && op[-1] == "b32")
    return each_lane([](u32 a, u32 b, u32 c) { return permuted(a, b, c); });
  if (name == "lop3")
    return each_lane([](u32 a, u32 b, u32 c, u32 table) { return by_truth_table(a, b, c, table); });
  return with_type(op[-1], [&]<class T>(T /*any*/) -> Handler {
    if constexpr (sizeof(T) > 1) return find_typed<T>(op);
    return nullptr;
  });
}

}  // namespace emulator
