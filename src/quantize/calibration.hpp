// Runs texts through a model stage by stage: to learn what matters in each matrix, and to round
// the matrices one after the other.
#pragma once

#include "quantize/inputs.hpp"
#include "quantize/work_folder.hpp"

namespace anybit::quantizer {

class Calibration {
 public:
  /// It may give other weights for the matrix. What else it learns, it saves in `work()`: a run
  /// that is resumed makes no visit twice, but for the last few.
  using Visit = FunctionRef<Tensor(const Use&, Inputs&)>;

  /// For writing `out`. Throws InvalidArgument, or FileError.
  Calibration(Source& source, const std::vector<Tokens>& texts, const std::filesystem::path& out);

  WorkFolder& work() { return work_; }

  /// Visits each use of a matrix in the original model. Gives, by the uses' labels, the KL
  /// divergence that each set of other weights causes by itself.
  std::map<std::string, double> measure(Visit visit, const Progress& progress);
  /// Visits each matrix once, with its inputs in a model that has the other weights of all earlier
  /// ones. `plan` says all that the visits depend on.
  void tune(const std::string& plan, Visit visit, const Progress& progress);

  /// Runs `job`, which tunes, writes `out` and gives its size. Then it removes the work folder, as
  /// it also does if the job meets a damaged file, and scores `out` on the texts that were held
  /// out.
  llm::QuantizeReport finish(FunctionRef<std::size_t()> job);

 private:
  llm::Divergence compare();

  Source& source_;
  std::filesystem::path out_;
  Streams sample_, held_out_;
  WorkFolder work_;
};

/// What a model predicts from a text's first token can be thousands of times as fragile as the
/// rest, and nobody samples from it.
Tensor after_the_first(const Tensor& rows);

}  // namespace anybit::quantizer
