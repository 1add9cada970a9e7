// What OpenCL, CUDA and SYCL each supply, so that they can share the kernels and the code that
// launches them.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <span>
#include <tuple>
#include <type_traits>

#include "extension.hpp"

namespace anybit::ext::gpu {

/// As in kernels/elements.cl.
inline constexpr std::int64_t kWorkGroup = 128;
inline constexpr std::int64_t kTeam = 32;

/// A kernel's parameter, in the form that the drivers take. For a buffer, `data` points to its
/// handle.
struct Argument {
  const void* data;
  std::size_t size;
};

/// The size of a launch.
struct Grid {
  Grid(std::int64_t count, std::int64_t size = kWorkGroup, std::size_t bytes = 0)
      : groups(count), threads(size), shared_bytes(bytes) {}

  std::int64_t groups;
  /// In a group, which CUDA calls a block. The portable kernels all have `kWorkGroup`.
  std::int64_t threads;
  /// Besides what the kernel declares. In CUDA it is `extern __shared__`, and in OpenCL one more
  /// parameter at the end.
  std::size_t shared_bytes;
};

struct Features {
  /// Subnormal floats, and division that rounds correctly.
  bool exact_arithmetic = true;
  bool atomics_64 = true;
  /// It has the kernels of ext/cuda/kernels/recurrent.cuh, which hold a state in registers.
  bool holds_states = false;
};

struct Launcher;
/// By op.
using Launchers = std::map<std::string_view, Launcher>;

class Driver : public Device {
 public:
  virtual Features features() const = 0;
  /// For a driver with kernels of its own: puts them in the place of the portable ones.
  virtual void replace_kernels(Launchers& /*table*/) {}
  /// Whatever can change the kernels' bits, besides their source and the device's name.
  virtual std::string revision() const { return {}; }

  /// Queues a kernel. A Tensor is the three parameters of TENSOR, a whole number is an i64, a real
  /// one a float, a tuple is its members, and a struct is itself.
  template <class... Parameters>
  void launch(const std::string& kernel, const Grid& grid, const Parameters&... parameters) {
    if (grid.groups == 0) return;
    if (grid.groups > INT32_MAX)
      throw std::runtime_error("the tensors are too large for one launch");
    Packer packer;
    (packer.add(parameters), ...);
    enqueue(kernel, grid, {packer.arguments.data(), packer.count});
  }

  /// Queues what `launches` queues. That is the same whenever the key is, so a driver may replay
  /// it.
  virtual void run_recorded(const Series::Key& /*key*/, const std::function<void()>& launches) {
    launches();
  }

 protected:
  virtual void enqueue(const std::string& kernel, const Grid& grid,
                       std::span<const Argument> arguments) = 0;

 private:
  struct Packer {
    static constexpr std::size_t kMost = 48;
    std::array<Argument, kMost> arguments{};
    std::array<std::int64_t, kMost> integers{};
    std::array<float, kMost> reals{};
    std::size_t count = 0;

    template <class... Members>
    void add(const std::tuple<Members...>& members) {
      std::apply([&](const auto&... member) { (add(member), ...); }, members);
    }

    template <class T>
    void add(const T& value) {
      if constexpr (std::is_same_v<T, Tensor>) {
        push(value.buffer);
        add(value.offset);
        add(value.dtype);
      } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
        push(integers.at(count) = static_cast<std::int64_t>(value));
      } else if constexpr (std::is_floating_point_v<T>) {
        push(reals.at(count) = static_cast<float>(value));
      } else {
        push(value);
      }
    }

    template <class T>
    void push(const T& value) {
      arguments.at(count++) = {static_cast<const void*>(&value), sizeof(T)};
    }
  };
};

/// The backend on a driver that was opened with the kernels of this folder.
std::unique_ptr<Extension> make_extension(std::unique_ptr<Driver> driver);

/// Opens the best device. Each plug-in defines it. `program` is source text for OpenCL and a fat
/// binary for CUDA, and must outlive the driver. Throws if there is no
/// device.
std::unique_ptr<Driver> open_driver(std::string_view program);

}  // namespace anybit::ext::gpu
