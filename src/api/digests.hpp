// The promise of the same bits on every CPU, as digests of seeded work that any machine can repeat.
#pragma once

#include <string>
#include <vector>

#include "anybit/runtime/conformance.hpp"
#include "anybit/runtime/registry.hpp"

namespace anybit {

/// Of one architecture, or of one family of formats.
struct DigestRow {
  std::string name;
  /// For each precision, eight hexadecimal digits and a space between.
  std::string digests;
};

/// Logits, sampled tokens, log probabilities, saved sessions, embeddings and products.
std::vector<DigestRow> digest_results(const Registry& registry);
/// The files that the quantizer writes, which always computes on `host_registry()`.
DigestRow digest_quantized_files();

/// Whether the record holds for this backend.
bool has_recorded_digests(const Backend& backend);
/// A row that differs from the record is a failure.
OpConformance compare_with_record(const std::vector<DigestRow>& rows);

}  // namespace anybit
