#include "anybit/check.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "anybit/backends/builtin.hpp"
#include "anybit/backends/platform.hpp"
#include "anybit/backends/plugins.hpp"
#include "anybit/ops/attributes.hpp"
#include "anybit/timing.hpp"
#include "api/digests.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

constexpr std::size_t kFailuresShown = 5;

std::shared_ptr<Backend> find_backend(std::string_view name) {
  if (name.find_first_of("/.") != std::string_view::npos) {
    // A new build of an installed plug-in has the same name, and can be checked all the same.
    const std::shared_ptr<Backend> started = try_plugin(name).backend;
    return started ? started : load_plugin(name);
  }
  if (platform_registry().contains(name)) return platform_registry().find(name);
  return registry_for(name).entries().front().backend;  // Throws, with the reason.
}

const char* verdict(const OpConformance& op) {
  if (!op.failures.empty()) return "FAIL";
  return op.passed > 0 ? "pass" : "not supported";
}

template <class... Counts>
std::string row(std::string_view op, std::string_view result, const Counts&... counts) {
  return concat(std::left, std::setw(25), op, std::setw(13), result,
                concat(std::setw(10), counts)..., "\n");
}

/// After a chain of products, each within its precision. `all` gives the size of a usual result.
bool agrees(const Tensor& got, const Tensor& all) {
  double squares = 0;
  for (const float value : all.span<float>()) squares += double{value} * value;
  const double allowed = std::sqrt(squares / static_cast<double>(all.size())) / 8;
  return std::ranges::equal(got.span<float>(), all.slice(0, got.shape()[0]).span<float>(),
                            [&](float a, float b) { return std::fabs(a - b) <= allowed; });
}

/// Times the products of a language model that `backend` supports. They are far larger than the
/// kit's, so their results are checked too.
void time_beside_cpu(const std::shared_ptr<Backend>& backend, CheckReport& report) {
  constexpr std::int64_t kSide = 4096;
  // A GPU's launches and copies count for little only in a long chain, as in a model.
  const std::size_t bytes = backend->capabilities().gpu ? std::size_t{128} << 20 : 0;
  Registry registry;
  registry.add(backend, 1);
  if (backend->name() != "cpu") registry.add(host_registry().find("cpu"), 0);
  OpConformance large{"large products"};
  for (const auto& [name, format] :
       {std::pair{"NF4", format_of(Quant4::nf4, 64)}, {"int8", ops::int8_format()}, {"f32", {}}}) {
    const ops::QuantizedMatmul op{format, {kSide, kSide}, Precision::fast};
    const ProductChain ours(registry, op, DType::f32, bytes);
    if (!ours.runs_on(*backend)) continue;
    const ProductChain cpu(host_registry(), op, DType::f32, bytes);
    const ProductChain::Run all = cpu.run(ProductChain::kMostRows);
    for (const std::int64_t rows : {std::int64_t{1}, std::int64_t{8}, ProductChain::kMostRows}) {
      const std::string work =
          concat(name, " ", kSide, " x ", kSide, ", ", rows, rows == 1 ? " row" : " rows");
      const ProductChain::Run own = ours.run(rows);
      report.timings.push_back(
          {work, own.seconds,
           rows == ProductChain::kMostRows ? all.seconds : cpu.run(rows).seconds});
      if (!agrees(own.results, all.results))
        large.failures.push_back(concat(work, ": the results are not the CPU's"));
    }
  }
  if (!large.failures.empty()) report.ops.push_back(large);
}

/// A GPU has to be faster than the CPU in each product that was timed. Gives what comes of it.
std::string judge(const Backend& backend, const CheckReport& report) {
  double ratio = report.ok() && !report.timings.empty() ? HUGE_VAL : 0;
  for (const Timing& timing : report.timings)
    ratio = std::min(ratio, timing.cpu_seconds / timing.seconds);
  const bool is_kept = remember_speed(backend, ratio);
  if (ratio < 1.005) {
    return concat(report.backend, " is not the default, since it ",
                  !report.ok()             ? "failed"
                  : report.timings.empty() ? "takes none of the products that are timed"
                                           : "was not faster than the CPU in all work");
  }
  return is_kept
             ? concat(report.backend,
                      " is faster than the CPU, and can now be the default on this machine")
             : concat(report.backend,
                      " is faster than the CPU, but that cannot be written to the cache's folder");
}

