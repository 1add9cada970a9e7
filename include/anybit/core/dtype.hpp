#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

#pragma GCC visibility push(default)
namespace anybit {

enum class DType : std::uint8_t { f32, f16, bf16, i8, u8, i32, i64 };

/// IEEE 754 binary16. Conversion from float rounds to nearest, ties to even.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  explicit Float16(float value);
  explicit operator float() const;
};

/// The upper half of a float. Conversion from float rounds to nearest, ties to even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

/// Calls `visitor(T{})` with the C++ type of a floating-point `dtype`.
template <class Visitor>
decltype(auto) visit_floating(DType dtype, Visitor&& visitor) {
  if (dtype == DType::f16) return visitor(Float16{});
  if (dtype == DType::bf16) return visitor(BFloat16{});
  return visitor(float{});
}

/// Calls `visitor(T{})` with the C++ type of `dtype`.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, Visitor&& visitor) {
  if (dtype == DType::i8) return visitor(std::int8_t{});
  if (dtype == DType::u8) return visitor(std::uint8_t{});
  if (dtype == DType::i32) return visitor(std::int32_t{});
  if (dtype == DType::i64) return visitor(std::int64_t{});
  return visit_floating(dtype, visitor);
}

template <class T>
consteval DType dtype_of() {
  using U = std::remove_const_t<T>;
  if (std::is_same_v<U, float>) return DType::f32;
  if (std::is_same_v<U, Float16>) return DType::f16;
  if (std::is_same_v<U, BFloat16>) return DType::bf16;
  if (std::is_same_v<U, std::int8_t>) return DType::i8;
  if (std::is_same_v<U, std::uint8_t>) return DType::u8;
  if (std::is_same_v<U, std::int32_t>) return DType::i32;
  if (std::is_same_v<U, std::int64_t>) return DType::i64;
  throw "no dtype stores this type";  // Not a constant expression, so a compile error.
}

/// Bytes per element.
inline std::int64_t size_of(DType dtype) {
  return visit_dtype(dtype, [](auto element) { return std::int64_t{sizeof(element)}; });
}

constexpr bool is_floating(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

std::string_view to_string(DType dtype);
/// Takes `f32` and the like, and also NumPy's names, such as `float32`.
DType parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace anybit
#pragma GCC visibility pop
