#include "card.hpp"

#include <charconv>

namespace emulator {
namespace {

std::size_t setting(const char* name, std::size_t usual) {
  const char* text = std::getenv(name);
  if (text == nullptr) return usual;
  const std::string_view digits = text;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), usual);
  if (error != std::errc() || end != digits.end())
    throw Fault(name + std::string(" is not a whole number"));
  return usual;
}

void expect(bool holds, const std::string& otherwise) {
  if (!holds) throw Fault(otherwise);
}

}  // namespace

Card::Card()
    : capability(static_cast<int>(setting("CUDA_EMULATOR_CAPABILITY", 90))),
      capacity(setting("CUDA_EMULATOR_MEMORY", std::size_t{1} << 30)) {}

// As in the table of compute capabilities in NVIDIA's programming guide.
std::size_t Card::shared_bytes() const {
  const std::size_t kilobytes = capability < 80                        ? 64
                                : capability == 80 || capability == 87 ? 163
                                : capability >= 90 && capability < 120 ? 227
                                                                       : 99;
  return kilobytes << 10;
}

void Card::check(const Function& function, const Launch& launch) const {
  const Kernel& kernel = *function.kernel;
  constexpr std::size_t kUnasked = 48 << 10;
  expect(launch.blocks >= 1 && launch.blocks <= INT32_MAX, "a grid has from 1 to 2^31 - 1 blocks");
  expect(
      launch.threads >= 1 && launch.threads <= kernel.most_threads,
      "a block of this kernel has from 1 to " + std::to_string(kernel.most_threads) + " threads");
  expect(launch.threads % kLanes == 0, "the emulator takes only whole warps");
  expect(launch.parameters.size() <= 4096, "a kernel has at most 4,096 bytes of parameters");
  expect(kernel.static_shared_bytes <= kUnasked &&
             launch.dynamic_shared_bytes <=
                 function.dynamic_shared_bytes.value_or(kUnasked - kernel.static_shared_bytes),
         "the launch has more shared memory than its kernel has asked for");
  expect(!launch.is_dependent || capability >= 90, "dependent launch needs compute capability 9.0");
  expect(!kernel.uses_tensor_cores || capability >= 80, "this mma needs compute capability 8.0");
}

void Card::run(const Launch& launch) {
  if (!fault_.empty()) return;
  if (!launch.is_dependent) last_ended_ = launches_;
  Grid grid{launch, memory, ++launches_, last_ended_};
  try {
    run_grid(grid);
  } catch (const Fault& fault) {
    fault_ = fault.what();
  }
  counts["instructions"] += grid.instructions;
  ++counts["kernels"];
  ++counts["kernel " + launch.kernel->name];
}

void Card::wait() {
  // A GPU would do such a call at once, and not when the graph runs.
  expect(!capture, "only launches can be captured, and the host must not wait meanwhile");
  expect(fault_.empty(), fault_);
  last_ended_ = launches_;
}

}  // namespace emulator
