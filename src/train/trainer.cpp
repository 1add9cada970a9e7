#include <algorithm>
#include <cmath>
#include <random>

#include "anybit/backends/platform.hpp"
#include "anybit/core/parallel.hpp"
#include "anybit/optimizer.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/batch.hpp"
#include "llm/logits.hpp"
#include "train/graph.hpp"

namespace anybit {
namespace {

/// What the graph is told of a pass.
struct Targets {
  std::vector<llm::SequenceState> states;
  std::vector<llm::Piece> pieces;
  /// For each token with a weight: the row that predicts it among the wanted ones, and those two.
  std::vector<std::int32_t> rows;
  std::vector<std::int64_t> labels;
  std::vector<float> weights;

  Targets(llm::StatePool& pool, std::span<const TrainingExample> examples) {
    if (std::ssize(examples) > llm::Model::kBatchSequences)
      throw InvalidArgument(
          concat("a pass takes at most ", llm::Model::kBatchSequences, " examples"));
    states.reserve(examples.size());  // The pieces point into it.
    std::int64_t all = 0;
    for (std::size_t wanted = 0; const auto& [tokens, own] : examples) {
      llm::check_tokens(pool.info, tokens, 0, pool.info.context_length);
      all += std::ssize(tokens);
      if (all > pool.info.batch_tokens)
        throw InvalidArgument(
            concat("the examples have more tokens than the length, ", pool.info.batch_tokens));
      if (own.size() != tokens.size() || own.front() != 0 ||
          !std::ranges::all_of(own, [](float weight) { return std::isfinite(weight); }))
        throw InvalidArgument(
            "an example needs a finite weight for each token, and 0 for the first");
      std::size_t first = 0, last = 0;
      for (std::size_t i = 1; i < tokens.size(); ++i) {
        if (own[i] == 0) continue;
        first = first == 0 ? i : first;
        last = i;
        rows.push_back(static_cast<std::int32_t>(wanted + i - first));
        labels.push_back(tokens[i]);
        weights.push_back(own[i]);
      }
      if (first == 0) continue;
      pieces.push_back(
          {&states.emplace_back(pool), std::span(tokens).first(last), last + 1 - first});
      wanted += pieces.back().wanted;
    }
  }
};

/// As PEFT draws a matrix A: evenly within ±1 / √inputs.
void draw(const Tensor& a, std::mt19937_64& random) {
  const double bound = 1 / std::sqrt(static_cast<double>(a.shape().columns()));
  for (float& element : a.span<float>())
    element = static_cast<float>((static_cast<double>(random() >> 11) * 0x1p-52 - 1) * bound);
}

}  // namespace

struct Trainer::Parts {
  Registry registry;
  std::unique_ptr<train::TrainingGraph> graph;
  std::shared_ptr<const llm::Model> model;
  llm::StatePool pool{*model, llm::Model::kBatchSequences};
  llm::BatchRunner runner{*model, pool, llm::Model::kBatchSequences};
  /// All chunks share it.
  Tensor logits = Tensor::empty(DType::f32, {graph->chunk_rows, model->info().vocab_size});
  Tensor parameters;
  OptimizerState optimizer;
  Info info;

  /// The matrices within a vector that is laid out as the parameters are.
  std::vector<Tensor> matrices_in(const Tensor& all) const {
    std::vector<Tensor> views;
    for (std::int64_t first = 0; const auto& matrix : graph->matrices) {
      views.push_back(all.slice(first, matrix.shape.size()).reshape(matrix.shape));
      first += matrix.shape.size();
    }
    return views;
  }

