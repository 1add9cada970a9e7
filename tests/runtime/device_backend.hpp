#pragma once

#include <set>

#include "testing.hpp"

namespace anybit {

/// Memory behind handles, so that code which took one for a pointer would go wrong.
class FakeDevice final : public Device {
 public:
  explicit FakeDevice(std::string tag) : tag_(std::move(tag)) {}
  static std::byte* bytes(DeviceAddress at) {
    return static_cast<Buffer*>(at.buffer)->data() + at.offset;
  }

  std::string_view tag() const override { return tag_; }
  std::size_t capacity() const override { return std::size_t{1} << 28; }
  std::size_t largest_buffer() const override { return largest; }
  void* allocate(std::size_t size) override { return new Buffer(size, std::byte{0xFF}); }
  void free(void* buffer) noexcept override { delete static_cast<Buffer*>(buffer); }
  void upload(std::span<const std::byte> from, DeviceAddress to) override {
    std::memcpy(bytes(to), from.data(), from.size());
  }
  void download(DeviceAddress from, std::span<std::byte> to) override {
    std::memcpy(to.data(), bytes(from), to.size());
  }
  void copy(DeviceAddress from, DeviceAddress to, std::size_t size) override {
    std::memcpy(bytes(to), bytes(from), size);
  }
  void control_memory(MemoryRequest request, std::size_t limit) override {
    if (request == MemoryRequest::wired_limit) wired_limit = limit;
  }

  std::size_t wired_limit = 0;
  std::size_t largest = SIZE_MAX;

 private:
  using Buffer = std::vector<std::byte>;
  std::string tag_;
};

/// Runs the reference's kernels on a FakeDevice: those of `ops`, or with `except` all others.
class DeviceBackend final : public Backend {
 public:
  DeviceBackend(const std::string& name, std::set<std::string> ops, bool except = false)
      : device_(&add_device(std::make_unique<FakeDevice>(name))),
        ops_(std::move(ops)),
        except_(except) {}

  std::string name() const override { return std::string(device_->tag()); }
  std::string runtime() const override { return name(); }
  BackendCapabilities capabilities() const override { return {.tensor = true}; }
  Device* device() const override { return device_; }
  bool supports(const ir::Node& node, InputTypes /*inputs*/) const override {
    return ops_.contains(std::string(node.name())) != except_;
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    return std::make_unique<Mapped>(make_reference_backend()->prepare(request), device_);
  }

 private:
  struct Mapped final : Kernel {
    Mapped(std::unique_ptr<Kernel> kernel, Device* home) : inner(std::move(kernel)), device(home) {}

    std::vector<Tensor> map(std::span<const Tensor> tensors) const {
      std::vector<Tensor> mapped;
      for (const Tensor& x : tensors) {
        if (x.defined() && x.device() != device) throw Error("a tensor is not on the device");
        void* data = x.defined() && x.size() != 0 ? FakeDevice::bytes(x.address()) : nullptr;
        mapped.push_back(x.defined() ? Tensor::borrow(data, x.type()) : x);
      }
      return mapped;
    }
    void run(const KernelArgs& args) const override {
      inner->run({map(args.inputs), map(args.outputs)});
    }

    std::unique_ptr<Kernel> inner;
    Device* device;
  };

  Device* device_;
  std::set<std::string> ops_;
  bool except_;
};

/// These backends, and `reference` behind them.
inline Registry before_reference(const std::vector<std::shared_ptr<Backend>>& backends) {
  Registry registry = registry_for("reference");
  for (const auto& backend : backends) registry.add(backend, 200);
  return registry;
}

/// The bytes that `work` copies to devices, and from them.
template <class Work>
std::pair<std::size_t, std::size_t> bytes_copied_by(const Work& work) {
  const CopiedBytes before = get_copied_bytes();
  work();
  const CopiedBytes after = get_copied_bytes();
  return {after.to_device - before.to_device, after.to_host - before.to_host};
}

}  // namespace anybit
