// What goes into a matrix over all the calibration texts, and rounding the matrix by that.
#pragma once

#include "quantize/rounding.hpp"
#include "quantize/stages.hpp"

namespace anybit::quantizer {

class Inputs {
 public:
  /// The streams carry the use's values. `originals` are the same texts in the original model, or
  /// none if the streams are.
  Inputs(const Use& use, const Streams& streams, const Streams& originals);

  /// Whether it also has what goes into this other matrix.
  bool serves(const Use& other) const {
    return other.input == use_.input && other.experts == use_.experts && !other.residual &&
           !use_.residual;
  }
  /// f32[tokens, columns], for one text.
  const Tensor& of_text(std::size_t text) const {
    return streams_[text].carried.at(use_.input.index);
  }

  struct Target {
    Encoding encoding;
    Ordering ordering;
    /// As `Moments::feedback` takes it.
    double extra = 0;
  };
  struct Result {
    /// f16: what the codes stand for.
    Tensor weights;
    double loss = 0;
  };
  using Inspect = std::function<void(const Tensor& rows, const Feedback& feedback)>;
  /// As `round_matrix`, with each expert by itself. `inspect` sees the matrix, or its first expert.
  Result round(const Tensor& weights, const Target& target, FunctionRef<void(const Rounded&)> take,
               const Inspect& inspect = {});

 private:
  /// A token, and for experts its slot.
  struct Row {
    std::size_t text;
    std::int64_t token, slot = 0;
    float weight = 1;
  };

  std::vector<std::vector<Row>> rows_by_expert() const;
  Tensor gather(std::span<const Row> rows, ir::ValueId value, bool as_drift) const;
  Moments moments_of(std::span<const Row> rows, const Tensor& weights) const;

  Use use_;
  const Streams& streams_;
  const Streams& originals_;
  /// Of all tokens.
  std::optional<Moments> whole_;
};

}  // namespace anybit::quantizer
