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
using conformance::Slack;
using conformance::Tensors;

using conformance::Failure;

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

/// A case's kernel, with the weights as variables or as constants.
class Prepared {
 public:
  Prepared(const Backend& backend, const Case& test, bool with_constants)
      : test_(test),
        memory_(backend.device()),
        misalign_(!with_constants),
        constants_(with_constants ? test.inputs.size() : 0) {
    const auto types = ops::types_of(test.inputs);
    const std::span<const std::size_t> by_rows = ops::inputs_by_rows(test.op, types);
    for (std::size_t i = by_rows.empty() ? 1 : 0; i < constants_.size(); ++i) {
      if (!ops::updates(test.op, i) && std::ranges::count(by_rows, i) == 0)
        constants_[i] = place(test.inputs[i]);
    }
    const ir::Node node(test.op);
    kernel_ = backend.prepare({node, types, constants_});
  }

  /// The results: the outputs, then the inputs that the op updates.
  std::vector<Tensor> run(const std::vector<Tensor>& originals) {
    const ops::Op& op = test_.op;
    std::vector<Tensor> inputs;
    std::vector<Tensor> given;
    for (std::size_t i = 0; i < originals.size(); ++i) {
      const bool constant = i < constants_.size() && constants_[i].defined();
      inputs.push_back(constant ? constants_[i] : place(originals[i]));
      given.push_back(constant && kernel_->absorbed(i) ? Tensor() : inputs[i]);
    }
    std::vector<Tensor> results;
    for (const TensorType& type : ops::infer(op, ops::types_of(inputs)))
      results.push_back(memory_.make(type, misalign_));
    const auto scratch_bytes = static_cast<std::int64_t>(kernel_->scratch_bytes());
    const Tensor scratch = memory_.make({DType::u8, {scratch_bytes}}, false);
    kernel_->run(kernel_args(given, results, scratch));

    memory_.check();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].defined()) continue;
      if (ops::updates(op, i)) {
        results.push_back(inputs[i]);
      } else if (!same_bytes(inputs[i].to(nullptr), originals[i])) {
        throw Failure{concat("changed its input ", ops::input_names(op)[i])};
      }
    }
    for (Tensor& result : results) result = result.to(nullptr);
    return results;
  }

 private:
  Tensor place(const Tensor& original) {
    if (!original.defined()) return {};
    Tensor guarded = memory_.make(original.type(), misalign_);
    copy(original, guarded);
    return guarded;
  }

  const Case& test_;
  GuardedMemory memory_;
  bool misalign_;
  std::vector<Tensor> constants_;
  std::unique_ptr<Kernel> kernel_;
};

/// The distance to the next value of `dtype`: two roundings of nearly equal numbers may differ by
/// it.
double spacing(DType dtype, double value) {
  const double magnitude = std::fabs(value);
  if (dtype == DType::f16) return std::max(magnitude * 0x1p-10, 0x1p-24);
  if (!is_floating(dtype)) return 0;
  // Some hardware flushes subnormal results to zero.
  return std::max(magnitude * (dtype == DType::bf16 ? 0x1p-7 : 0x1p-23), 0x1p-126);
}

void compare(const Slack& slack, Tensors got, Tensors expected) {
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
      if (slack && std::isinf(wanted) && std::isnan(value)) continue;
      const double allowed = slack ? slack(r, i, wanted) + spacing(got[r].dtype(), wanted) : 0;
      if (std::isfinite(wanted) && std::fabs(value - wanted) <= allowed) continue;
      throw Failure{concat(std::setprecision(9), "result ", r, " has ", value, " at index ", i,
                           ", but must have ", wanted, std::setprecision(2), " within ", allowed)};
    }
  }
}

