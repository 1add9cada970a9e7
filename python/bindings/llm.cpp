// Models and sessions, on token ids. The text around them is anybit/llm/model.py.
#include "llm.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "arrays.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

Tokens expect_tokens(nb::handle tokens) {
  return expect<Tokens>(tokens, "tokens", "a list of token ids");
}

llm::ModelOptions model_options(nb::handle quant, nb::handle precision,
                                const std::optional<std::filesystem::path>& adapter,
                                bool double_quant, nb::handle kv_bits,
                                const std::map<std::string, std::filesystem::path>& adapters,
                                bool long_context, nb::handle batch_tokens,
                                const std::optional<std::filesystem::path>& draft_head,
                                bool own_draft_head,
                                const std::optional<std::filesystem::path>& head_beside,
                                const std::optional<std::filesystem::path>& mmproj) {
  llm::ModelOptions options{
      .adapter = adapter.value_or(""),
      .double_quant = double_quant,
      .note = warn,
      .kv_bits = kv_bits.is_none() ? 0 : expect<int>(kv_bits, "kv_bits", "8 or None"),
      .adapters = adapters,
      .long_context = long_context,
      .draft_head = draft_head.value_or(""),
      .own_draft_head = own_draft_head,
      .head_beside = head_beside.value_or(""),
      .mmproj = mmproj.value_or("")};
  if (!batch_tokens.is_none())
    options.batch_tokens = expect<std::int64_t>(batch_tokens, "batch_tokens", "a whole number");
  if (!quant.is_none())
    options.quantization = llm::parse_quantization(expect<std::string>(quant, "quant", "a name"));
  if (!precision.is_none())
    options.precision = parse_precision(expect<std::string>(precision, "precision", "a name"));
  return options;
}

ModelHandle load_model(const std::filesystem::path& folder, llm::ModelOptions options,
                       nb::handle backend, nb::handle progress) {
  const Registry registry = backend.is_none()
                                ? default_registry()
                                : registry_for(expect<std::string>(backend, "backend", "a name"));
  options.registry = &registry;
  options.progress = progress_to(progress);
  const nb::gil_scoped_release released;
  return {llm::Model::load(folder, options)};
}

std::string_view task_of(const llm::ModelInfo& info) {
  return info.tower.is_for_speech() ? "transcription" : to_string(info.task);
}

nb::dict describe_model(const std::filesystem::path& path, const llm::ModelOptions& options) {
  const llm::ModelInfo info = llm::describe_model(path, options);
  nb::dict formats;
  for (const auto& [name, bytes] : info.formats) formats[name.c_str()] = bytes;
  nb::dict result;
  result["architecture"] = info.architecture;
  result["task"] = task_of(info);
  result["takes_pictures"] = info.tower.patch != 0;
  result["layers"] = info.layers;
  result["draft_head"] = info.draft_head;
  result["has_experts"] = info.has_experts;
  result["vocab_size"] = info.vocab_size;
  result["context_length"] = info.context_length;
  result["formats"] = formats;
  result["quant"] = info.quantization;
  result["already_quantized"] = info.already_quantized;
  result["weight_bytes"] = info.weight_bytes;
  result["tower_bytes"] = info.tower.weight_bytes;
  result["state_bytes_per_token"] = info.state_bytes_per_token();
  result["fixed_state_bytes"] = info.fixed_state_bytes();
  return result;
}

/// `seconds` is empty, or has an item for each text.
nb::object embed(const ModelHandle& handle, nb::handle given,
                 const std::vector<std::size_t>& seconds, std::string_view pooling, bool normalize,
                 std::size_t skip, std::int64_t dimensions, nb::handle progress) {
  std::vector<llm::Text> texts;
  for (const nb::handle tokens : given)
    texts.push_back({expect_tokens(tokens), seconds.empty() ? SIZE_MAX : seconds.at(texts.size())});
  const llm::EmbedOptions options{llm::parse_pooling(pooling), normalize, skip, dimensions,
                                  progress_to(progress)};
  const Tensor vectors = [&] {
    const nb::gil_scoped_release released;
    return llm::embed(*handle.model, texts, options);
  }();
  return to_numpy(vectors);
}

