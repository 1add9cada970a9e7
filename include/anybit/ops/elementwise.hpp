// Ops whose output has the shape of their input. They compute in float32 or better and round once.
#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// A copy of x, of any dtype. Also named `input` and `id`.
struct Identity {
  static constexpr std::string_view name = "identity";
  ANYBIT_INPUTS(x);
  static constexpr std::array by_rows{at.x};
  static OutputTypes infer(const Types& in) { return in.x.type(); }
};

/// x in another dtype. Floats round to nearest even; a conversion to an integer truncates,
/// saturates, and turns NaN into 0.
struct Cast {
  static constexpr std::string_view name = "cast";
  ANYBIT_INPUTS(x);
  static constexpr std::array by_rows{at.x};
  DType dtype = DType::f32;
  ANYBIT_ATTRIBUTES(dtype);
  OutputTypes infer(const Types& in) const { return TensorType{dtype, in.x.shape()}; }
};

/// One floating-point input.
struct Unary {
  ANYBIT_INPUTS(x);
  static constexpr std::array by_rows{at.x};
  static OutputTypes infer(const Types& in) { return in.x.floating().type(); }
};

/// Two floating-point inputs of the same dtype and shape.
struct Binary {
  ANYBIT_INPUTS(a, b);
  static constexpr std::array by_rows{at.a, at.b};
  static OutputTypes infer(const Types& in) {
    in.b.expect(in.a.floating().type());
    return in.a.type();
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

/// 1 / (1 + exp(-x))
struct Sigmoid : Unary {
  static constexpr std::string_view name = "sigmoid";
};

/// The square root of |x|, with the sign of x.
struct SignedRoot : Unary {
  static constexpr std::string_view name = "signed_root";
};

/// x Φ(x), or its tanh approximation, which GPT-2 was trained with.
struct Gelu : Unary {
  static constexpr std::string_view name = "gelu";
  bool tanh_approximation = false;
  ANYBIT_ATTRIBUTES(tanh_approximation);
};

/// cap · tanh(x / cap), which stays within ±cap.
struct SoftCap : Unary {
  static constexpr std::string_view name = "soft_cap";
  float cap = 1;
  ANYBIT_ATTRIBUTES(cap);
};

/// x, but from `least` to `most`. NaN stays NaN.
struct Clamp : Unary {
  static constexpr std::string_view name = "clamp";
  float least = 0;
  float most = 0;
  ANYBIT_ATTRIBUTES(least, most);
};

/// g · sigmoid(alpha · g) · (u + 1), where g is a but at most `limit`, and u is b within ±limit.
struct ClampedSwiglu : Binary {
  static constexpr std::string_view name = "clamped_swiglu";
  float alpha = 1.702F;
  float limit = 7;
  ANYBIT_ATTRIBUTES(alpha, limit);
};

struct Add : Binary {
  static constexpr std::string_view name = "add";
};

struct Mul : Binary {
  static constexpr std::string_view name = "mul";
};

struct Div : Binary {
  static constexpr std::string_view name = "div";
};

}  // namespace anybit::ops
#pragma GCC visibility pop
