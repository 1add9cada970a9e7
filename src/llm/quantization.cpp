#include "llm/quantization.hpp"

#include "core/text.hpp"

namespace anybit::llm {
namespace {

struct Row {
  Quantization quantization;
  std::string_view name;
  std::optional<Quant4> type;
};

/// In the order in which messages list them.
constexpr std::array kRows{Row{Quantization::automatic, "auto"},
                           Row{Quantization::nf4, "nf4", Quant4::nf4},
                           Row{Quantization::fp4, "fp4", Quant4::fp4},
                           Row{Quantization::int5, "int5"},
                           Row{Quantization::int8, "int8"},
                           Row{Quantization::none, "none"}};

const Row& row_of(Quantization quantization) {
  return kRows.at(static_cast<std::size_t>(
      std::ranges::find(kRows, quantization, &Row::quantization) - kRows.begin()));
}

}  // namespace

std::string_view to_string(Quantization quantization) { return row_of(quantization).name; }

Quantization parse_quantization(std::string_view name) {
  std::array<Quantization, kRows.size()> all{};
  std::ranges::transform(kRows, all.begin(), &Row::quantization);
  return parse_choice<Quantization>("quant", name, all);
}

Quantization choose_quantization(const ModelOptions& options, const ModelInfo& survey) {
  constexpr std::size_t kLargeModel = 3'000'000'000;
  if (options.quantization != Quantization::automatic) return options.quantization;
  // An embedding is the model's state, which even 8 bits would change too much.
  if (survey.task != Task::generation) return Quantization::none;
  // QLoRA trains an adapter on NF4 weights, and it makes up for their errors.
  if (!options.adapter.empty() || !options.adapters.empty() || options.double_quant)
    return Quantization::nf4;
  std::size_t weights = 0;
  for (const auto& [format, bytes] : survey.formats) weights += bytes / sizeof(float);
  return weights < kLargeModel ? Quantization::int8 : Quantization::int5;
}

io::LayerFormat layer_format(Quantization quantization, bool double_quant) {
  const Row& row = row_of(quantization);
  if (double_quant && !row.type)
    throw InvalidArgument(concat("double quantization is for 4 bits, not ", row.name));
  return {row.type, double_quant};
}

}  // namespace anybit::llm