/// The one with the most steps first.
std::vector<std::string> runtimes(const ModelHandle& handle) {
  std::map<std::string, int> steps;
  for (const Plan::Step& step : handle.model->plan()->steps()) ++steps[step.backend->runtime()];
  std::vector<std::string> used;
  used.reserve(steps.size());
  for (const auto& entry : steps) used.push_back(entry.first);
  std::sort(used.begin(), used.end(),
            [&](const auto& a, const auto& b) { return steps[a] > steps[b]; });
  return used;
}

nb::list placements(const ModelHandle& handle) {
  nb::list result;
  for (const Plan::Placement& placement : handle.model->plan()->placements()) {
    nb::list declined;
    for (const std::string& reason : placement.declined) declined.append(to_text(reason));
    nb::dict entry;
    entry["op"] = placement.op;
    entry["nodes"] = placement.nodes;
    entry["backend"] = placement.backend;
    entry["folded"] = placement.folded;
    entry["declined"] = declined;
    entry["stands_for"] = placement.stands_for;
    result.append(entry);
  }
  return result;
}

void bind_tower(nb::module_& module) {
  using Tower = llm::TowerInfo;
  nb::class_<Tower>(module, "Tower")
      .def_ro("kind", &Tower::kind)
      .def_prop_ro("fault", [](const Tower& self) { return to_text(self.fault); })
      .def_ro("patch", &Tower::patch)
      .def_ro("merge", &Tower::merge)
      .def_ro("most_patches", &Tower::most_patches)
      .def_ro("side", &Tower::side)
      .def_ro("recording_rows", &Tower::recording_rows)
      .def_ro("most_samples", &Tower::most_samples)
      .def("digest", [](const Tower& self) { return self.digest().hex(); }, ReleaseGil());
}

void bind_model(nb::module_& module) {
  using Self = const ModelHandle&;
  nb::class_<ModelHandle>(module, "Model")
      .def_prop_ro("architecture", [](Self self) { return self.info().architecture; })
      .def_prop_ro("quant", [](Self self) { return self.info().quantization; })
      .def_prop_ro("precision", [](Self self) { return to_string(self.info().precision); })
      .def_prop_ro("vocab_size", [](Self self) { return self.info().vocab_size; })
      .def_prop_ro("context_length", [](Self self) { return self.info().context_length; })
      .def_prop_ro("end_tokens", [](Self self) { return self.info().end_tokens; })
      .def_prop_ro("identity", [](Self self) { return self.info().identity.hex(); })
      .def_prop_ro("cache_key", [](Self self) { return self.info().cache_key.digest.hex(); })
      .def_prop_ro("already_quantized", [](Self self) { return self.info().already_quantized; })
      .def_prop_ro("weights_per_token", [](Self self) { return self.info().weights_per_token; })
      .def_prop_ro("draft_head", [](Self self) { return self.info().draft_head; })
      .def_prop_ro("task", [](Self self) { return task_of(self.info()); })
      .def_prop_ro("tower", [](Self self) { return self.info().tower; })
      .def_prop_ro("output_size", [](Self self) { return self.info().output_size; })
      .def("embed", embed, "texts"_a, "seconds"_a, "pooling"_a, "normalize"_a, "skip"_a,
           "dimensions"_a, "progress"_a.none())
      .def("check_files", [](Self self) { self.info().check_files(); })
      .def("owns",
           [](Self self, const SessionHandle& other) {
             return &other.session.model() == self.model.get();
           })
      .def_prop_ro("runtimes", runtimes)
      .def_prop_ro("placements", placements);
  nb::class_<llm::ModelOptions>(module, "ModelOptions", "How a model is to be loaded.")
      .def(nb::new_(&model_options), "quant"_a.none(), "precision"_a.none(), "adapter"_a.none(),
           "double_quant"_a, "kv_bits"_a.none(), "adapters"_a = nb::dict(),
           "long_context"_a = false, "batch_tokens"_a = nb::none(), "draft_head"_a = nb::none(),
           "own_draft_head"_a = true, "head_beside"_a = nb::none(), "mmproj"_a = nb::none());
  module.def("load_model", load_model, "folder"_a, "options"_a, "backend"_a.none(),
             "progress"_a.none());
  module.def("describe_model", describe_model, "path"_a, "options"_a);
  module.def("gguf_metadata", llm::gguf_metadata, "file"_a, "long_lists"_a);
  module.def("has_whole_gguf_header", llm::has_whole_gguf_header, "file"_a);
  module.def("ranges_that_are_checked", llm::ranges_that_are_checked, "file"_a, "is_gguf"_a);
  module.def("check_config", llm::check_config, "folder"_a);
  module.def("is_draft_head", llm::is_draft_head, "path"_a);
  module.def("check_adapter_config", llm::check_adapter_config, "folder"_a);
  module.def("supported_architectures", llm::supported_architectures);
}

