// SYCL 2020: one device, and one queue that runs in order.
#include <algorithm>

#include "sycl/kernels.hpp"

namespace anybit::ext::gpu {
namespace {

namespace about = sycl::info::device;

template <class Range, class T>
bool contains(const Range& range, T value) {
  return std::ranges::find(range, value) != range.end();
}

bool is_usable(const sycl::device& device) {
  return device.has(sycl::aspect::usm_device_allocations) && device.has(sycl::aspect::atomic64) &&
         device.has(sycl::aspect::fp16) &&
         device.get_info<about::max_work_group_size>() >= kWorkGroup &&
         contains(device.get_info<about::sub_group_sizes>(), kTeam);
}

/// oneAPI's own ranking puts GPUs first, and heeds ONEAPI_DEVICE_SELECTOR.
sycl::device choose_device() {
  const auto score = [](const sycl::device& device) {
    return is_usable(device) ? sycl::default_selector_v(device) : -1;
  };
  if (std::ranges::none_of(sycl::device::get_devices(), is_usable))
    throw std::runtime_error(
        "there is no SYCL device with f16, 64-bit atomics and sub-groups of 32");
  return sycl::device(score);
}

std::byte* address(void* buffer, std::size_t offset) {
  return static_cast<std::byte*>(buffer) + offset;
}

/// Makes a kernel's failure an exception of the next wait.
void rethrow_first(const sycl::exception_list& errors) {
  if (errors.size() != 0) std::rethrow_exception(*errors.begin());
}

class Sycl final : public Driver {
 public:
  Description describe() const override {
    const char* kind = device_.is_gpu() ? ", gpu)" : ", cpu)";
    return {"sycl",
            "sycl (" + device_.get_info<about::name>() + kind,
            device_.get_info<about::global_mem_size>(),
            device_.get_info<about::max_mem_alloc_size>(),
            tensor_capabilities(device_.is_gpu()),
            device_.get_info<about::driver_version>()};
  }
  Features features() const override {
    const auto has = device_.get_info<about::single_fp_config>();
    return {.exact_arithmetic =
                contains(has, sycl::info::fp_config::denorm) &&
                contains(has, sycl::info::fp_config::correctly_rounded_divide_sqrt)};
  }

  void* allocate(std::size_t bytes) override {
    void* buffer = sycl::aligned_alloc_device(64, bytes, queue_);
    if (buffer == nullptr) throw std::bad_alloc();
    return buffer;
  }
  void free(void* buffer) noexcept override {
    guard(nullptr, [&] {
      queue_.wait();  // Queued kernels may still use it.
      sycl::free(buffer, queue_);
    });
  }

  void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) override {
    queue_.memcpy(address(buffer, offset), from, bytes).wait_and_throw();
  }
  void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) override {
    queue_.memcpy(to, address(buffer, offset), bytes).wait_and_throw();
  }
  void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
            std::size_t bytes) override {
    queue_.memcpy(address(to, to_offset), address(from, from_offset), bytes);
  }

 private:
  void enqueue(const std::string& name, const Grid& grid,
               std::span<const Argument> arguments) override {
    if (grid.threads != kWorkGroup || grid.shared_bytes != 0)
      throw std::logic_error("SYCL has only the portable kernels, whose groups are all alike");
    const std::size_t local = kWorkGroup;
    sycl_kernels().at(name)(queue_, {static_cast<std::size_t>(grid.groups) * local, local},
                            arguments);
  }

  sycl::device device_ = choose_device();
  sycl::queue queue_{device_, rethrow_first, sycl::property::queue::in_order{}};
};

}  // namespace

// Not inline: two compilers build its callers, and each would make a map of its own.
std::map<std::string, SyclKernel>& sycl_kernels() {
  static std::map<std::string, SyclKernel> by_name;
  return by_name;
}

std::unique_ptr<Driver> open_driver(std::string_view /*program*/) {
  return std::make_unique<Sycl>();
}

}  // namespace anybit::ext::gpu
