// anybit-report: checks and times this machine's CPU and GPU, and writes what it found as JSON.
//
// Each part runs in a process of its own, so the report goes on past a crash or a hang. This
// process starts no thread and loads no driver, which is what makes forking safe.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>
#include <set>

#include "anybit/anybit.hpp"
#include "anybit/backends/builtin.hpp"
#include "anybit/check.hpp"
#include "core/temporary_folder.hpp"
#include "core/text.hpp"
#include "parts.hpp"

namespace anybit::report {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::string_view kUsage =
    "usage: anybit-report [REPORT.json] [--quick] [--only BACKEND_OR_PART]...\n"
    "backends: cpu, cuda, opencl\n"
    "parts: kernels, pieces, limits, 8b, bounds, kit, atomics, models, products, speed, threads\n";
/// With the parts that are left, a report ends within 8 minutes.
constexpr unsigned kMostSecondsOfPart = 120;
constexpr unsigned kMostSeconds = 460;

Json describe_machine(const Setting& /*setting*/) {
  Json result{{"anybit", version()}};
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line) && !result.contains("processor");) {
    if (line.starts_with("model name")) result["processor"] = line.substr(line.find(':') + 2);
  }
  for (const Registry::Entry& entry : platform_registry().entries())
    result["backends"][entry.backend->name()] = entry.backend->runtime();
  for (const PluginStatus& plugin : plugins()) {
    if (!plugin.failure.empty()) result["unavailable"][plugin.name] = plugin.failure;
  }
  return result;
}

Json check_ops(const Setting& setting, const std::vector<std::string>& ops) {
  // Not as `anybit check` does it, since a report must not change which backend is the default.
  const CheckReport report{.ops = check_conformance(registry_for(setting.backend).first(),
                                                    *make_reference_backend(), {.ops = ops})};
  int passed = 0;
  int declined = 0;
  std::vector<std::string> failures;
  for (const OpConformance& op : report.ops) {
    passed += op.passed;
    declined += op.unsupported;
    failures.insert(failures.end(), op.failures.begin(), op.failures.end());
  }
  return {{"ok", report.ok()}, {"passed", passed}, {"declined", declined}, {"failures", failures}};
}

Json run_kit(const Setting& setting) {
  return check_ops(
      setting, setting.quick ? std::vector<std::string>{"rms_norm"} : std::vector<std::string>());
}

/// The ops for which cuda has kernels of its own.
Json check_own_kernels(const Setting& setting) {
  if (setting.quick) return check_ops(setting, {"fused_linear"});
  return check_ops(setting, {"quantized_matmul", "fused_linear", "routed_matmul", "paged_attention",
                             "causal_conv", "delta_rule"});
}

fs::path result_file(const Setting& setting) { return setting.folder / "part.json"; }

/// Becomes a program that lies beside this one. It gets `if_quick` only then.
[[noreturn]] void become(const Setting& setting, const char* name, const std::string& output,
                         const char* if_quick) {
  const fs::path program =
      fs::read_symlink("/proc/self/exe").replace_filename(setting.backend + name);
  setenv("GTEST_BRIEF", "1", 1);
  execl(program.c_str(), program.c_str(), (output + result_file(setting).string()).c_str(),
        setting.quick ? if_quick : nullptr, nullptr);
  throw std::system_error(errno, std::generic_category(), program.string());
}

Json run_atomics(const Setting& setting) {
  become(setting, "_atomics_test", "--gtest_output=json:", "--gtest_filter=*/0.*");
}
Json check_bounds(const Setting& setting) {
  become(setting, "_bounds_test", "--gtest_output=json:", "--gtest_filter=*Attention*");
}
Json measure_limits(const Setting& setting) { become(setting, "_limits", "", "--quick"); }

struct Part {
  std::string name;
  Json (*run)(const Setting&);
};

/// What it gives, with "ok", "seconds", and an "error" if it did not get to its end.
Json run_apart(const Part& part, const Setting& setting, unsigned most_seconds) {
  const Clock::time_point start = Clock::now();
  fs::remove(result_file(setting));
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child == 0) {
    alarm(most_seconds);
    Json result;
    try {
      result = part.run(setting);
    } catch (const std::exception& error) {
      result = {{"ok", false}, {"error", error.what()}};
    }
    std::ofstream(result_file(setting))
        << result.dump(-1, ' ', false, Json::error_handler_t::replace);
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  Json result = Json::parse(std::ifstream(result_file(setting)), nullptr, false);
  if (!result.is_object()) result = {{"ok", false}, {"error", "it left no result"}};
  if (WIFSIGNALED(status)) {
    result["error"] = WTERMSIG(status) == SIGALRM ? concat("stopped after ", most_seconds, " s")
                                                  : strsignal(WTERMSIG(status));
  }
  result["ok"] = status == 0 && result.value("ok", true);
  result["seconds"] = std::chrono::duration<double>(Clock::now() - start).count();
  return result;
}

class Report {
 public:
  Report(fs::path file, Setting setting) : file_(std::move(file)), setting_(std::move(setting)) {}