/// The case's inputs with only these rows; nothing if its first dimensions are not rows.
std::optional<std::vector<Tensor>> with_rows(const Case& test, std::int64_t all, std::int64_t first,
                                             std::int64_t count) {
  std::vector<Tensor> inputs = test.inputs;
  for (const std::size_t i : ops::inputs_by_rows(test.op, ops::types_of(test.inputs))) {
    if (!inputs[i].defined()) continue;
    if (inputs[i].shape().rank() == 0 || inputs[i].shape()[0] != all) return std::nullopt;
    inputs[i] = inputs[i].slice(first, count);
  }
  using Op = ops::PagedAttention;
  if (std::holds_alternative<Op>(test.op) && count > 0 && inputs[Op::at.last_seen].defined() &&
      load(inputs[Op::at.last_seen], count - 1) > load(inputs[Op::at.positions], count - 1))
    return std::nullopt;  // A row would look at some that were left out.
  try {
    const Shape out = ops::infer(test.op, ops::types_of(inputs))[0].shape;
    if (out.rank() > 0 && out[0] == count) return inputs;
  } catch (const InvalidArgument&) {  // NOLINT(bugprone-empty-catch): x is one row, not several.
  }
  return std::nullopt;
}

/// Runs the same kernel on some of the rows. They must come out as they did among all the others.
void check_fewer_rows(const Backend& backend, const Case& test, Prepared& prepared,
                      Tensors among_all, Tensors expected) {
  const Shape& shape = expected.front().shape();
  const std::int64_t all = shape.rank() == 0 ? 0 : shape[0];
  const std::size_t outputs = ops::infer(test.op, ops::types_of(test.inputs)).size();
  // Where an op keeps a state, as attention does, a row also depends on those before it.
  const std::int64_t last = expected.size() > outputs ? 0 : all - 1;
  for (const auto& [first, count] :
       {std::pair<std::int64_t, std::int64_t>{0, 0}, {0, all / 2 + 1}, {last, 1}}) {
    const auto inputs = count < all ? with_rows(test, all, first, count) : std::nullopt;
    if (!inputs) continue;
    const auto part_of = [&, from = first, size = count](Tensors results) {
      std::vector<Tensor> part;
      for (const Tensor& result : results.first(outputs)) part.push_back(result.slice(from, size));
      return part;
    };
    try {
      const std::vector<Tensor> got = prepared.run(*inputs);
      if (!backend.capabilities().batch_dependent) {
        compare({}, got, part_of(among_all));
      } else if (first == 0) {
        compare(test.slack, got, part_of(expected));
      }
    } catch (const Failure& failure) {
      throw Failure{
          concat("with only ", count, " of its rows, from row ", first, ": ", failure.reason)};
    }
  }
}

std::string describe_case(const Case& test) {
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
  const std::vector<Tensor> expected = Prepared(reference, test, false).run(test.inputs);
  try {
    for (const bool with_constants : {false, true}) {
      Prepared prepared(backend, test, with_constants);
      const std::vector<Tensor> got = prepared.run(test.inputs);
      compare(test.slack, got, expected);
      if (with_constants) check_fewer_rows(backend, test, prepared, got, expected);
    }
    ++report.passed;
  } catch (const Failure& failure) {
    report.failures.push_back(concat(describe_case(test), ": ", failure.reason));
  } catch (const std::exception& error) {
    report.failures.push_back(concat(describe_case(test), ": threw: ", error.what()));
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
  conformance::add_product_cases(cases);
  conformance::add_recurrent_cases(cases);
  conformance::add_training_cases(cases);
  conformance::add_shortlist_cases(cases);
  conformance::add_fused_attention_cases(cases);

  std::vector<ops::Op> wanted = options.ops.empty() ? ops::tensor_ops() : std::vector<ops::Op>();
  for (const std::string& name : options.ops) wanted.push_back(ops::parse(name));
  std::vector<OpConformance> reports;
  for (const ops::Op& op : wanted) {
    OpConformance& report = reports.emplace_back(OpConformance{std::string(ops::name(op))});
    for (const Case& test : cases.all()) {
      if (test.op.index() == op.index() && (!options.takes || options.takes(test.op, test.inputs)))
        check_case(backend, reference, test, report);
    }
  }
  return reports;
}

}  // namespace anybit
