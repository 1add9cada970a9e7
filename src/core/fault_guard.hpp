// Reading a mapped file past its end raises SIGBUS, which ends the process. Another program can cut
// the file short at any time, so no check before the read is enough.
#pragma once

#include <cstddef>
#include <span>

namespace anybit {

/// While it lives, such a read turns the whole mapping into zeros, and `faulted` tells of it. Any
/// other SIGBUS goes to the handler that was there before.
class FaultGuard {
 public:
  struct Slot;

  explicit FaultGuard(std::span<std::byte> mapping);
  ~FaultGuard();
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;

  bool faulted() const;

 private:
  Slot* slot_;
};

}  // namespace anybit
