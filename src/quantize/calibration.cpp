#include "quantize/calibration.hpp"

#include <algorithm>

#include "anybit/core/memory.hpp"
#include "anybit/llm/session.hpp"
#include "core/text.hpp"
#include "llm/batch.hpp"

namespace anybit::quantizer {
namespace {

constexpr std::size_t kFewestTexts = 8;
constexpr std::size_t kMostHeldOut = 12;
/// Each matrix sends its own copy of these through the rest of the model, so they are few.
constexpr std::size_t kProbes = 3;
constexpr std::size_t kProbeTokens = 80;

void advance(StageRunner& runner, std::vector<Stream>& streams) {
  for (Stream& stream : streams) stream.carried = runner.run(stream);
}

/// What a model predicts from a text's first token can be thousands of times as fragile as the
/// rest, and nobody samples from it.
Tensor after_the_first(const Tensor& rows) {
  const std::int64_t skipped = rows.shape()[0] > 1 ? 1 : 0;
  return rows.slice(skipped, rows.shape()[0] - skipped);
}

/// `head` is the last stage, and `originals` have been through theirs.
double kl_after(StageRunner& head, const std::vector<Stream>& streams,
                const std::vector<Stream>& originals) {
  llm::Divergence divergence;
  for (std::size_t i = 0; i < streams.size(); ++i) {
    divergence.add(after_the_first(originals[i].carried.begin()->second),
                   after_the_first(head.run(streams[i]).begin()->second));
  }
  return divergence.kl();
}

/// To bytes with a scale for each block, and back.
Tensor rounded_to_bytes(const Tensor& x, std::int64_t block) {
  const Tensor rounded = Tensor::empty(x.type());
  for (std::int64_t first = 0; first < x.size(); first += block) {
    const std::span<const float> values(x.data<float>() + first, x.data<float>() + first + block);
    const auto [least, most] = std::ranges::minmax(values);
    const float step = std::max({-least, most, 1e-30F}) / 127;
    std::ranges::transform(values, rounded.data<float>() + first,
                           [&](float value) { return std::round(value / step) * step; });
  }
  return rounded;
}

}  // namespace

Calibration::Calibration(Source& source, const std::vector<Tokens>& texts)
    : source_(source), stages_(cut_into_stages(source.graph())) {
  if (texts.size() < kFewestTexts)
    throw InvalidArgument(
        concat("the calibration has ", texts.size(), " texts, but needs ", kFewestTexts));
  const std::size_t every = std::max(kFewestTexts, texts.size() / kMostHeldOut);
  for (std::size_t i = 0; i < texts.size(); ++i) {
    llm::check_tokens(source.info(), texts[i], 0,
                      std::min(llm::Model::kBatchTokens, source.info().context_length));
    (i % every == every / 2 ? held_out_ : sample_).push_back({texts[i]});
  }
  while (probes_.size() < kProbes) {
    const auto taken =
        sample_.begin() + static_cast<std::ptrdiff_t>(sample_.size() * probes_.size() / kProbes);
    probes_.push_back(*taken);
    probes_.back().tokens.resize(std::min(taken->tokens.size(), kProbeTokens));
    sample_.erase(taken);
  }
}

Calibration::MomentsByInput Calibration::gather(const Stage& stage, bool is_last,
                                                const std::function<void()>& tick) {
  MomentsByInput moments;
  std::vector<ir::ValueId> wanted = is_last ? std::vector<ir::ValueId>() : stage.handed_on;
  for (const Use& use : stage.uses) {
    auto& own = moments[use.input.index];
    if (own) continue;
    own = std::make_shared<Moments>(source_.type_of(use.name).shape[1]);
    if (use.input) wanted.push_back(use.input);
  }
  StageRunner runner(source_, stage, wanted);
  for (Stream& stream : sample_) {
    stream.carried = runner.run(stream);
    for (const auto& [index, own] : moments) {
      if (index == ir::ValueId().index) continue;
      const Tensor& x = stream.carried.at(index);
      own->add(x.reshape({x.shape().rows(), x.shape().columns()}));
      if (is_last && head_inputs_.size() < kProbes) head_inputs_.push_back(after_the_first(x));
      if (std::ranges::count(stage.handed_on, ir::ValueId{index}) == 0) stream.carried.erase(index);
    }
    tick();
  }
  return moments;
}

std::vector<double> Calibration::sweep(std::span<const std::int64_t> groups, Visit visit,
                                       const Progress& progress) {
  /// The probes, once for each matrix that has been replaced.
  std::vector<Streams> damaged;
  std::vector<double> divergences;
  for (std::size_t done = 0; done < stages_.size(); ++done) {
    const Stage& stage = stages_[done];
    const bool is_last = done + 1 == stages_.size();
    const auto tick = [&] {
      if (progress) progress(done, stages_.size());
    };
    MomentsByInput moments = gather(stage, is_last, tick);
    const Streams before = probes_;
    const auto go_on = [&](StageRunner& runner, Streams& streams) {
      tick();
      if (!is_last) return advance(runner, streams);
      divergences.push_back(kl_after(runner, streams, probes_));
    };
    {
      StageRunner runner(source_, stage, stage.handed_on);
      advance(runner, probes_);
      if (!is_last) advance(runner, held_out_);
      for (Streams& streams : damaged) go_on(runner, streams);
    }

    for (auto& [index, own] : moments) {
      const Feedback feedback = own->feedback(groups, ir::ValueId{index} ? 0 : 1);
      for (const Use& use : stage.uses) {
        const Tensor other = use.input.index == index ? visit({use, own, feedback}) : Tensor();
        if (!other.defined()) continue;
        StageRunner runner(source_, stage, stage.handed_on, {{use.name, other}});
        go_on(runner, damaged.emplace_back(before));
      }
      own.reset();
    }
  }
  sample_.clear();
  probes_.clear();
  return divergences;
}

double Calibration::damage_of_byte_inputs(std::int64_t block) {
  const Tensor weights = source_.read(head());
  const ops::QuantizedMatmul product{.shape = weights.shape()};
  llm::Divergence divergence;
  for (const Tensor& x : head_inputs_) {
    divergence.add(compute(product, x, Tensor(), weights),
                   compute(product, rounded_to_bytes(x, block), Tensor(), weights));
  }
  return divergence.kl();
}

llm::Divergence Calibration::compare(const std::filesystem::path& model) {
  clear_cache();
  llm::Session session(llm::Model::load(model, {.registry = &host_registry()}));
  StageRunner head(source_, stages_.back(), stages_.back().handed_on);
  llm::Divergence divergence;
  for (const Stream& stream : held_out_) {
    session.rewind(0);
    divergence.add(head.run(stream).begin()->second, session.feed_all(stream.tokens));
  }
  return divergence;
}

}  // namespace anybit::quantizer
