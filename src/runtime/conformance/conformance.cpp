#include "anybit/runtime/conformance.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "core/elements.hpp"
#include "core/text.hpp"
#include "runtime/conformance/cases.hpp"
#include "runtime/run_once.hpp"

namespace anybit {
namespace {

using conformance::Case;
using conformance::Tensors;

/// Ends a case. Not an anybit::Error, which is what a backend may throw.
struct Failure {
  std::string reason;
};

/// Buffers with guard bytes on both sides. Guards and unwritten outputs read as NaN in every float
/// dtype, so using them shows in the result.
class GuardedMemory {
 public:
  explicit GuardedMemory(Device* device) : device_(device) {}

  /// `misalign` offsets it by one element, since a caller's data need not be aligned to more.
  Tensor make(const TensorType& type, bool misalign) {
    const std::int64_t lead = kGuardBytes + (misalign ? size_of(type.dtype) : 0);
    const auto bytes = static_cast<std::int64_t>(type.bytes());
    const Tensor filled = Tensor::empty(DType::u8, {lead + bytes + kGuardBytes});
    std::fill_n(filled.raw(), filled.bytes(), kGuard);
    const Tensor whole = filled.to(device_);
    guards_.push_back(whole.slice(0, lead));
    guards_.push_back(whole.slice(lead + bytes, kGuardBytes));
    return whole.part(static_cast<std::size_t>(lead), type);
  }

  void check() const {
    for (const Tensor& place : guards_) {
      const Tensor guard = place.to(nullptr);
      if (std::count(guard.raw(), guard.raw() + guard.bytes(), kGuard) != guard.size()) {
        throw Failure{"wrote outside a buffer"};
      }
    }
  }

 private:
  static constexpr std::int64_t kGuardBytes = 256;
  static constexpr std::byte kGuard{0xFF};
  Device* device_;
  std::vector<Tensor> guards_;
};

bool same_bytes(const Tensor& a, const Tensor& b) {
  return std::equal(a.raw(), a.raw() + a.bytes(), b.raw());
}

/// The results of a case: its outputs, then the inputs that it updates.
std::vector<Tensor> run(const Backend& backend, const Case& test, bool with_constants) {
  const ir::Node node(test.op);
  GuardedMemory memory(backend.device());
  std::vector<Tensor> inputs(test.inputs.size());
  std::vector<Tensor> constants(with_constants ? inputs.size() : 0);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& original = test.inputs[i];
    if (!original.defined()) continue;
    inputs[i] = memory.make(original.type(), !with_constants);
    copy(original, inputs[i]);
    if (with_constants && i > 0 && !ops::updates(test.op, i)) constants[i] = inputs[i];
  }
  const auto types = ops::types_of(inputs);
  std::vector<Tensor> results;
  for (const TensorType& type : ops::infer(test.op, types))
    results.push_back(memory.make(type, !with_constants));

  const std::unique_ptr<Kernel> kernel = backend.prepare({node, types, constants});
  const Tensor scratch =
      memory.make({DType::u8, {static_cast<std::int64_t>(kernel->scratch_bytes())}}, false);
  std::vector<Tensor> given = inputs;
  for (std::size_t i = 0; i < constants.size(); ++i) {
    if (constants[i].defined() && kernel->absorbed(i)) given[i] = {};
  }
  kernel->run(kernel_args(given, results, scratch));

  memory.check();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    if (ops::updates(test.op, i)) {
      results.push_back(inputs[i]);
    } else if (!same_bytes(inputs[i].to(nullptr), test.inputs[i])) {
      throw Failure{concat("changed its input ", ops::input_names(test.op)[i])};
    }
  }
  for (Tensor& result : results) result = result.to(nullptr);
  return results;
}

