// The one place that knows which backends exist.
#include <atomic>
#include <cmath>
#include <list>
#include <map>
#include <mutex>

#include "anybit/backends/builtin.hpp"
#include "anybit/backends/platform.hpp"
#include "anybit/backends/plugins.hpp"
#include "anybit/runtime/plugin_backend.hpp"
#include "core/host.hpp"
#include "core/text.hpp"
#include "runtime/plugin/libraries.hpp"
#include "runtime/plugin/notes.hpp"

namespace anybit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVariable = "ANYBIT_TENSOR_BACKEND";
constexpr int kPluginPriority = 200;
/// The keys in a plug-in's notes: its speed in percent of the CPU's, or 0 if it has failed its
/// check; and that a command has looked for its GPU.
constexpr const char* kSpeed = "speed";
constexpr const char* kLookedFor = "looked for";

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

/// A plug-in's rank, from its speed: above 0 only if it was faster than the CPU.
int earned_rank(std::optional<std::int64_t> percent) {
  return static_cast<int>(std::clamp<std::int64_t>(percent.value_or(0), 100, INT32_MAX) - 100);
}

/// The built-in backends and the plug-ins. Every registry that it has given out stays as it is.
class Platform {
 public:
  /// Never destroyed, because drivers may be gone before static destructors run.
  static Platform& get() {
    static auto* const platform = new Platform;
    return *platform;
  }

  const Registry& all() {
    const std::lock_guard lock(mutex_);
    load_own([](const plugin::Notes& /*any*/) { return true; });
    return loaded();
  }

  const Registry& preferred() {
    if (const Registry* known = preferred_) return *known;
    const std::lock_guard lock(mutex_);
    if (!chosen_name())
      load_own(
          [](const plugin::Notes& notes) { return earned_rank(notes.recall_any(kSpeed)) > 0; });
    Registry chosen = starting_at(chosen_name().value_or(best_), kVariable);
    preferred_ = &registries_.emplace_back(std::move(chosen));
    return registries_.back();
  }

  Registry starting_at(std::string_view name, std::string_view source) {
    const std::lock_guard lock(mutex_);
    for (const fs::path& file : own_files_) {
      if (equal_ignoring_case(suggested_name(file), name)) load(file);
    }
    if (loaded().contains(name)) return loaded().preferring(name, source);
    for (const PluginStatus& plugin : plugins_) {
      if (equal_ignoring_case(plugin.name, name)) {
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
      status.backend = make_plugin_backend(table, loaded().find("reference"));
      plugin::Notes& notes = notes_of(status.path);
      notes.attach(table);
      add(status.backend, std::max(table.accelerator_rank, earned_rank(notes.recall(kSpeed))));
      status.name = status.backend->name();
    } catch (const Error& failure) {
      status.failure = failure.what();
    }
    return plugins_.emplace_back(status);
  }

  std::vector<PluginStatus> plugins() {
    const std::lock_guard lock(mutex_);
    all();
    return plugins_;
  }

  bool remember_speed(const Backend& backend, double ratio) {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::ranges::find(plugins_, &backend, [](const auto& one) { return one.backend.get(); });
    return found != plugins_.end() &&
           notes_of(found->path).remember(kSpeed, std::llround(100 * std::min(ratio, 1e6)));
  }

  std::vector<std::string> take_unchecked_gpus() {
    const std::lock_guard lock(mutex_);
    if (preferred().first().name() != "cpu") return {};
    if (host::has_gpu())
      load_own([](const plugin::Notes& notes) { return !notes.recall_any(kLookedFor); });
    std::vector<std::string> names;
    for (const PluginStatus& status : plugins_) {
      if (!status.failure.empty()) continue;  // It may find a GPU another time.
      const bool is_gpu = status.backend->capabilities().gpu;
      const bool is_own = std::ranges::count(own_files_, status.path) != 0;
      plugin::Notes& notes = notes_of(status.path);
      if ((!is_gpu && !is_own) || notes.recall(kLookedFor) || notes.recall(kSpeed)) continue;
      if (notes.remember(kLookedFor, 1) && is_gpu) names.push_back(status.name);
    }
    return names;
  }

 private:
  /// anybit's own plug-ins start drivers, which takes time and memory. They ask for no rank, so
  /// they are loaded only when they are named or listed, or have earned one.
  Platform() : all_(&builtin_registry()) {
    for (const fs::path& file : plugin::listed_libraries()) load(file);
    for (const fs::path& file : plugin::installed_libraries()) {
      constexpr std::array<std::string_view, 4> kOwn{"anybit_cuda", "anybit_mlx", "anybit_opencl",
                                                     "anybit_sycl"};
      if (std::ranges::count(kOwn, file.stem().string()) == 0) {
        load(file);
      } else {
        std::error_code ignored;
        own_files_.push_back(fs::weakly_canonical(file, ignored));
      }
    }
  }

  const Registry& loaded() const { return *all_; }
  plugin::Notes& notes_of(const fs::path& file) {
    return notes_.try_emplace(file, file).first->second;
  }
  void load_own(FunctionRef<bool(const plugin::Notes&)> is_wanted) {
    for (const fs::path& file : own_files_) {
      if (is_wanted(notes_of(file))) load(file);
    }
  }

  void add(const std::shared_ptr<Backend>& backend, int rank) {
    const std::string name = backend->name();
    if (loaded().contains(name) || equal_ignoring_case(name, "llm"))
      throw InvalidArgument(concat("there already is a backend '", name, "'"));
    Registry& grown = registries_.emplace_back(loaded());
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
  std::vector<fs::path> own_files_;
  std::map<fs::path, plugin::Notes> notes_;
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

PluginStatus try_plugin(const fs::path& file) {
  Platform::get().all();  // Of two with one name, the install's own counts.
  return Platform::get().load(file);
}

bool remember_speed(const Backend& backend, double ratio) {
  return Platform::get().remember_speed(backend, ratio);
}

std::vector<std::string> take_unchecked_gpus() {
  return chosen_name() ? std::vector<std::string>() : Platform::get().take_unchecked_gpus();
}

std::shared_ptr<Backend> load_plugin(const fs::path& file) {
  const PluginStatus status = try_plugin(file);
  if (!status.failure.empty())
    throw Error(concat("the plug-in ", file.string(), " is not available: ", status.failure));
  return status.backend;
}

}  // namespace anybit
