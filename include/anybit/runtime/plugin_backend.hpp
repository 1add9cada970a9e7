#pragma once

#include <memory>

#include "anybit/plugin.h"
#include "anybit/runtime/backend.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// A plug-in's table as a backend. `load_plugin` does this for a file; call it for a table that is
/// linked into the program. `reference` runs the nodes that the plug-in hands on. Throws if the
/// table is of another ABI or is not complete.
std::shared_ptr<Backend> make_plugin_backend(const anybit_plugin& table,
                                             std::shared_ptr<const Backend> reference);

}  // namespace anybit
#pragma GCC visibility pop
