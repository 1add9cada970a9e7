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
/// Measuring takes its moments from one text in so many.
constexpr std::size_t kMeasuredEvery = 3;
/// Raise it with any change to what is saved in the work folder, or to how that is computed.
constexpr int kWorkRevision = 2;

/// It checks the texts.
Digest key_of(Source& source, const std::vector<Tokens>& texts) {
  if (texts.size() < kFewestTexts)
    throw InvalidArgument(
        concat("the calibration has ", texts.size(), " texts, but needs ", kFewestTexts));
  Digest key = Digest::of(concat(ANYBIT_VERSION, " ", kWorkRevision));
  for (const Tokens& text : texts) {
    llm::check_tokens(source.info(), text, 0,
                      std::min(llm::Model::kBatchTokens, source.info().context_length));
    key = key.then(Digest::of(bytes_of(text)));
  }
  return key.then(source.digest());
}

/// `head` is the last stage, and `originals` have been through theirs.
double kl_after(StageRunner& head, const Streams& streams, const Streams& originals) {
  llm::Divergence divergence;
  for (std::size_t i = 0; i < streams.size(); ++i) {
    divergence.add(after_the_first(originals[i].carried.begin()->second),
                   after_the_first(head.run(streams[i]).begin()->second));
  }
  return divergence.kl();
}

/// With what it hands on unless it is the last, and what its matrices read.
std::vector<ir::ValueId> with_inputs(const Stage& stage, bool is_last) {
  std::vector<ir::ValueId> wanted = is_last ? std::vector<ir::ValueId>() : stage.handed_on;
  for (const Use& use : stage.uses) {
    for (const ir::ValueId value : {use.input, use.experts, use.shares}) {
      if (value && std::ranges::count(wanted, value) == 0) wanted.push_back(value);
    }
  }
  return wanted;
}

void for_each_use(const Stage& stage, const Streams& streams, const Streams& originals,
                  FunctionRef<void(const Use&, Inputs&)> visit) {
  std::optional<Inputs> inputs;
  for (Use use : stage.uses) {
    if (originals.empty()) use.residual = {};
    if (!inputs || !use.input || !inputs->serves(use)) inputs.emplace(use, streams, originals);
    visit(use, *inputs);
  }
}

/// An expert's inputs can be held against the original's only if both models choose alike.
void choose_experts_as(const Streams& originals, const Stage& stage, Streams& streams) {
  for (const Use& use : stage.uses) {
    for (std::size_t i = 0; use.experts && i < streams.size(); ++i) {
      for (const ir::ValueId value : {use.experts, use.shares})
        streams[i].carried.at(value.index) = originals[i].carried.at(value.index);
    }
  }
}

}  // namespace

Tensor after_the_first(const Tensor& rows) {
  const std::int64_t skipped = rows.shape()[0] > 1 ? 1 : 0;
  return rows.slice(skipped, rows.shape()[0] - skipped);
}

Calibration::Calibration(Source& source, const std::vector<Tokens>& texts,
                         const std::filesystem::path& out)
    : source_(source), out_(out), work_(out, key_of(source, texts)) {
  const std::size_t every = std::max(kFewestTexts, texts.size() / kMostHeldOut);
  for (std::size_t i = 0; i < texts.size(); ++i)
    (i % every == every / 2 ? held_out_ : sample_).push_back({texts[i]});
}

