// Runs texts through the original model, stage by stage, to learn what matters in each matrix.
#pragma once

#include "quantize/moments.hpp"
#include "quantize/stages.hpp"

namespace anybit::quantizer {

class Calibration {
 public:
  struct Matrix {
    const Use& use;
    /// Of its inputs. Those of a lookup have no tokens, and its feedback treats all columns alike.
    const std::shared_ptr<Moments>& moments;
    const Feedback& feedback;
  };
  /// It may give other weights for the matrix, whose damage is then measured.
  using Visit = FunctionRef<Tensor(const Matrix&)>;

  /// Throws InvalidArgument.
  Calibration(Source& source, const std::vector<Tokens>& texts);

  /// Visits each use of a matrix in turn. Gives the KL divergence that each set of other weights
  /// causes by itself, in the same order. `groups` is as `Moments::feedback` takes it.
  std::vector<double> sweep(std::span<const std::int64_t> groups, Visit visit,
                            const Progress& progress);
  /// After that: how far a stored model is from the original, on the texts that were held out.
  llm::Divergence compare(const std::filesystem::path& model);

 private:
  using Streams = std::vector<Stream>;
  using MomentsByInput = std::map<std::size_t, std::shared_ptr<Moments>>;

  MomentsByInput gather(const Stage& stage, bool is_last, const std::function<void()>& tick);

  Source& source_;
  std::vector<Stage> stages_;
  /// The texts for the moments, for measuring damage, and for the report.
  Streams sample_, probes_, held_out_;
};

}  // namespace anybit::quantizer
