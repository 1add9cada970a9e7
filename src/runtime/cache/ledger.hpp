// How many bytes the files of a cache folder take, so that storing one need not list them all.
//
// The figure is in a small file, which each process adds to as it stores. It may go wrong, since
// people remove files and processes get killed. So it expires, and the folder is counted again.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "anybit/core/function_ref.hpp"

namespace anybit::cache {

class Ledger {
 public:
  explicit Ledger(std::filesystem::path file) : file_(std::move(file)) {}

  /// Nothing if the figure is missing or has expired.
  std::optional<std::size_t> used() const;
  /// To a figure that is there.
  void add(std::size_t bytes) const;
  /// Sets the figure to what `count` gives, plus what others add meanwhile. It then holds for a
  /// thousand times as long as `count` has taken. Throws FileError if it cannot be written.
  void recount(FunctionRef<std::size_t()> count) const;
  void remove() const;

 private:
  using Clock = std::chrono::system_clock;
  struct Record {
    std::uint64_t bytes = 0;
    /// When the last count began, and until when the figure holds.
    Clock::rep counted = 0, expires = 0;
  };

  /// Calls `change` under the file's lock, and writes the record if that gives true. Gives the
  /// error's number, or 0.
  int update(int open_flags, FunctionRef<bool(Record&)> change) const;

  std::filesystem::path file_;
};

}  // namespace anybit::cache