/// The distance to the next value of `dtype`: two roundings of nearly equal numbers may differ by
/// it.
double spacing(DType dtype, double value) {
  const double magnitude = std::fabs(value);
  if (dtype == DType::f16) return std::max(magnitude * 0x1p-10, 0x1p-24);
  if (!is_floating(dtype)) return 0;
  // Some hardware flushes subnormal results to zero.
  return std::max(magnitude * (dtype == DType::bf16 ? 0x1p-7 : 0x1p-23), 0x1p-126);
}

void compare(const Case& test, Tensors got, Tensors expected) {
  for (std::size_t r = 0; r < expected.size(); ++r) {
    if (same_bytes(got[r], expected[r])) continue;
    for (std::int64_t i = 0; i < expected[r].size(); ++i) {
      const double value = load(got[r], i);
      const double wanted = load(expected[r], i);
      if (got[r].dtype() == DType::i64 &&
          ops::index_at(got[r], i) != ops::index_at(expected[r], i)) {
        // A double does not hold all its bits.
        throw Failure{concat("result ", r, " has ", ops::index_at(got[r], i), " at index ", i,
                             ", but must have ", ops::index_at(expected[r], i))};
      }
      if (value == wanted || (std::isnan(value) && std::isnan(wanted))) continue;
      // Whether an infinite term ends as infinity or NaN depends on the order of the arithmetic.
      if (test.slack && std::isinf(wanted) && std::isnan(value)) continue;
      const double allowed =
          test.slack ? test.slack(r, i, wanted) + spacing(got[r].dtype(), wanted) : 0;
      if (std::isfinite(wanted) && std::fabs(value - wanted) <= allowed) continue;
      throw Failure{concat(std::setprecision(9), "result ", r, " has ", value, " at index ", i,
                           ", but must have ", wanted, std::setprecision(2), " within ", allowed)};
    }
  }
}

std::string describe(const Case& test) {
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < test.inputs.size(); ++i) {
    if (test.inputs[i].defined())
      parts.push_back(concat(ops::input_names(test.op)[i], " ", test.inputs[i].type()));
  }
  return concat(ops::name(test.op), "(", join(parts), ")");
}

void check_case(const Backend& backend, const Backend& reference, Case test,
                OpConformance& report) {
  test.inputs.resize(ops::input_names(test.op).size());
  const ir::Node node(test.op);
  const auto types = ops::types_of(test.inputs);
  if (!backend.supports(node, types) || backend.delegates(node, types)) {
    ++report.unsupported;
    return;
  }
  const std::vector<Tensor> expected = run(reference, test, false);
  try {
    for (const bool with_constants : {false, true})
      compare(test, run(backend, test, with_constants), expected);
    ++report.passed;
  } catch (const Failure& failure) {
    report.failures.push_back(concat(describe(test), ": ", failure.reason));
  } catch (const std::exception& error) {
    report.failures.push_back(concat(describe(test), ": threw: ", error.what()));
  }
}

}  // namespace

std::vector<OpConformance> check_conformance(const Backend& backend, const Backend& reference,
                                             const ConformanceOptions& options) {
  conformance::Cases cases(reference, options.seed);
  conformance::add_elementwise_cases(cases);
  conformance::add_normalization_cases(cases);
  conformance::add_dense_cases(cases);
  conformance::add_attention_cases(cases);
  conformance::add_four_bit_cases(cases);
  conformance::add_blockwise_cases(cases);
  conformance::add_int8_cases(cases);
  conformance::add_optimizer_cases(cases);
  conformance::add_scatter_cases(cases);

  std::vector<ops::Op> wanted = options.ops.empty() ? ops::tensor_ops() : std::vector<ops::Op>();
  for (const std::string& name : options.ops) wanted.push_back(ops::parse(name));
  std::vector<OpConformance> reports;
  for (const ops::Op& op : wanted) {
    OpConformance& report = reports.emplace_back(OpConformance{std::string(ops::name(op))});
    for (const Case& test : cases.all()) {
      if (test.op.index() == op.index()) check_case(backend, reference, test, report);
    }
  }
  return reports;
}

}  // namespace anybit
