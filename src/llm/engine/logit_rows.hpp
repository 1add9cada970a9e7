// The logits of a step's wanted tokens. On a device they stay there: a shortlist of each row comes
// back, and a whole row only when that does not settle its token.
#pragma once

#include "anybit/llm/sampler.hpp"
#include "llm/batch.hpp"

namespace anybit::llm {

class LogitRows {
 public:
  LogitRows(const Model& model, std::int64_t most_rows);

  std::int64_t most_rows() const { return rows_.shape()[0]; }
  /// Runs a batch that has so many wanted tokens. What follows is valid until the runner's next.
  void compute(BatchRunner& runner, std::span<const Piece> pieces, std::int64_t wanted);

  /// [count, vocabulary], on the host.
  Tensor fetch(std::int64_t first, std::int64_t count) const;
  /// Nothing if the logits are on the host anyway.
  std::optional<Shortlist> shortlist(std::int64_t row) const;

 private:
  Tensor rows_;
  /// These are undefined or null unless the logits are made on a device that has `shortlist`.
  Tensor device_rows_;
  std::unique_ptr<Kernel> kernel_;
  Tensor lists_, device_lists_, scratch_;
};

}  // namespace anybit::llm
