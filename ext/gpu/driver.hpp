// What OpenCL and CUDA each supply, so that they can share the kernels and the code that launches
// them.
#pragma once

#include <array>
#include <span>
#include <type_traits>

#include "extension.hpp"

namespace anybit::ext::gpu {

/// As in kernels/elements.cl.
inline constexpr std::int64_t kWorkGroup = 128;
inline constexpr std::int64_t kTeam = 32;

/// A kernel's parameter, in the form that both drivers take. For a buffer, `data` points to its
/// handle.
struct Argument {
  const void* data;
  std::size_t size;
};

struct Features {
  /// Subnormal floats, and division that rounds correctly.
  bool exact_arithmetic = true;
  bool atomics_64 = true;
};

class Driver : public Device {
 public:
  virtual Features features() const = 0;

  /// Queues `groups` work-groups. A Tensor is the three parameters of TENSOR, a whole number is an
  /// i64, a real one a float, and a struct is itself.
  template <class... Parameters>
  void launch(const std::string& kernel, std::int64_t groups, const Parameters&... parameters) {
    if (groups == 0) return;
    if (groups > INT32_MAX) throw std::runtime_error("the tensors are too large for one launch");
    Packer<3 * sizeof...(Parameters)> packer;
    (packer.add(parameters), ...);
    enqueue(kernel, static_cast<std::uint32_t>(groups), {packer.arguments.data(), packer.count});
  }

 protected:
  virtual void enqueue(const std::string& kernel, std::uint32_t groups,
                       std::span<const Argument> arguments) = 0;

 private:
  template <std::size_t kMost>
  struct Packer {
    std::array<Argument, kMost> arguments{};
    std::array<std::int64_t, kMost> integers{};
    std::array<float, kMost> reals{};
    std::size_t count = 0;

    template <class T>
    void add(const T& value) {
      if constexpr (std::is_same_v<T, Tensor>) {
        push(value.buffer);
        add(value.offset);
        add(value.dtype);
      } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
        push(integers[count] = static_cast<std::int64_t>(value));
      } else if constexpr (std::is_floating_point_v<T>) {
        push(reals[count] = static_cast<float>(value));
      } else {
        push(value);
      }
    }

    template <class T>
    void push(const T& value) {
      arguments[count++] = {static_cast<const void*>(&value), sizeof(T)};
    }
  };
};

/// The backend on a driver that was opened with the kernels of this folder.
std::unique_ptr<Extension> make_extension(std::unique_ptr<Driver> driver);

/// Opens the best device. Each of ext/opencl and ext/cuda defines it: `program` is source text for
/// the one and a fat binary for the other, and must outlive the driver. Throws if there is no
/// device.
std::unique_ptr<Driver> open_driver(std::string_view program);

}  // namespace anybit::ext::gpu