  io::LoraMatrices by_module() const {
    const std::vector<Tensor> views = matrices_in(parameters);
    io::LoraMatrices all;
    for (std::size_t i = 0; i < views.size(); i += 2)
      all[graph->matrices[i].module] = {views[i], views[i + 1]};
    return all;
  }
};

Trainer::Trainer(const std::filesystem::path& path, llm::ModelOptions model,
                 const TrainerOptions& options) {
  if (options.rank < 1 || options.rank > 1024 ||
      !(options.alpha > 0 && std::isfinite(options.alpha)))
    throw InvalidArgument("the rank must be from 1 to 1024, and alpha a positive number");
  const std::filesystem::path start = std::exchange(model.adapter, {});
  model.adapters.clear();
  const Registry registry = model.registry != nullptr ? *model.registry : host_registry();
  model.registry = &registry;
  model.batch_tokens = options.length;
  model.own_draft_head = false;
  model.draft_head.clear();
  std::unique_ptr<train::TrainingGraph> graph;
  const auto build = [&](llm::ModelBuilder& b) {
    if (b.weights().only_lists()) return llm::build_architecture(b);
    graph = std::make_unique<train::TrainingGraph>(b, options, start);
  };
  std::shared_ptr<const llm::Model> loaded = llm::load_with(build, path, model);
  parts_.reset(new Parts{registry, std::move(graph), std::move(loaded)});

  Parts& p = *parts_;
  std::int64_t count = 0;
  for (const auto& matrix : p.graph->matrices) count += matrix.shape.size();
  p.parameters = Tensor::zeros(DType::f32, {count});
  p.optimizer = make_optimizer_state(Optimizer::adam, {count}, 8);
  std::mt19937_64 random(options.seed);
  for (std::size_t i = 0; const Tensor& view : p.matrices_in(p.parameters)) {
    auto& matrix = p.graph->matrices[i];
    const bool is_a = i++ % 2 == 0;
    if (is_a) p.info.modules.push_back(matrix.module);
    if (const Tensor given = std::exchange(matrix.start, {}); given.defined()) {
      copy(registry.run(ops::Cast{DType::f32}, {&given, 1})[0], view);
    } else if (is_a) {
      draw(view, random);
    }
    p.runner.bind(matrix.input, view);
  }

  const llm::ModelInfo& about = p.model->info();
  p.info.rank = p.graph->rank;
  p.info.alpha = p.graph->alpha;
  p.info.recomputes = p.graph->recomputes;
  p.info.key = about.identity;
  p.info.bytes = about.weight_bytes + p.model->plan()->arena_bytes() + p.logits.bytes() +
                 about.state_bytes_per_token() * static_cast<std::size_t>(options.length) +
                 p.parameters.bytes();
  for (const Tensor& part : state()) p.info.bytes += part.bytes();
}

Trainer::~Trainer() = default;

const Trainer::Info& Trainer::info() const { return parts_->info; }

std::vector<double> Trainer::run(std::span<const TrainingExample> examples, const Tensor& gradient,
                                 const Progress& progress) {
  Parts& p = *parts_;
  const Targets targets(p.pool, examples);
  const Tensor into = gradient.defined() ? gradient : Tensor::empty(p.parameters.type());
  if (into.type() != p.parameters.type())
    throw InvalidArgument(
        concat("the gradient is ", into.type(), ", but must be ", p.parameters.type()));

  const std::int64_t count = std::ssize(targets.rows);
  const std::array all{Tensor::from(targets.rows), Tensor::from(targets.labels),
                       Tensor::from(targets.weights, {count, 1})};
  std::vector<Tensor> results;
  for (std::int64_t first = 0; const std::size_t input : p.graph->chunks) {
    const std::int64_t rows = std::min(p.graph->chunk_rows, count - first);
    for (std::size_t i = 0; i < all.size(); ++i)
      p.runner.bind(input + i, all[i].slice(first, rows));
    results.push_back(p.logits.slice(0, rows));
    first += rows;
  }
  for (std::size_t i = 0; const Tensor& view : p.matrices_in(into)) {
    const bool has_gradient = p.graph->matrices[i++].has_gradient;
    if (has_gradient) results.push_back(view);
    if (gradient.defined() && (!has_gradient || count == 0))
      std::ranges::fill(view.span<float>(), 0.0F);
  }

  std::vector<double> scores(targets.rows.size());
  if (count == 0) return scores;
  std::size_t written = 0;
  p.runner.executor().watch([&](std::size_t output) {
    if (progress) progress(++written, results.size());
    if (output >= p.graph->chunks.size()) return true;
    const Tensor& logits = results[output];
    const auto first = static_cast<std::int64_t>(output) * p.graph->chunk_rows;
    parallel_for(logits.shape()[0], 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) {
        const auto label = static_cast<std::int32_t>(targets.labels.data()[first + row]);
        scores.data()[first + row] =
            llm::score_token(logits.slice(row, 1).span<float>(), label, 0).logprob;
      }
    });
    return gradient.defined() || first + logits.shape()[0] < count;
  });
  p.runner.run(targets.pieces, results);
  return scores;
}

double Trainer::update(const Tensor& gradient, const Update& how) {
  const Registry& registry = parts_->registry;
  const double norm =
      std::sqrt(*registry.run(ops::Matmul{}, std::array{gradient, gradient})[0].data<float>());
  if (!std::isfinite(norm)) return norm;
  const ops::OptimizerStep op{
      .step = how.step,
      .lr = how.learning_rate,
      .weight_decay = how.weight_decay,
      .gnorm_scale = how.most_norm > 0 && norm > how.most_norm ? how.most_norm / norm : 1};
  const OptimizerState& s = parts_->optimizer;
  registry.run(op, std::array{gradient, parts_->parameters, s.state1, s.state2, s.absmax1,
                              s.absmax2, s.code1, s.code2});
  return norm;
}

std::vector<Tensor> Trainer::state() const {
  const OptimizerState& s = parts_->optimizer;
  return {parts_->parameters, s.state1, s.state2, s.absmax1, s.absmax2};
}

void Trainer::write_safetensors(const std::filesystem::path& file) const {
  io::write_peft_tensors(file, parts_->by_module());
}

void Trainer::write_gguf(const std::filesystem::path& file) const {
  io::write_gguf_adapter(file, parts_->graph->config, parts_->by_module(), info().alpha);
}

void Trainer::check_gguf() const { io::gguf_name_for_adapter(parts_->graph->config); }

}  // namespace anybit
