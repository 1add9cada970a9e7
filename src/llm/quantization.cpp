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
constexpr std::array kRows{Row{Quantization::nf4, "nf4", Quant4::nf4},
                           Row{Quantization::fp4, "fp4", Quant4::fp4},
                           Row{Quantization::int8, "int8"}, Row{Quantization::none, "none"}};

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

io::LayerFormat layer_format(Quantization quantization, bool double_quant) {
  const Row& row = row_of(quantization);
  if (double_quant && !row.type)
    throw InvalidArgument(concat("double quantization is for 4 bits, not ", row.name));
  return {row.type, double_quant};
}

Quantization quantization_of(std::optional<Quant4> type) {
  const auto* found = std::ranges::find(kRows, type, &Row::type);
  return kRows.at(static_cast<std::size_t>(found - kRows.begin())).quantization;
}

}  // namespace anybit::llm
