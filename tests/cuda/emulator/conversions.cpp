// `cvt`, between the types of numbers.
#include <cmath>
#include <limits>

#include "halves.hpp"
#include "warp.hpp"

namespace emulator {
namespace {

/// Out of range it gives the nearest, and for NaN 0.
template <class To>
To saturated(double x) {
  using Limits = std::numeric_limits<To>;
  if (x != x) return 0;
  if (x >= static_cast<double>(Limits::max())) return Limits::max();
  return x <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<To>(x);
}

template <class To>
To whole_number(double x) {
  if constexpr (std::is_integral_v<To>)
    return saturated<To>(x);
  else
    return static_cast<To>(x);
}

template <class To, class From>
Handler find_between(const Opcode& op, const Instruction& instruction) {
  if (op.has("ftz")) return nullptr;
  if constexpr (std::is_floating_point_v<From>) {
    if (op[1] == "rni")
      return each_lane([](From a) { return whole_number<To>(std::nearbyint(a)); });
    if (op[1] == "rzi") return each_lane([](From a) { return whole_number<To>(std::trunc(a)); });
    if (op[1] == "sat" && std::is_same_v<To, From>)
      return each_lane([](From a) { return a > 0 ? std::min(a, From{1}) : 0; });
  }
  const bool is_plain = op[1] == "rn" || op[1] == op[-2];
  if (!is_plain || op.has("sat") || (sizeof(To) < 8 && instruction.operands[0].is_wide))
    return nullptr;
  // A register may be wider than its type.
  if constexpr (std::is_integral_v<From>) {
    if (instruction.operands[1].is_wide)
      return each_lane([](std::uint64_t a) { return static_cast<To>(static_cast<From>(a)); });
  }
  return each_lane(
      [](From a) { return static_cast<To>(a); });  // NOLINT(bugprone-signed-char-misuse)
}

}  // namespace

Handler find_conversion(const Opcode& op, const Instruction& instruction) {
  if (op.name() != "cvt") return nullptr;
  if (op[1] == "f32" && op[2] == "f16")
    return each_lane([](std::uint32_t a) { return from_half(a); });
  if (op[1] == "rn" && op[2] == "f16" && op[3] == "f32")
    return each_lane([](float a) { return to_half(a); });
  if (op[1] == "rn" && op[2] == "f16x2")
    return each_lane([](float high, float low) { return to_half(high) << 16 | to_half(low); });
  return with_type(op[-2], [&]<class To>(To /*any*/) {
    return with_type(
        op[-1], [&]<class From>(From /*any*/) { return find_between<To, From>(op, instruction); });
  });
}

}  // namespace emulator
