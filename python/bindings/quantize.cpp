// Writing quantized models, and comparing models. The text around them is anybit/quantizing/.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "llm.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

/// With `gguf`, the bits and the metadata of such a file. With `only_check`, nothing is written.
llm::QuantizeReport quantize_model(const Path& folder, const Path& out, nb::handle quant,
                                   bool double_quant, nb::handle progress,
                                   std::vector<Tokens> calibration,
                                   const std::optional<Path>& adapter,
                                   const std::optional<std::pair<double, std::string>>& gguf,
                                   bool only_check) {
  const llm::QuantizeOptions options{
      llm::parse_quantization(expect<std::string>(quant, "quant", "a name")),
      double_quant,
      progress_to(progress),
      only_check ? llm::Note() : warn,
      std::move(calibration),
      adapter.value_or("")};
  const llm::GgufOptions as_gguf =
      gguf ? llm::GgufOptions{gguf->first, gguf->second} : llm::GgufOptions();
  const nb::gil_scoped_release released;
  if (!only_check)
    return gguf ? llm::quantize_to_gguf(folder, out, options, as_gguf)
                : llm::quantize_checkpoint(folder, out, options);
  llm::check_quantize(folder, out, options, gguf ? &as_gguf : nullptr);
  return {};
}

/// `Session::score` from the start of both models, which also adds their predictions' divergence.
std::vector<double> score_against(llm::Divergence& divergence, const ModelHandle& base,
                                  const ModelHandle& other, const Tokens& tokens,
                                  nb::handle progress) {
  const nb::gil_scoped_release released;
  llm::Session original(base.model);
  return llm::Session(other.model).score(tokens, progress_to(progress), [&](const Tensor& logits) {
    const auto fed = std::span(tokens).subspan(original.tokens().size(),
                                               static_cast<std::size_t>(logits.shape()[0]));
    divergence.add(original.feed_all(fed), logits);
  });
}

}  // namespace

void bind_quantize(nb::module_& module) {
  nb::class_<llm::Divergence>(module, "Divergence")
      .def(nb::init<>())
      .def_ro("tokens", &llm::Divergence::tokens)
      .def_prop_ro("kl", &llm::Divergence::kl)
      .def_prop_ro("top1", &llm::Divergence::top1)
      .def("score", score_against, "base"_a, "other"_a, "tokens"_a, "progress"_a.none());
  nb::class_<llm::QuantizeReport>(module, "QuantizeReport")
      .def_ro("bytes", &llm::QuantizeReport::bytes)
      .def_ro("weights", &llm::QuantizeReport::weights)
      .def_ro("divergence", &llm::QuantizeReport::divergence);
  module.def("work_folder_for", llm::work_folder_for, "out"_a);
  module.def("quantize_checkpoint", quantize_model, "folder"_a, "out"_a, "quant"_a.none(),
             "double_quant"_a, "progress"_a = nb::none(), "calibration"_a = nb::list(),
             "adapter"_a = nb::none(), "gguf"_a = nb::none(), "only_check"_a = false);
}

}  // namespace anybit::python