std::map<std::string, double> Calibration::measure(Visit visit, const Progress& progress) {
  constexpr const char* kDamages = "damages";
  constexpr const char* kSample = "sample";
  constexpr const char* kOriginal = "probes";
  WorkFolder::Tensors damages = work_.load(kDamages);
  const std::vector<Stage> stages = cut_into_stages(source_, Cut::after_sums);
  // The other sets of streams are the probes, once for each use that has been replaced.
  WorkFolder::Checkpoint at =
      damages.empty() ? work_.resume("measuring") : WorkFolder::Checkpoint{"", stages.size()};
  Streams& sample = at.streams[kSample];
  Streams& probes = at.streams[kOriginal];
  for (std::size_t i = 0; at.stages_done == 0 && i < sample_.size(); i += kMeasuredEvery)
    sample.push_back(sample_[i]);
  while (probes.size() < kProbes) {
    const std::size_t near = sample_.size() * probes.size() / kProbes;
    Tokens& tokens = probes.emplace_back(sample_[near - near % kMeasuredEvery + 1]).tokens;
    tokens.resize(std::min(tokens.size(), kProbeTokens));
  }

  while (at.stages_done < stages.size()) {
    const Stage& stage = stages[at.stages_done];
    const bool is_last = at.stages_done + 1 == stages.size();
    const auto go_on = [&](StageRunner& runner, const std::string& label) {
      progress(at.stages_done, stages.size());
      if (!is_last) return runner.advance(at.streams[label]);
      damages[label] = Tensor::from(
          std::vector{static_cast<float>(kl_after(runner, at.streams[label], probes))});
    };
    const Streams before = probes;
    {
      StageRunner runner(source_, stage, stage.handed_on);
      runner.advance(probes);
      for (const auto& named : at.streams) {
        if (named.first != kSample && named.first != kOriginal) go_on(runner, named.first);
      }
    }
    StageRunner(source_, stage, with_inputs(stage, is_last)).advance(sample);
    for_each_use(stage, sample, {}, [&](const Use& use, Inputs& inputs) {
      const Tensor other = visit(use, inputs);
      if (!other.defined()) return;
      StageRunner runner(source_, stage, stage.handed_on, {{use.name, other}});
      at.streams[use.label()] = before;
      go_on(runner, use.label());
    });
    for (Stream& stream : sample) {
      std::erase_if(stream.carried, [&](const auto& value) {
        return std::ranges::count(stage.handed_on, ir::ValueId{value.first}) == 0;
      });
    }
    ++at.stages_done;
    is_last ? work_.save(kDamages, damages) : work_.offer(at);
  }
  std::map<std::string, double> by_label;
  for (const auto& [label, damage] : damages) by_label[label] = *damage.data<float>();
  return by_label;
}

void Calibration::tune(const std::string& plan, Visit visit, const Progress& progress) {
  const std::vector<Stage> stages = cut_into_stages(source_, Cut::before_products);
  WorkFolder::Checkpoint at = work_.resume("tuning " + plan);
  Streams& streams = at.streams.try_emplace("rounded", sample_).first->second;
  Streams& originals = at.streams.try_emplace("original", sample_).first->second;
  Streams& held_out = at.streams.try_emplace("held out", held_out_).first->second;
  for (;;) {
    const Stage& stage = stages[at.stages_done];
    choose_experts_as(originals, stage, streams);
    std::map<std::string, Tensor> others;
    for_each_use(stage, streams, originals, [&](const Use& use, Inputs& inputs) {
      progress(at.stages_done, stages.size());
      // A tied table waits for the inputs that it has as the head.
      if (!use.input && use.name == stages.back().uses.back().name) return;
      if (const Tensor other = visit(use, inputs); other.defined()) others[use.name] = other;
    });
    if (++at.stages_done == stages.size()) break;
    StageRunner(source_, stage, stage.handed_on, std::exchange(others, {})).advance(streams);
    StageRunner original(source_, stage, stage.handed_on);
    original.advance(originals);
    original.advance(held_out);
    if (stage.has_sum) work_.offer(at);
  }
  held_out_ = held_out;
}

llm::Divergence Calibration::compare() {
  clear_cache();
  llm::Session session(
      llm::Model::load(out_, {.registry = &host_registry(), .own_draft_head = false}));
  const Stage last = cut_into_stages(source_, Cut::before_products).back();
  StageRunner head(source_, last, last.handed_on);
  llm::Divergence divergence;
  for (const Stream& stream : held_out_) {
    session.rewind(0);
    divergence.add(head.run(stream).begin()->second, session.feed_all(stream.tokens));
  }
  return divergence;
}

llm::QuantizeReport Calibration::finish(FunctionRef<std::size_t()> job) {
  std::size_t bytes = 0;
  try {
    bytes = job();
  } catch (const FormatError&) {
    work_.discard();
    throw;
  }
  work_.discard();
  return {bytes, source_.weight_count(), compare()};
}

}  // namespace anybit::quantizer
