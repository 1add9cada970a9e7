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
  /// The name of the matrix that gives the logits.
  const std::string& head() const { return stages_.back().uses.back().name; }
  /// After the sweep: the KL divergence if only the head's inputs are rounded to 8 bits, in blocks.
  double damage_of_byte_inputs(std::int64_t block);
  /// After the sweep: how far a stored model is from the original, on the texts that were held out.
  llm::Divergence compare(const std::filesystem::path& model);

 private:
  using Streams = std::vector<Stream>;
  using MomentsByInput = std::map<std::size_t, std::shared_ptr<Moments>>;

  MomentsByInput gather(const Stage& stage, bool is_last, const std::function<void()>& tick);

  Source& source_;
  std::vector<Stage> stages_;
  /// The texts for the moments, for measuring damage, and for the report.
  Streams sample_, probes_, held_out_;
  std::vector<Tensor> head_inputs_;
};

}  // namespace anybit::quantizer
