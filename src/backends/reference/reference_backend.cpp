#include "anybit/backends/builtin.hpp"
#include "backends/reference/kernels.hpp"
#include "ops/spellings.hpp"

namespace anybit {
namespace {

/// A tensor op without a reference kernel does not compile.
template <class Op>
class ReferenceKernel final : public Kernel {
 public:
  explicit ReferenceKernel(const Op& op) : op_(op) {}
  void run(const KernelArgs& args) const override {
    reference::run(op_, ops::named_inputs<Op>(args.inputs), ops::named_outputs<Op>(args.outputs));
  }

 private:
  Op op_;
};

class ProductKernel final : public Kernel {
 public:
  explicit ProductKernel(const ops::Product<ops::QuantizedMatmul>& product) : product_(product) {}
  void run(const KernelArgs& args) const override {
    const auto& [x, bias, matrix] = product_.at;
    reference::run(product_.op,
                   {args.inputs[x], args.inputs[bias], ops::matrix_at(args.inputs, matrix)},
                   args.outputs.front());
  }

 private:
  ops::Product<ops::QuantizedMatmul> product_;
};

template <class Op>
constexpr bool kHasOwnKernel =
    !std::is_same_v<Op, ops::NextToken> && !std::is_same_v<Op, ops::Linear> &&
    !std::is_same_v<Op, ops::Matmul4Bit> && !std::is_same_v<Op, ops::Matmul8Bit>;

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }
  std::string runtime() const override { return "reference (scalar, 1 thread)"; }
  BackendCapabilities capabilities() const override { return {.tensor = true}; }

  bool supports(const ir::Node& node, InputTypes /*inputs*/) const override {
    return !std::holds_alternative<ops::NextToken>(node.op);
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    if (const auto product = ops::as_general_product(request.node.op, request.inputs))
      return std::make_unique<ProductKernel>(*product);
    return std::visit(
        [&]<class Op>(const Op& op) -> std::unique_ptr<Kernel> {
          if constexpr (kHasOwnKernel<Op>) return std::make_unique<ReferenceKernel<Op>>(op);
          return Backend::prepare(request);
        },
        request.node.op);
  }
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace anybit
