// Which instruction sets this CPU runs, and their names.
#include <hwy/targets.h>

#include <bit>

#if HWY_ARCH_X86
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "anybit/backends/builtin.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/text.hpp"

namespace anybit {
namespace cpu {
namespace {

#if HWY_ARCH_X86

/// The form that is as wide as the target's vectors.
bool has_vnni(Target target) {
  if (target <= HWY_AVX3) return __builtin_cpu_supports("avx512vnni") != 0;
  unsigned eax = 0;
  unsigned unused = 0;
  // Not every compiler knows the name of AVX-VNNI.
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  return target == HWY_AVX2 && (eax >> 4 & 1) != 0;
}

/// A target with VNNI has a name of its own, so that one CPU can test and time both.
void add_sets(Target target, std::vector<InstructionSet>& sets) {
  // Highway 1.0.3 offers AVX where the kernel has switched XSAVE, and so AVX, off.
  __builtin_cpu_init();
  if (target <= HWY_AVX2 && !__builtin_cpu_supports("avx")) return;
  const std::string name = hwy::TargetName(target);
  const bool always = target <= HWY_AVX3_DL;
  if (!always && has_vnni(target)) sets.push_back({name + "_VNNI", target, {true}});
  sets.push_back({name, target, {always}});
}

#else

void add_sets(Target target, std::vector<InstructionSet>& sets) {
  Extensions extensions;
#if defined(HWCAP_ASIMDDP)
  extensions.dot_products = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
  extensions.dot_products = true;
#endif
  sets.push_back({hwy::TargetName(target), target, extensions});
}

#endif

/// The best first.
std::vector<InstructionSet> usable_sets() {
  std::vector<InstructionSet> sets;
  // Highway's NEON asks for AES, which a Raspberry Pi 4 lacks and no kernel uses.
  Target left = HWY_ARCH_ARM_A64 ? HWY_TARGETS : HWY_TARGETS & hwy::SupportedTargets();
  for (; left != 0; left &= left - 1) add_sets(left & -left, sets);
  return sets;
}

}  // namespace

std::size_t dispatch_index(Target target) {
  if (std::has_single_bit(static_cast<std::uint64_t>(HWY_TARGETS))) return 0;
  hwy::ChosenTarget chosen;
  chosen.Update(target);
  return chosen.GetIndex();
}

InstructionSet find_instruction_set(std::string_view name) {
  const std::string wanted =
      name.empty() ? environment("ANYBIT_CPU_TARGET").value_or("") : std::string(name);
  for (const InstructionSet& set : usable_sets()) {
    if (wanted.empty() || equal_ignoring_case(wanted, set.name)) return set;
  }
  throw InvalidArgument(concat(name.empty() ? "ANYBIT_CPU_TARGET" : "target", " is '", wanted,
                               "', but on this CPU must be one of: ", join(cpu_targets())));
}

}  // namespace cpu

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::usable_sets()) names.push_back(set.name);
  return names;
}

}  // namespace anybit
