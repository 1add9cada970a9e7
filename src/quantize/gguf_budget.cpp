// Each matrix is rounded to 4 bits, and the KL divergence that this alone causes is measured. In
// another type, that is taken to grow as the loss of a few of its rows does. The bytes then go
// where they take most off the sum.
#include "quantize/gguf_budget.hpp"

#include <algorithm>
#include <cmath>

#include "anybit/core/parallel.hpp"

namespace anybit::quantizer {
namespace {

/// The types that are written, by size, with their `Choice::file_type`. Q4_0 and Q4_1 are left out:
/// others of their sizes are always better.
// clang-format off
constexpr auto kFileTypes = std::to_array<std::pair<std::string_view, int>>({
    {"IQ2_XXS", 19}, {"IQ2_XS", 20}, {"IQ2_S", 28}, {"Q2_K", 10}, {"IQ3_XXS", 23}, {"IQ3_S", 26}, {"Q3_K", 12},
    {"IQ4_XS", 30}, {"IQ4_NL", 25}, {"Q4_K", 15}, {"Q5_0", 8}, {"Q5_K", 17}, {"Q5_1", 9}, {"Q6_K", 18}, {"Q8_0", 7},
    {"F16", 1}});
// clang-format on
constexpr int kMxfp4FileType = 38;

constexpr Encoding kTrial{.format = {Family::affine, 4, 32, {}, 1, {}, OffsetStorage::middle},
                          .is_rough = true};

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

/// llama.cpp rounds a product's inputs to 8 bits, in blocks as long as the type's. The head's have
/// outliers, so in blocks of 256 that can do more harm than its weights do.
double damage_of_byte_inputs(const Tensor& head, const Inputs& inputs, std::int64_t block) {
  const ops::QuantizedMatmul product{.shape = head.shape()};
  llm::Divergence divergence;
  for (std::size_t text = 0; block > 1 && text < 2; ++text) {
    const Tensor x = after_the_first(inputs.of_text(text));
    divergence.add(compute(product, x, Tensor(), head),
                   compute(product, rounded_to_bytes(x, block), Tensor(), head));
  }
  return block > 1 ? divergence.kl() : 0;
}

/// For each choice, its loss over that of the trial, on a few rows.
std::vector<float> relative_losses(const Tensor& rows, const Feedback& feedback,
                                   std::span<const GgufBudget::Choice> choices) {
  std::vector<std::int32_t> picked(kLanes);
  for (std::size_t i = 0; i < picked.size(); ++i)
    picked[i] = static_cast<std::int32_t>((i * 0x9E3779B1U >> 8) %
                                          static_cast<std::size_t>(rows.shape()[0]));
  const Tensor some = compute(ops::Embedding{}, rows, Tensor::from(picked));
  const auto loss_in = [&](const Encoding& encoding) {
    return round_matrix(some, feedback, encoding, [](const Rounded&) {});
  };
  const double usual = std::max(loss_in(kTrial), 1e-30);
  std::vector<float> losses(choices.size());
  parallel_for(std::ssize(choices) - 1, 1, [&](std::int64_t begin, std::int64_t end) {
    for (auto i = static_cast<std::size_t>(begin); i < static_cast<std::size_t>(end); ++i)
      losses[i] = static_cast<float>(loss_in(encoding_of(*choices[i].entry.type)) / usual);
  });
  return losses;
}

}  // namespace

Encoding encoding_of(const io::GgufType& type) {
  return {type.format, type.floats, type.grid, type.even_signs};
}

GgufBudget::GgufBudget(Source& source, const GgufLayout& layout, const llm::GgufOptions& options)
    : source_(source), layout_(layout), options_(options) {
  for (const Stage& stage : cut_into_stages(source, Cut::after_sums))
    std::ranges::copy(stage.uses, std::back_inserter(uses_));
  for (const Use& use : uses_) {
    const Shape& shape = layout.entries().at(layout.place_of(use.name).name).shape;
    std::vector<Choice>& choices = (matrices_[use.name] = {}).choices;
    for (const auto& [name, number] : kFileTypes) {
      if (shape.columns() % io::gguf_type(name).weights == 0)
        choices.push_back({{&io::gguf_type(name), shape}, number});
    }
    if (source.in_mxfp4(use.name)) choices = {{{&io::gguf_type("MXFP4"), shape}, kMxfp4FileType}};
  }
  const auto weights = static_cast<double>(source.weight_count());
  const double least = 8 * static_cast<double>(bytes()) / weights;
  if (!(options.bits >= least && options.bits <= 1000)) {
    throw InvalidArgument(concat("bits is ", options.bits,
                                 ", but this model's smallest file takes ",
                                 std::ceil(100 * least) / 100, " for each weight"));
  }
  budget_ = static_cast<std::size_t>(options.bits * weights / 8);
}

io::GgufWriter::Entries GgufBudget::entries() const {
  io::GgufWriter::Entries all = layout_.entries();
  for (const auto& [name, matrix] : matrices_) all[layout_.place_of(name).name] = matrix.entry();
  return all;
}

std::vector<std::string> GgufBudget::metadata() const {
  std::map<int, std::int64_t> weights;
  for (const auto& [name, matrix] : matrices_)
    weights[matrix.choices[matrix.chosen].file_type] += matrix.entry().shape.size();
  const int most =
      std::ranges::max_element(weights, {}, &decltype(weights)::value_type::second)->first;
  return {options_.metadata, layout_.keys().metadata,
          concat(R"({"general.file_type": )", most, "}")};
}

std::size_t GgufBudget::bytes() const {
  const io::GgufWriter::Entries all = entries();
  std::size_t sum = io::GgufWriter::header(metadata(), all).size();
  for (const auto& named : all) sum += named.second.bytes();
  return sum;
}

Tensor GgufBudget::try_out(const Use& use, Inputs& inputs, const WorkFolder& work) {
  const std::vector<Choice>& choices = matrices_.at(use.name).choices;
  if (choices.size() == 1) return {};
  const Tensor weights = source_.read(use.name);
  std::vector<float> losses;
  const Ordering for_any_type{{8, 16, 32, kTwoLevelSpan}, layout_.place_of(use.name).inputs};
  const auto [rounded, loss] = inputs.round(
      weights, {kTrial, for_any_type}, [](const Rounded&) {},
      [&](const Tensor& rows, const Feedback& feedback) {
        losses = relative_losses(rows, feedback, choices);
      });

  std::vector<float> of_inputs(choices.size());
  std::map<std::int64_t, double> by_block;
  for (std::size_t i = 0; use.label() == uses_.back().label() && i < choices.size(); ++i) {
    const std::int64_t block = choices[i].entry.type->weights;
    if (!by_block.contains(block)) by_block[block] = damage_of_byte_inputs(weights, inputs, block);
    of_inputs[i] = static_cast<float>(by_block[block]);
  }
  work.save("trial of " + use.label(),
            {{"loss", Tensor::from(std::vector{static_cast<float>(loss)})},
             {"relative losses", Tensor::from(losses)},
             {"damages of inputs", Tensor::from(of_inputs)}});
  return rounded;
}

void GgufBudget::choose(Calibration& calibration, const Progress& progress) {
  const WorkFolder& work = calibration.work();
  const std::map<std::string, double> damages = calibration.measure(
      [&](const Use& use, Inputs& inputs) { return try_out(use, inputs, work); }, progress);
  std::map<std::string, double> per_loss_of_lookups;
  for (const Use& use : uses_) {
    if (!damages.contains(use.label())) continue;
    Matrix& matrix = matrices_.at(use.name);
    const auto trial = [&](const char* name) {
      return work.tensor("trial of " + use.label(), name);
    };
    const Tensor losses = trial("relative losses");
    const Tensor of_inputs = trial("damages of inputs");
    const double damage = std::max(damages.at(use.label()), 1e-7);  // Less cannot be measured.
    for (std::size_t i = 0; i < matrix.choices.size(); ++i) {
      matrix.choices[i].damage += damage * losses.data<float>()[i] + of_inputs.data<float>()[i];
    }
    const double per_loss = damage / std::max(*trial("loss").data<float>(), 1e-30F);
    if (use.input) matrix.extra = per_loss_of_lookups[use.name] / per_loss;
    per_loss_of_lookups[use.name] = per_loss;
  }
  spend();
}

void GgufBudget::spend() {
  for (std::size_t left = budget_ - bytes();;) {
    Matrix* best = nullptr;
    std::size_t best_choice = 0;
    double best_gain = 0;
    for (auto& [name, matrix] : matrices_) {
      for (std::size_t i = matrix.chosen + 1; i < matrix.choices.size(); ++i) {
        const std::size_t more = matrix.choices[i].entry.bytes() - matrix.entry().bytes();
        const double gain = (matrix.choices[matrix.chosen].damage - matrix.choices[i].damage) /
                            static_cast<double>(more + 1);
        if (more <= left && gain > best_gain)
          std::tie(best, best_choice, best_gain) = std::tuple(&matrix, i, gain);
      }
    }
    if (best == nullptr) return;
    left -= best->choices[best_choice].entry.bytes() - best->entry().bytes();
    best->chosen = best_choice;
  }
}

}  // namespace anybit::quantizer
