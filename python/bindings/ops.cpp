// `Op(name, **attributes)` and `call`. The typed functions on top of them are in anybit/ops/.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "anybit/anybit.hpp"
#include "anybit/ops/attributes.hpp"
#include "anybit/ops/double_quant.hpp"
#include "arrays.hpp"
#include "host_threads.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

void read_value(nb::handle value, DType& field) {
  field = parse_dtype(nb::cast<std::string_view>(value));
}
void read_value(nb::handle value, Quant4& field) {
  field = parse_quant4(nb::cast<std::string_view>(value));
}
void read_value(nb::handle value, Precision& field) {
  field = parse_precision(nb::cast<std::string_view>(value));
}
void read_value(nb::handle value, Optimizer& field) {
  field = parse_optimizer(nb::cast<std::string_view>(value));
}
void read_value(nb::handle value, Reduction& field) {
  field = parse_reduction(nb::cast<std::string_view>(value));
}
void read_value(nb::handle value, Shape& field) {
  field = Shape(nb::cast<std::vector<std::int64_t>>(value));
}
template <NamedEnum Enum>
void read_value(nb::handle value, Enum& field) {
  const auto names = names_of(field);
  const auto found = std::ranges::find(names, nb::cast<std::string_view>(value));
  if (found == names.end()) throw nb::cast_error();
  field = static_cast<Enum>(found - names.begin());
}
template <class T>
void read_value(nb::handle value, T& field) {
  field = nb::cast<T>(value);
}

/// Whether the op has such an attribute. Attributes have the same names in both languages.
template <class Op>
bool set_attribute(Op& op, std::string_view key, nb::handle value) {
  bool found = false;
  ops::for_each_attribute(op, [&](std::string_view name, auto& field) {
    if (name != key) return;
    read_value(value, field);
    found = true;
  });
  return found;
}

struct OpHandle {
  ops::Op op;
};

OpHandle with_attributes(ops::Op op, const nb::kwargs& attributes) {
  const std::string_view name = ops::name(op);
  for (const auto& attribute : attributes) {
    const auto key = nb::cast<std::string_view>(attribute.first);
    const auto fail = [&](const std::string& reason) {
      throw InvalidArgument(std::string(name) + ": " + std::string(key) + reason);
    };
    try {
      if (!std::visit([&](auto& known) { return set_attribute(known, key, attribute.second); }, op))
        fail(" is not one of its attributes");
    } catch (const nb::cast_error&) {
      fail(std::string(" is ") + nb::repr(attribute.second).c_str() +
           ", which is out of range or of the wrong type");
    }
  }
  return {op};
}

void make_op(OpHandle* self, std::string_view name, const nb::kwargs& attributes) {
  new (self) OpHandle(with_attributes(ops::parse(name), attributes));
}

/// `quantized_matmul` for weights that are `floats`, or as bitsandbytes has them: `int8` with a
/// scale for each row, or 4 bits of a type, in groups.
OpHandle make_product(std::string_view weights, bool nested, const nb::kwargs& attributes) {
  ops::QuantizedMatmul op;
  if (weights == "int8") {
    op.format = ops::int8_format();
  } else if (weights != "floats") {
    op.format = format_of(parse_quant4(weights), 64, nested);
  }
  return with_attributes(op, attributes);
}

nb::object to_array(const Tensor& tensor, bool as_capsule) {
  if (!tensor.defined()) return nb::none();
  return as_capsule ? to_capsule(tensor) : to_numpy(tensor);
}

