// What stands in for backends/cpu in a build with ANYBIT_SIMD off: the reference under its name.
#include "anybit/backends/builtin.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

constexpr const char* kTarget = "none";

class PlainCpuBackend final : public Backend {
 public:
  std::string name() const override { return "cpu"; }
  std::string runtime() const override { return "cpu (reference, built without SIMD)"; }
  BackendCapabilities capabilities() const override { return reference_->capabilities(); }

  bool supports(const ir::Node& node, InputTypes inputs) const override {
    return reference_->supports(node, inputs);
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    return reference_->prepare(request);
  }

 private:
  std::shared_ptr<Backend> reference_ = make_reference_backend();
};

}  // namespace

std::vector<std::string> cpu_targets() { return {kTarget}; }

std::shared_ptr<Backend> make_cpu_backend(std::string_view target) {
  const std::string wanted =
      target.empty() ? environment("ANYBIT_CPU_TARGET").value_or(kTarget) : std::string(target);
  if (!equal_ignoring_case(wanted, kTarget)) {
    throw InvalidArgument(concat(target.empty() ? "ANYBIT_CPU_TARGET" : "target", " is '", wanted,
                                 "', but in a build without SIMD must be: ", kTarget));
  }
  return std::make_shared<PlainCpuBackend>();
}

CpuLimits measure_cpu_limits() {
  throw Unsupported("a build without SIMD cannot measure the limits of the CPU");
}

}  // namespace anybit
