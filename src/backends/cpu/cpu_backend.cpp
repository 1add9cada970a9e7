#include <hwy/targets.h>

#include <bit>

#include "anybit/backends/builtin.hpp"
#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/text.hpp"

namespace anybit {
namespace cpu {

std::size_t dispatch_index(Target target) {
  if (std::has_single_bit(static_cast<std::uint64_t>(HWY_TARGETS))) return 0;
  hwy::ChosenTarget chosen;
  chosen.Update(target);
  return chosen.GetIndex();
}

namespace {

/// The best first.
std::vector<Target> usable_targets() {
  std::vector<Target> targets = hwy::SupportedAndGeneratedTargets();
#if HWY_ARCH_X86
  // Highway 1.0.3 offers AVX where the kernel has switched XSAVE, and so AVX, off.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx"))
    std::erase_if(targets, [](Target target) { return target <= HWY_AVX2; });
#endif
  return targets;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(Target target) : target_(target) {
    add_movement(kernels_);
    for (const auto add : {add_elementwise, add_normalization, add_products, add_int8_products,
                           add_attention, add_four_bit, add_blockwise, add_int8, add_optimizer}) {
      add(kernels_, target);
    }
  }

  std::string name() const override { return "cpu"; }
  BackendCapabilities capabilities() const override { return {.tensor = true}; }

  std::string runtime() const override {
    const int threads = get_num_threads();
    return concat("cpu (", hwy::TargetName(target_), ", ", threads,
                  threads == 1 ? " thread)" : " threads)");
  }

  std::string arithmetic() const override { return concat("cpu ", hwy::TargetName(target_)); }

  bool supports(const ir::Node& node, InputTypes inputs) const override {
    const KernelTable::Entry& entry = kernels_[node.op];
    return entry.prepare && (entry.supports == nullptr || entry.supports(node, inputs));
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    return kernels_[request.node.op].prepare(request);
  }

 private:
  Target target_;
  KernelTable kernels_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const cpu::Target target : cpu::usable_targets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

cpu::Target cpu::find_target(std::string_view name) {
  const std::string wanted =
      name.empty() ? environment("ANYBIT_CPU_TARGET").value_or("") : std::string(name);
  for (const Target candidate : usable_targets()) {
    if (wanted.empty() || equal_ignoring_case(wanted, hwy::TargetName(candidate))) return candidate;
  }
  throw InvalidArgument(concat(name.empty() ? "ANYBIT_CPU_TARGET" : "target", " is '", wanted,
                               "', but on this CPU must be one of: ", join(cpu_targets())));
}

std::shared_ptr<Backend> make_cpu_backend(std::string_view target) {
  return std::make_shared<cpu::CpuBackend>(cpu::find_target(target));
}

}  // namespace anybit
