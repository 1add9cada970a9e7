// Training, on token ids. The text around it is anybit/training/.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "llm.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

Trainer* make_trainer(const std::filesystem::path& folder, llm::ModelOptions model,
                      std::int64_t rank, double alpha, std::int64_t length, std::uint64_t seed,
                      std::optional<bool> recompute, nb::handle progress) {
  model.progress = progress_to(progress);
  model.note = nullptr;  // The model has been loaded once already.
  const nb::gil_scoped_release released;
  return new Trainer(folder, model, {rank, alpha, length, seed, recompute});
}

std::vector<double> run_pass(Trainer& trainer, nb::handle given, nb::handle gradient) {
  std::vector<TrainingExample> examples;
  for (const nb::handle example : given) {
    examples.push_back(
        {expect<Tokens>(example.attr("tokens"), "tokens", "a list of token ids"),
         expect<std::vector<float>>(example.attr("weights"), "weights", "a list of numbers")});
  }
  ArrayArgument into(gradient, /*written=*/true, "run", "gradient");
  const nb::gil_scoped_release released;
  return trainer.run(examples, into.tensor(), progress_to(Py_None));
}

double update(Trainer& trainer, nb::handle gradient, std::int64_t step, double learning_rate,
              double weight_decay, double most_norm) {
  ArrayArgument from(gradient, /*written=*/false, "update", "gradient");
  const nb::gil_scoped_release released;
  return trainer.update(from.tensor(), {step, learning_rate, weight_decay, most_norm});
}

}  // namespace

void bind_train(nb::module_& module) {
  using Self = const Trainer&;
  nb::class_<Trainer>(module, "Trainer")
      .def("run", run_pass, "examples"_a, "gradient"_a.none())
      .def("update", update)
      .def("state",
           [](Self self) {
             nb::list arrays;
             for (const Tensor& part : self.state()) arrays.append(to_numpy(part));
             return arrays;
           })
      .def("write_safetensors", &Trainer::write_safetensors, ReleaseGil())
      .def("write_gguf", &Trainer::write_gguf, ReleaseGil())
      .def("check_gguf", &Trainer::check_gguf)
      .def_prop_ro("modules", [](Self self) { return self.info().modules; })
      .def_prop_ro("rank", [](Self self) { return self.info().rank; })
      .def_prop_ro("alpha", [](Self self) { return self.info().alpha; })
      .def_prop_ro("recomputes", [](Self self) { return self.info().recomputes; })
      .def_prop_ro("bytes", [](Self self) { return self.info().bytes; })
      .def_prop_ro("key", [](Self self) { return self.info().key.hex(); });
  module.def("make_trainer", make_trainer, "folder"_a, "options"_a, "rank"_a, "alpha"_a, "length"_a,
             "seed"_a, "recompute"_a.none(), "progress"_a.none(), nb::rv_policy::take_ownership);
}

}  // namespace anybit::python