void bind_session(nb::module_& module) {
  using llm::Session;
  nb::class_<SessionHandle>(module, "Session",
                            "One sequence of token ids, with its KV cache; see `Model.session`.")
      .def(nb::init<const ModelHandle&, const std::string&>(), "model"_a, "adapter"_a = "")
      .def_prop_ro("adapter",
                   [](const SessionHandle& self) {
                     const std::string& name = self.session.adapter();
                     return name.empty() ? std::nullopt : std::optional(name);
                   })
      .def_prop_ro(
          "tokens",
          [](SessionHandle& self) { return self.with_lock([](Session& s) { return s.tokens(); }); })
      .def(
          "feed",
          [](SessionHandle& self, nb::handle given) {
            const Tokens tokens = expect_tokens(given);
            return to_numpy(self.change(
                [&](Session& s) { return s.feed(tokens, progress_to(Py_None)).clone(); }));
          },
          "tokens"_a.none(), "Append tokens and return the logits after the last.")
      .def(
          "feed_all",
          [](SessionHandle& self, nb::handle given) {
            const Tokens tokens = expect_tokens(given);
            return to_numpy(self.change([&](Session& s) { return s.feed_all(tokens); }));
          },
          "tokens"_a.none(), "Append tokens and return the logits after each.")
      .def(
          "score",
          [](SessionHandle& self, nb::handle given, nb::handle progress) {
            const Tokens tokens = expect_tokens(given);
            return self.change([&](Session& s) { return s.score(tokens, progress_to(progress)); });
          },
          "tokens"_a.none(), "progress"_a = nb::none(),
          "Append tokens and return the log probability of each but the first.")
      .def(
          "rewind",
          [](SessionHandle& self, nb::handle given) {
            self.change([length = expect_count(given, "length")](Session& s) { s.rewind(length); });
          },
          "length"_a.none(), "Forget all but the first `length` tokens.")
      .def(
          "save",
          [](SessionHandle& self, nb::handle file) {
            self.with_lock([path = expect_path(file, "file")](Session& s) { s.save(path); });
          },
          "file"_a.none(), "Write the session to a file, for `Model.resume`.");
  module.def(
      "resume_session",
      [](const ModelHandle& model, const std::filesystem::path& file) {
        return new SessionHandle(Session::resume(model.model, file, progress_to(Py_None)));
      },
      "model"_a, "file"_a, ReleaseGil(), nb::rv_policy::take_ownership);
}

}  // namespace

void bind_llm(nb::module_& module) {
  bind_tower(module);
  bind_model(module);
  bind_session(module);
}

}  // namespace anybit::python
