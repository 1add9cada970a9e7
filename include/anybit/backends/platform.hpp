// The backends of this process, in the order in which they are asked.
#pragma once

#include <string_view>

#include "anybit/runtime/registry.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// All the backends that this platform really has: the plug-ins, which it uses only when named,
/// then `cpu` and `reference`. This and `default_registry` give the state at the time of the call.
const Registry& platform_registry();
/// The platform's backends from `name` on. For a built-in one, no plug-in is loaded.
Registry registry_for(std::string_view name);
/// What ops and models use unless told otherwise. It starts at ANYBIT_TENSOR_BACKEND, which is read
/// once; without that, at the best accelerator that a plug-in has found or that has earned it in
/// `anybit check`, or else at `cpu`.
const Registry& default_registry();
/// The default without plug-ins, for work that has to stay on the CPU.
const Registry& host_registry();

}  // namespace anybit
#pragma GCC visibility pop
