// Ops whose output has the shape of their input. They compute in float32 or better and round once.
#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// A copy of x, of any dtype. Also named `input` and `id`.
struct Identity {
  static constexpr std::string_view name = "identity";
  static constexpr std::array inputs{"x"};
  static OutputTypes infer(const Operands& in) { return in[0]; }
};

/// x in another dtype. Floats round to nearest even; a conversion to an integer truncates,
/// saturates, and turns NaN into 0.
struct Cast {
  static constexpr std::string_view name = "cast";
  static constexpr std::array inputs{"x"};
  DType dtype = DType::f32;
  OutputTypes infer(const Operands& in) const { return TensorType{dtype, in[0].shape}; }
};

/// One floating-point input.
struct Unary {
  static constexpr std::array inputs{"x"};
  static OutputTypes infer(const Operands& in) { return in.floating(0); }
};

/// Two floating-point inputs of the same dtype and shape.
struct Binary {
  static constexpr std::array inputs{"a", "b"};
  static OutputTypes infer(const Operands& in) {
    in.expect(1, in.floating(0));
    return in[0];
  }
};

/// max(x, 0); NaN stays NaN.
struct Relu : Unary {
  static constexpr std::string_view name = "relu";
};

/// x / (1 + exp(-x))
struct Silu : Unary {
  static constexpr std::string_view name = "silu";
};

/// x Φ(x), or its tanh approximation, which GPT-2 was trained with.
struct Gelu : Unary {
  static constexpr std::string_view name = "gelu";
  bool tanh_approximation = false;
};

struct Add : Binary {
  static constexpr std::string_view name = "add";
};

struct Mul : Binary {
  static constexpr std::string_view name = "mul";
};

}  // namespace anybit::ops
#pragma GCC visibility pop
