// The one place that knows which backends exist.
#include <atomic>
#include <list>
#include <mutex>

#include "anybit/backends/builtin.hpp"
#include "anybit/backends/platform.hpp"
#include "anybit/backends/plugins.hpp"
#include "anybit/runtime/plugin_backend.hpp"
#include "core/text.hpp"
#include "runtime/plugin/libraries.hpp"

namespace anybit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVariable = "ANYBIT_TENSOR_BACKEND";
constexpr int kPluginPriority = 200;

/// Like all registries here, never destroyed: a thread may still run an op while the process exits.
const Registry& builtin_registry() {
  static const Registry* const registry = new Registry([] {
    Registry result;
    result.add(make_cpu_backend(), 100);
    result.add(make_reference_backend(), 0);
    return result;
  }());
  return *registry;
}

const std::optional<std::string>& chosen_name() {
  static const std::optional<std::string> name = environment(kVariable);
  return name;
}

bool is_builtin(std::string_view name) {
  return equal_ignoring_case(name, "cpu") || equal_ignoring_case(name, "reference");
}

/// `opencl` for libanybit_opencl.so.
std::string suggested_name(const fs::path& file) {
  std::string name = file.stem().string();
  for (const std::string_view prefix : {"lib", "anybit_"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  return name;
}

/// The built-in backends and the plug-ins. Every registry that it has given out stays as it is.
class Platform {
 public:
  /// Never destroyed, because drivers may be gone before static destructors run.
  static Platform& get() {
    static auto* const platform = new Platform;
    return *platform;
  }

  const Registry& all() const { return *all_; }

  const Registry& preferred() {
    if (const Registry* known = preferred_) return *known;
    const std::lock_guard lock(mutex_);
    preferred_ = &registries_.emplace_back(starting_at(chosen_name().value_or(best_), kVariable));
    return registries_.back();
  }

  Registry starting_at(std::string_view name, std::string_view source) {
    const std::lock_guard lock(mutex_);
    for (const PluginStatus& plugin : plugins_) {
      if (equal_ignoring_case(plugin.name, name) && !all().contains(name)) {
        throw Unsupported(
            concat(source, " is '", name, "', which is not available: ", plugin.failure));
      }
    }
    return all().preferring(name, source);
  }

  /// Tries each file once.
  PluginStatus load(const fs::path& file) {
    std::error_code error;
    const fs::path real = fs::canonical(file, error);
    const std::lock_guard lock(mutex_);
    PluginStatus status{error ? fs::absolute(file, error) : real, suggested_name(file)};
    for (const PluginStatus& known : plugins_) {
      if (known.path == status.path) return known;
    }
    try {
      const anybit_plugin& table = plugin::open_library(status.path);
      status.backend = make_plugin_backend(table, all().find("reference"));
      add(status.backend, table.accelerator_rank);
      status.name = status.backend->name();
    } catch (const Error& failure) {
      status.failure = failure.what();
    }
    return plugins_.emplace_back(status);
  }

  std::vector<PluginStatus> plugins() {
    const std::lock_guard lock(mutex_);
    return plugins_;
  }

 private:
  Platform() : all_(&builtin_registry()) {
    for (const fs::path& file : plugin::find_libraries()) load(file);
  }

  void add(const std::shared_ptr<Backend>& backend, int rank) {
    const std::string name = backend->name();
    if (all().contains(name) || equal_ignoring_case(name, "llm"))
      throw InvalidArgument(concat("there already is a backend '", name, "'"));
    Registry& grown = registries_.emplace_back(all());
    grown.add(backend, kPluginPriority, Registry::Use::when_named);
    all_ = &grown;
    if (backend->capabilities().tensor && rank > best_rank_) {
      best_rank_ = rank;
      best_ = name;
    }
    preferred_ = nullptr;
  }

  std::recursive_mutex mutex_;
  std::list<Registry> registries_;
  std::atomic<const Registry*> all_;
  std::atomic<const Registry*> preferred_{nullptr};
  std::vector<PluginStatus> plugins_;
  std::string best_ = "cpu";
  int best_rank_ = 0;
};

}  // namespace

const Registry& platform_registry() { return Platform::get().all(); }

Registry registry_for(std::string_view name) {
  return is_builtin(name) ? builtin_registry().preferring(name)
                          : Platform::get().starting_at(name, "backend");
}

const Registry& host_registry() {
  static const Registry* const registry = new Registry([] {
    const std::string name = chosen_name().value_or("cpu");
    if (is_builtin(name)) return builtin_registry().preferring(name);
    Platform::get().preferred();  // Refuses a name that is no backend's.
    return builtin_registry();
  }());
  return *registry;
}

const Registry& default_registry() {
  static const bool builtin = is_builtin(chosen_name().value_or(""));
  return builtin ? host_registry() : Platform::get().preferred();
}

std::vector<PluginStatus> plugins() { return Platform::get().plugins(); }

PluginStatus try_plugin(const fs::path& file) { return Platform::get().load(file); }

std::shared_ptr<Backend> load_plugin(const fs::path& file) {
  const PluginStatus status = try_plugin(file);
  if (!status.failure.empty())
    throw Error(concat("the plug-in ", file.string(), " is not available: ", status.failure));
  return status.backend;
}

}  // namespace anybit
