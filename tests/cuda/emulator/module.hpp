// The kernels that a program loads: the PTX in nvcc's fat binary, or PTX as text.
#pragma once

#include "memory.hpp"

namespace emulator {

class Module {
 public:
  /// Its variables go to `memory`. Throws Fault.
  Module(const void* image, GlobalMemory& memory);

  /// What the PTX was compiled for: 90 for compute capability 9.0.
  int capability() const { return capability_; }
  /// Null if it has none of this name. Throws Fault.
  ///
  /// To plant a fault, CUDA_EMULATOR_EDIT has three lines: a pattern for the kernels' names, one
  /// for lines of their PTX, and what takes the place of its matches.
  const Kernel* find(const std::string& name);

 private:
  std::string text_;
  int capability_;
  std::map<std::string, std::uint64_t> globals_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace emulator
