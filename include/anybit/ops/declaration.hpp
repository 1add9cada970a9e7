// An op names its inputs, outputs and attributes once:
//
//   struct RmsNorm {
//     static constexpr std::string_view name = "rms_norm";
//     ANYBIT_INPUTS(x, weight);
//     float eps = 1e-5F;
//     ANYBIT_ATTRIBUTES(eps);
//     OutputTypes infer(const Types& in) const;
//   };
//
// From that come `in.weight` in its validation and its kernels, the names in error messages, the
// lists that plug-ins and Python see, and what the conformance kit does with it. Not API.
#pragma once

#include <array>
#include <cstddef>
#include <tuple>
#include <utility>

#pragma GCC visibility push(default)
namespace anybit::ops {

/// The text "a, b, c", with a zero byte after each name.
template <std::size_t kSize>
struct NameList {
  std::array<char, kSize> text{};
  std::size_t count = 1;

  constexpr NameList(const char (&list)[kSize]) {  // NOLINT(modernize-avoid-c-arrays)
    for (std::size_t i = 0; i < kSize; ++i) {
      text[i] = list[i] == ',' || list[i] == ' ' ? '\0' : list[i];
      count += list[i] == ',' ? 1 : 0;
    }
  }
};

template <NameList kList>
inline constexpr std::array<const char*, kList.count> kNames = [] {
  std::array<const char*, kList.count> names{};
  for (std::size_t i = 0, found = 0; found < names.size(); ++i) {
    if (kList.text[i] != '\0' && (i == 0 || kList.text[i - 1] == '\0'))
      names[found++] = &kList.text[i];
  }
  return names;
}();

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
/// A struct whose members, and theirs, are get(0), get(1), and so on.
template <class Struct, class Get, std::size_t... kIndex>
constexpr Struct filled(const Get& get, std::index_sequence<kIndex...> /*members*/) {
  return Struct{get(kIndex)...};
}
#pragma GCC diagnostic pop

template <class Struct, std::size_t kCount>
inline constexpr Struct kPositions =
    filled<Struct>([](std::size_t index) { return index; }, std::make_index_sequence<kCount>());

}  // namespace anybit::ops
#pragma GCC visibility pop

/// For an op that has written `Inputs<T>` itself. It gets `inputs`, their names; `at`, their
/// positions, as in `at.weight`; and `Types`, which `infer` takes.
#define ANYBIT_INPUT_NAMES(names)                                                           \
  static constexpr auto inputs = ::anybit::ops::kNames<names>;                              \
  static constexpr auto at = ::anybit::ops::kPositions<Inputs<std::size_t>, inputs.size()>; \
  using Types = Inputs<::anybit::ops::Operand>

/// In order. `infer` says which may be left out.
#define ANYBIT_INPUTS(...) \
  template <class T>       \
  struct Inputs {          \
    T __VA_ARGS__;         \
  };                       \
  ANYBIT_INPUT_NAMES(#__VA_ARGS__)

/// Only for an op with several.
#define ANYBIT_OUTPUTS(...) \
  template <class T>        \
  struct Outputs {          \
    T __VA_ARGS__;          \
  };                        \
  static constexpr auto outputs = ::anybit::ops::kNames<#__VA_ARGS__>

/// All of the struct's fields, in the order in which plug-ins get them.
#define ANYBIT_ATTRIBUTES(...)                              \
  auto attributes() { return std::tie(__VA_ARGS__); }       \
  auto attributes() const { return std::tie(__VA_ARGS__); } \
  static constexpr auto attribute_names = ::anybit::ops::kNames<#__VA_ARGS__>