/// Holds this machine to the bits that all others give.
void check_digests(const Backend& backend, CheckReport& report) {
  if (!has_recorded_digests(backend)) {
    report.verdict = concat(backend.runtime(),
                            " has bits of its own, so no digests were compared. "
                            "The recorded ones are those of cpu, with AVX2 or on 64-bit Arm");
    return;
  }
  std::vector<DigestRow> rows = digest_results(host_registry());
  rows.push_back(digest_quantized_files());
  report.ops.push_back(compare_with_record(rows));
  report.verdict = report.ops.back().failures.empty()
                       ? "This machine gives the same bits as every other CPU"
                       : "This machine does not give the bits that other CPUs do";
}

}  // namespace

bool CheckReport::ok() const {
  return std::all_of(ops.begin(), ops.end(), [](const auto& op) { return op.failures.empty(); }) &&
         std::any_of(ops.begin(), ops.end(), [](const auto& op) { return op.passed > 0; });
}

CheckReport check_backend(std::string_view name_or_path, const ConformanceOptions& options,
                          bool time) {
  const std::shared_ptr<Backend> backend = find_backend(name_or_path);
  ConformanceOptions tensor_options = options;
  const bool digests_named = std::erase(tensor_options.ops, "digests") != 0;
  const bool tokens_named = std::erase_if(tensor_options.ops, [](const std::string& op) {
                              return std::holds_alternative<ops::NextToken>(ops::parse(op));
                            }) != 0;
  CheckReport report{backend->name(), backend->runtime()};
  if (options.ops.empty() || !tensor_options.ops.empty())
    report.ops = check_conformance(*backend, *make_reference_backend(), tensor_options);
  if (tokens_named || (options.ops.empty() && backend->capabilities().token))
    report.ops.push_back(check_token_conformance(*backend, options));
  if (digests_named || (options.ops.empty() && backend->name() == "cpu"))
    check_digests(*backend, report);
  const bool may_earn = backend->capabilities().gpu && options.ops.empty() && !options.takes;
  if ((time || may_earn) && report.ok()) time_beside_cpu(backend, report);
  if (may_earn) report.verdict = judge(*backend, report);
  return report;
}

std::string to_string(const CheckReport& report) {
  std::string text = concat("backend ", report.backend, ": ", report.runtime, "\n\n");
  text += row("op", "result", "passed", "failed", "declined");
  std::string failures;
  OpConformance all;
  std::size_t failed = 0;
  for (const OpConformance& op : report.ops) {
    text += row(op.op, verdict(op), op.passed, op.failures.size(), op.unsupported);
    all.passed += op.passed;
    all.unsupported += op.unsupported;
    failed += op.failures.size();
    for (std::size_t i = 0; i < std::min(op.failures.size(), kFailuresShown); ++i)
      failures += op.failures[i] + "\n";
    if (op.failures.size() > kFailuresShown)
      failures += concat(op.op, ": and ", op.failures.size() - kFailuresShown, " more\n");
  }
  if (!failures.empty()) text += "\n" + failures;
  if (!report.timings.empty()) {
    text += concat("\n", std::left, std::setw(38), "work", std::right, std::setw(10), "ms",
                   std::setw(10), "cpu, ms", std::setw(10), "ratio", "\n");
  }
  for (const Timing& timing : report.timings) {
    text +=
        concat(std::left, std::setw(38), timing.work, std::right, std::fixed, std::setprecision(3),
               std::setw(10), 1e3 * timing.seconds, std::setw(10), 1e3 * timing.cpu_seconds,
               std::setw(10), timing.cpu_seconds / timing.seconds, "\n");
  }
  if (!report.verdict.empty()) text += concat("\n", report.verdict, "\n");
  return concat(text, "\n", report.ok() ? "ok: " : "FAILED: ", all.passed, " cases passed on ",
                report.backend, " itself, ", failed, " failed, and it declined ", all.unsupported);
}

std::string describe_ops() {
  std::string text;
  for (const ops::Op& op : ops::tensor_ops()) {
    std::vector<std::string> attributes;
    std::visit(
        [&](const auto& known) {
          ops::for_each_attribute(known, [&]<class Field>(const char* name, const Field&) {
            attributes.emplace_back(name);
            if (std::is_same_v<Field, Quant4>) attributes.emplace_back("codebook");
          });
        },
        op);
    text += concat(text.empty() ? "" : "\n", ops::name(op), "(", join(ops::input_names(op)),
                   attributes.empty() ? "" : "; ", join(attributes), ")");
  }
  return text;
}

}  // namespace anybit
