// The conformance kit: holds any tensor backend against `reference`, on seeded cases for every op.
//
// Each case runs with its inputs as variables and again with its weights as constants, since a
// backend may pack those. The same kernel then runs on fewer rows. Every buffer lies between guard
// bytes. A case fails if a result is out of tolerance, a row's result depends on the other rows, a
// guard byte or an input has changed, or the backend throws.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "anybit/runtime/backend.hpp"

#pragma GCC visibility push(default)
namespace anybit {

struct ConformanceOptions {
  std::uint64_t seed = 1;
  /// The names of the ops to check; all of them if empty.
  std::vector<std::string> ops;
  /// The longest prompt that a token backend gets.
  std::size_t prompt_tokens = 40;
  /// If given, only the cases that it takes are run: for a simulator that is too slow for all.
  std::function<bool(const ops::Op&, std::span<const Tensor> inputs)> takes = nullptr;
};

struct OpConformance {
  std::string op;
  int passed = 0;
  /// Cases that the backend declined, or would hand on. They never run on a fallback.
  int unsupported = 0;
  /// A line for each failed case: what was run, and what went wrong.
  std::vector<std::string> failures;
};

std::vector<OpConformance> check_conformance(const Backend& backend, const Backend& reference,
                                             const ConformanceOptions& options = {});

/// Holds a token backend to what it declares. A run that continues from a state, from a part of
/// one, or from one that was exported and imported must give the bits of a cold run. Damaged bytes
/// and foreign states must be refused.
OpConformance check_token_conformance(Backend& backend, const ConformanceOptions& options = {});

}  // namespace anybit
#pragma GCC visibility pop