/// An output this large comes fresh from the system, and faulting its small pages in would take
/// longer than most ops.
void ask_for_huge_pages([[maybe_unused]] const Tensor& out) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (!out.defined() || out.bytes() < 16 * kHugePage) return;
  void* first = out.raw();
  std::size_t size = out.bytes();
  if (std::align(kHugePage, kHugePage, first, size) != nullptr)
    madvise(first, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

/// A call of an op, whose arguments are taken with the GIL and which then runs without it.
class Call {
 public:
  Call(const OpHandle& handle, const nb::list& inputs, const nb::list& outputs)
      : op_(handle.op), input_count_(inputs.size()) {
    const auto names = ops::input_names(op_);
    arrays_.reserve(input_count_ + outputs.size());
    for (const nb::handle input : inputs) {
      const std::size_t i = arrays_.size();
      arrays_.emplace_back(input, ops::updates(op_, i), ops::name(op_),
                           i < names.size() ? names[i] : "an input");
    }
    for (const nb::handle out : outputs) arrays_.emplace_back(out, true, ops::name(op_), "out");
  }

  std::vector<Tensor> run(const Registry& registry) {
    std::vector<Tensor> tensors;
    tensors.reserve(arrays_.size());
    for (ArrayArgument& array : arrays_) tensors.push_back(array.tensor());
    for (const Tensor& out : std::span(tensors).subspan(input_count_)) ask_for_huge_pages(out);
    tensors = registry.run(op_, std::span(tensors).first(input_count_),
                           std::span(tensors).subspan(input_count_));
    for (const ArrayArgument& array : arrays_) array.write_back();
    return tensors;
  }

 private:
  const ops::Op& op_;
  std::size_t input_count_;
  std::vector<ArrayArgument> arrays_;
};

/// With `host_threads`, runs on that many threads of the process's OpenMP runtime, if it has one.
/// With `on_cpu`, no plug-in is used.
nb::list call(const OpHandle& handle, const nb::list& inputs, const nb::list& outputs,
              bool as_capsules, int host_threads, bool on_cpu) {
  Call one(handle, inputs, outputs);
  std::vector<Tensor> tensors;
  {
    const nb::gil_scoped_release released;
    const HostThreads threads(host_threads);
    tensors = one.run(on_cpu ? host_registry() : default_registry());
  }
  nb::list results;
  for (std::size_t i = 0; outputs.empty() && i < tensors.size(); ++i)
    results.append(to_array(tensors[i], as_capsules));
  return results;
}

/// Pairs of an op and its inputs, on the CPU and each on one thread, for what they change in place.
void call_each(const nb::list& pairs, int host_threads) {
  std::vector<Call> calls;
  calls.reserve(pairs.size());
  for (const nb::handle pair : pairs)
    calls.emplace_back(nb::cast<const OpHandle&>(pair[0]), nb::cast<nb::list>(pair[1]), nb::list());
  const nb::gil_scoped_release released;
  const HostThreads threads(host_threads);
  parallel_for(std::ssize(calls), 1, [&](std::int64_t begin, std::int64_t end) {
    for (Call& one : std::span(calls.begin() + begin, calls.begin() + end))
      one.run(host_registry());
  });
}

using Arrays = std::vector<nb::object>;

/// `run(op, arrays)` calls an op, and gives arrays of the same kind.
Arrays double_quantize(const Arrays& quantized, const nb::object& code, const nb::callable& run) {
  return ops::double_quantize(quantized, code, [&](const ops::Op& op, const Arrays& inputs) {
    return nb::cast<Arrays>(run(OpHandle{op}, inputs));
  });
}

/// For the benchmark: an op whose inputs but the first are packed once, as a model's weights are.
class PlannedOp {
 public:
  PlannedOp(const OpHandle& handle, const nb::list& inputs) : executor_(plan(handle.op, inputs)) {}

  /// It keeps the GIL, which keeps other threads out of the executor.
  nb::object run(nb::handle x) {
    ArrayArgument array(x, false, "planned op", "x");
    return to_numpy(executor_.run({&array.tensor(), 1})[0]);
  }

 private:
  static std::shared_ptr<const Plan> plan(const ops::Op& op, const nb::list& inputs) {
    ir::Graph graph;
    std::vector<ir::ValueId> values;
    for (const nb::handle input : inputs) {
      ArrayArgument array(input, false, ops::name(op), "an input");
      const Tensor& tensor = array.tensor();
      values.push_back(values.empty()     ? graph.input("x", tensor.type())
                       : tensor.defined() ? graph.constant(tensor.clone())
                                          : ir::ValueId{});
    }
    graph.output(graph.add(op, values));
    return std::make_shared<const Plan>(std::move(graph), default_registry());
  }

  Executor executor_;
};

nb::list optimizer_state(std::string_view optimizer, const std::vector<std::int64_t>& shape,
                         int bits, bool as_capsules) {
  const OptimizerState s = make_optimizer_state(parse_optimizer(optimizer), Shape(shape), bits);
  nb::list results;
  for (const Tensor& part : {s.state1, s.state2, s.absmax1, s.absmax2, s.code1, s.code2})
    results.append(to_array(part, as_capsules));
  return results;
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::class_<OpHandle>(module, "Op")
      .def("__init__", make_op)
      .def_prop_ro("name", [](const OpHandle& self) { return ops::name(self.op); });
  nb::class_<PlannedOp>(module, "PlannedOp")
      .def(nb::init<const OpHandle&, const nb::list&>(), "op"_a, "inputs"_a)
      .def("__call__", &PlannedOp::run, "x"_a);
  module.def("product_op", make_product, "weights"_a, "nested"_a = false, "attributes"_a);
  module.def("call", call, "op"_a, "inputs"_a, "outputs"_a, "as_capsules"_a, "host_threads"_a,
             "on_cpu"_a = false);
  module.def("call_each", call_each, "pairs"_a, "host_threads"_a);
  module.attr("NESTED_BLOCKSIZE") = kNestedBlock;
  module.def("double_quantize", double_quantize, "quantized"_a, "code"_a, "run"_a);
  module.def("optimizer_state", optimizer_state, "optimizer"_a, "shape"_a, "bits"_a,
             "as_capsules"_a);
  module.def(
      "dynamic_codebook",
      [](bool is_signed, int max_exponent_bits, int total_bits) {
        return to_numpy(dynamic_codebook(is_signed, max_exponent_bits, total_bits));
      },
      "signed"_a = true, "max_exponent_bits"_a = 7, "total_bits"_a = 8,
      "The dynamic codebook of 256 entries: a decimal exponent, and linear steps in the other "
      "bits.");
  module.def(
      "linear_codebook",
      [](bool is_signed, int total_bits, bool add_zero) {
        return to_numpy(linear_codebook(is_signed, total_bits, add_zero));
      },
      "signed"_a = true, "total_bits"_a = 8, "add_zero"_a = true,
      "A codebook of even steps from -1, or from 0, to 1.");
  module.def(
      "fp8_codebook",
      [](bool is_signed, int exponent_bits, int precision_bits) {
        return to_numpy(fp8_codebook(is_signed, exponent_bits, precision_bits));
      },
      "signed"_a = true, "exponent_bits"_a = 5, "precision_bits"_a = 2,
      "The codebook of a small float format, scaled to end at 1.");
}

}  // namespace anybit::python
