#include "anybit/backends/builtin.hpp"
#include "backends/reference/kernels.hpp"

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

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }
  std::string runtime() const override { return "reference (scalar, 1 thread)"; }
  BackendCapabilities capabilities() const override { return {.tensor = true}; }

  bool supports(const ir::Node& node, InputTypes /*inputs*/) const override {
    return !std::holds_alternative<ops::NextToken>(node.op);
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    return std::visit(
        [&]<class Op>(const Op& op) -> std::unique_ptr<Kernel> {
          if constexpr (!std::is_same_v<Op, ops::NextToken>)
            return std::make_unique<ReferenceKernel<Op>>(op);
          return Backend::prepare(request);
        },
        request.node.op);
  }
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace anybit
