#include "host_threads.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <utility>

namespace anybit::python {
namespace {

/// GCC's entry points, which LLVM's and Intel's runtimes export too.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
};

OpenMp find_openmp() {
  // Asking through PyTorch's library finds the very runtime that it was linked with.
  for (const char* name : {"libtorch_cpu.so", "libtorch_cpu.dylib"}) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const OpenMp found{
        reinterpret_cast<decltype(OpenMp::parallel)>(dlsym(library, "GOMP_parallel")),
        reinterpret_cast<decltype(OpenMp::thread_number)>(dlsym(library, "omp_get_thread_num"))};
    if (found.parallel != nullptr && found.thread_number != nullptr) return found;
  }
  return {};
}

const OpenMp& openmp() {
  static const OpenMp runtime = find_openmp();
  return runtime;
}

// GCC's runtime hangs in a child process, waiting for workers that were not copied.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

HostThreads::HostThreads(int threads) : threads_(threads) {
  if (threads > 0) scope_.emplace(static_cast<Scheduler&>(*this));
}

void HostThreads::run(int threads, FunctionRef<void(int)> work) {
  if (forked || openmp().parallel == nullptr) return run_on_own_pool(threads, work);
  // Always the host's whole team: a team of another size makes the runtime end and start threads.
  std::pair job{threads, work};
  const auto body = [](void* data) {
    const auto& [wanted, function] = *static_cast<decltype(job)*>(data);
    if (const int thread = openmp().thread_number(); thread < wanted) function(thread);
  };
  openmp().parallel(body, &job, static_cast<unsigned>(threads_), 0);
}

}  // namespace anybit::python