  /// The file is written after each part, so an interrupted report keeps what it has.
  const Json& add(const std::string& backend, const Part& part) {
    const auto spent = std::chrono::duration_cast<std::chrono::seconds>(Clock::now() - start_);
    const auto left = std::clamp<std::int64_t>(kMostSeconds - spent.count(), 1, kMostSecondsOfPart);
    setting_.backend = backend;
    const Json result = run_apart(part, setting_, static_cast<unsigned>(left));
    const bool passed = result["ok"];
    if (part.run == measure_limits) setting_.limits = result;
    json_["ok"] = ok() && passed;
    std::cout << backend << ", " << part.name << ": " << (passed ? "ok " : "FAILED ")
              << result.value("error", "") << '\n'
              << std::flush;
    const Json& stored = json_[backend][part.name] = result;
    if (!(std::ofstream(file_) << json_.dump(1) << '\n' << std::flush))
      throw std::system_error(errno, std::generic_category(), file_.string());
    return stored;
  }

  bool ok() const { return json_.value("ok", true); }

 private:
  fs::path file_;
  Setting setting_;
  Json json_ = Json::object();
  Clock::time_point start_ = Clock::now();
};

struct Job {
  std::string backend;
  Part part;
};

/// A GPU is often to be had only for minutes, so what says most about cuda's own kernels comes
/// first, and then what shows other faults.
std::vector<Job> all_jobs() {
  std::vector<Job> jobs{{"cuda", {"kernels", check_own_kernels}},
                        {"cuda", {"pieces", check_pieces}},
                        {"cuda", {"limits", measure_limits}},
                        {"cuda", {"8b", time_large_model}},
                        {"cuda", {"bounds", check_bounds}}};
  const auto on_gpus = [&](std::initializer_list<Part> parts) {
    for (const char* backend : {"cuda", "opencl"}) {
      for (const Part& part : parts) jobs.push_back({backend, part});
    }
  };
  on_gpus({{"kit", run_kit}, {"atomics", run_atomics}, {"models", check_models}});
  jobs.push_back({"cpu", {"kit", run_kit}});
  on_gpus({{"products", time_products}, {"speed", time_models}});
  jobs.push_back({"cpu", {"threads", time_threads}});
  return jobs;
}

/// Keeps the jobs of the named backends and parts. Where none is named, it keeps all.
bool keep_only(std::vector<Job>& jobs, const std::set<std::string>& names) {
  std::set<std::string> backends;
  std::set<std::string> parts;
  for (const Job& job : jobs) {
    if (names.contains(job.backend)) backends.insert(job.backend);
    if (names.contains(job.part.name)) parts.insert(job.part.name);
  }
  std::erase_if(jobs, [&](const Job& job) {
    return (!backends.empty() && !backends.contains(job.backend)) ||
           (!parts.empty() && !parts.contains(job.part.name));
  });
  return backends.size() + parts.size() == names.size() && !jobs.empty();
}

bool write_report(const fs::path& file, const Setting& setting, const std::vector<Job>& jobs) {
  Report report(file, setting);
  const Json machine = report.add("machine", {"devices", describe_machine});
  const Json unavailable = machine.value("unavailable", Json::object());
  for (const auto& [name, reason] : unavailable.items())
    std::cout << name << " is left out: " << reason.get<std::string>() << '\n' << std::flush;
  for (const auto& [backend, part] : jobs) {
    const std::string runtime = machine.value("backends", Json::object()).value(backend, "");
    const bool times = part.run == time_products || part.run == time_models;
    // An OpenCL device that is the CPU would take an hour over a GPU's work.
    const bool too_slow = times && runtime.ends_with(", cpu)") && !setting.quick;
    if (backend == "cpu" || (!runtime.empty() && !too_slow)) report.add(backend, part);
  }
  std::cout << (report.ok() ? "ok" : "FAILED") << ": the report is " << file.string() << '\n';
  return report.ok();
}

int run(std::span<char*> arguments) {
  fs::path file;
  Setting setting;
  std::set<std::string> only;
  bool understood = true;
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    if (word == "--help" || word == "-h") return std::cout << kUsage, 0;
    if (word == "--quick") {
      setting.quick = true;
    } else if (word == "--only" && i + 1 < arguments.size()) {
      only.insert(arguments[++i]);
    } else {
      understood = understood && file.empty() && !word.starts_with('-');
      file = word;
    }
  }
  std::vector<Job> jobs = all_jobs();
  if (!understood || !keep_only(jobs, only)) return std::cerr << kUsage, 2;

  const TemporaryFolder folder;
  setting.folder = folder.path();
  // For the tilings that are timed.
  setenv("XDG_CACHE_HOME", fs::absolute(folder.path()).c_str(), 1);
  return write_report(file.empty() ? "anybit-report.json" : file, setting, jobs) ? 0 : 1;
}

}  // namespace
}  // namespace anybit::report

int main(int argc, char** argv) {
  try {
    return anybit::report::run({argv, static_cast<std::size_t>(argc)});
  } catch (const std::exception& error) {
    std::cerr << "anybit-report: error: " << error.what() << '\n';
    return 1;
  }
}
