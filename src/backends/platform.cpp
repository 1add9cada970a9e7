// The one place that knows which backends exist.
#include "anybit/backends/builtin.hpp"
#include "anybit/runtime/registry.hpp"
#include "core/text.hpp"

namespace anybit {

const Registry& platform_registry() {
  static const Registry registry = [] {
    Registry result;
    result.add(make_cpu_backend(), 100);
    result.add(make_reference_backend(), 0);
    return result;
  }();
  return registry;
}

const Registry& default_registry() {
  static const Registry registry = [] {
    constexpr const char* kVariable = "ANYBIT_TENSOR_BACKEND";
    const auto name = environment(kVariable);
    return name ? platform_registry().preferring(*name, kVariable) : platform_registry();
  }();
  return registry;
}

}  // namespace anybit
