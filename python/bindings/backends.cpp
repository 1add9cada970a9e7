// Backends, plug-ins and the conformance kit.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "anybit/anybit.hpp"
#include "anybit/timing.hpp"
#include "bindings.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

nb::dict describe(const std::string& name, const std::string& runtime, BackendCapabilities can,
                  const std::string& tensor_type) {
  nb::dict backend;
  backend["name"] = name;
  backend["runtime"] = to_text(runtime);
  backend["default"] = name == default_registry().entries().front().backend->name();
  backend["tensor"] = can.tensor;
  backend["token"] = can.token;
  backend["cache"] = can.cache;
  backend["portable_state"] = can.portable_state;
  backend["tensor_type"] = to_text(tensor_type);
  return backend;
}

nb::list backends() {
  nb::list result;
  for (const auto& [backend, priority, use] : platform_registry().entries()) {
    result.append(describe(backend->name(), backend->runtime(), backend->capabilities(),
                           backend->tensor_backend_type()));
  }
  // There is one of these for each loaded model.
  std::string architectures;
  for (const std::string& name : llm::supported_architectures())
    architectures += (architectures.empty() ? "" : ", ") + name;
  result.append(describe("llm", "llm (" + architectures + ")", llm::kTokenCapabilities,
                         std::string(kHostOwner)));
  return result;
}

nb::list plugin_statuses() {
  nb::list result;
  for (const PluginStatus& status : plugins()) {
    nb::dict plugin;
    plugin["name"] = to_text(status.name);
    plugin["path"] = to_text(status.path.string());
    plugin["failure"] = status.failure.empty() ? nb::none() : to_text(status.failure);
    result.append(plugin);
  }
  return result;
}

nb::dict limits() {
  const CpuLimits measured = measure_cpu_limits();
  nb::dict result;
  result["read"] = measured.bytes_read;
  result["float"] = measured.float_multiply_adds;
  result["integer"] = measured.integer_multiply_adds;
  result["byte"] = measured.byte_multiply_adds;
  return result;
}

/// The seconds that an NF4 product of a square matrix takes on the CPU, and the matrix's bytes.
nb::tuple time_product(std::int64_t side, std::int64_t rows, std::string_view precision,
                       std::size_t total_bytes) {
  const ops::QuantizedMatmul op{
      format_of(Quant4::nf4, 64), {side, side}, parse_precision(precision)};
  const ProductChain chain(host_registry(), op, DType::f32, total_bytes);
  return nb::make_tuple(chain.run(rows).seconds, chain.bytes());
}

nb::tuple check(const std::filesystem::path& backend, const std::vector<std::string>& ops,
                std::uint64_t seed, bool time) {
  const CheckReport report = [&] {
    const nb::gil_scoped_release released;
    return check_backend(backend.string(), {seed, ops}, time);
  }();
  nb::dict by_op;
  for (const OpConformance& op : report.ops) {
    nb::list failures;
    for (const std::string& failure : op.failures) failures.append(to_text(failure));
    nb::dict counts;
    counts["passed"] = op.passed;
    counts["declined"] = op.unsupported;
    counts["failures"] = failures;
    by_op[op.op.c_str()] = counts;
  }
  nb::dict timings;
  for (const Timing& timing : report.timings) {
    nb::dict seconds;
    seconds["seconds"] = timing.seconds;
    seconds["cpu_seconds"] = timing.cpu_seconds;
    timings[timing.work.c_str()] = seconds;
  }
  nb::dict result;
  result["backend"] = report.backend;
  result["runtime"] = to_text(report.runtime);
  result["ok"] = report.ok();
  result["ops"] = by_op;
  result["timings"] = timings;
  result["verdict"] = report.verdict.empty() ? nb::none() : to_text(report.verdict);
  return nb::make_tuple(result, to_text(to_string(report)));
}

}  // namespace

void bind_backends(nb::module_& module) {
  module.def("cpu_targets", cpu_targets, "The instruction sets that this CPU runs, best first.");
  module.def("backends", backends, "The backends of this platform.");
  module.def("host_runtime", [] { return host_registry().entries().front().backend->runtime(); });
  module.def("plugins", plugin_statuses,
             "Every plug-in that was tried, and why it failed, if it did.");
  module.def(
      "load_plugin",
      [](nb::handle file) {
        const std::filesystem::path path = expect_path(file, "file");
        const nb::gil_scoped_release released;
        return load_plugin(path)->name();
      },
      "file"_a.none(), "Add the backend in a shared library, and return its name.");
  module.def("take_unchecked_gpus", take_unchecked_gpus);
  module.def("measure_cpu_limits", limits);
  module.def("time_product", time_product, "side"_a, "rows"_a, "precision"_a, "total_bytes"_a);
  module.def("check_backend", check, "backend"_a, "ops"_a, "seed"_a, "time"_a);
  module.def("describe_ops", describe_ops);
}

}  // namespace anybit::python
