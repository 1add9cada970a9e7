// The emulated card: its limits, what is queued on it, and what it has done.
#pragma once

#include <list>
#include <optional>

#include "module.hpp"
#include "warp.hpp"

namespace emulator {

/// CUDA_EMULATOR_CAPABILITY chooses the card, such as 86 for compute capability 8.6, and
/// CUDA_EMULATOR_MEMORY its bytes.
class Card {
 public:
  using Graph = std::vector<Launch>;
  struct Function {
    const Kernel* kernel;
    int capability;
    /// What it has asked for.
    std::optional<std::size_t> dynamic_shared_bytes;
  };

  Card();

  /// The most that a block can have.
  std::size_t shared_bytes() const;
  /// Throws Fault if a card would refuse the launch.
  void check(const Function& function, const Launch& launch) const;
  /// As on a GPU, a fault in the kernel shows only when the host waits, and then ends all work.
  void run(const Launch& launch);
  void wait();
  /// Of the instructions so far.
  float milliseconds() const { return static_cast<float>(counts.at("instructions")) / 1e6F; }

  int capability;
  std::size_t capacity;
  GlobalMemory memory;
  std::list<Module> modules;
  std::map<const Kernel*, Function> functions;
  /// The launches of the stream that is being captured.
  std::optional<Graph> capture;
  /// Of calls, bytes and each kernel's runs, for tests.
  std::map<std::string, std::uint64_t> counts{{"instructions", 0}};

 private:
  std::uint64_t launches_ = 0, last_ended_ = 0;
  std::string fault_;
};

}  // namespace emulator
