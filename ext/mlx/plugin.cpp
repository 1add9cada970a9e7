// The `mlx` backend: tensor ops as MLX's own, on its GPU or its CPU device.
#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "stored_matrix.hpp"

namespace anybit::ext::mlx {
namespace {

mx::Device choose_device() {
  const bool has_gpu = mx::metal::is_available();
  const char* wanted = std::getenv("ANYBIT_MLX_DEVICE");
  if (wanted == nullptr || *wanted == '\0') return has_gpu ? mx::Device::gpu : mx::Device::cpu;
  if (strcasecmp(wanted, "cpu") == 0) return mx::Device::cpu;
  if (strcasecmp(wanted, "gpu") == 0 && has_gpu) return mx::Device::gpu;
  throw std::runtime_error(std::string("ANYBIT_MLX_DEVICE is '") + wanted +
                           "', but here must be one of: " + (has_gpu ? "gpu, cpu" : "cpu"));
}

bool is_too_large(Node n) {
  constexpr std::int64_t kLimit = 1 << 30;
  // Caches and cells are planned for millions of slots, and a kernel views a few at a time.
  constexpr std::array<std::string_view, 4> kPlannedForSlots{"key_cache", "value_cache",
                                                             "page_table", "cells"};
  const auto extent = [&](std::string_view name, const Tensor& input) -> std::int64_t {
    if (std::ranges::count(kPlannedForSlots, name) != 0) return 0;
    // Weights are viewed as matrices, and never flattened.
    if (name == "table") return std::max(rows(input), columns(input));
    if (name != "codes") return size(input);
    const StoredMatrix m = StoredMatrix::of(n);
    return m.width == 0 ? m.height : std::max(m.width, m.height * m.segments_per_row());
  };
  for (std::size_t i = 0; i < n.raw().input_count; ++i) {
    if (extent(n.raw().input_names[i], n.raw().inputs[i]) >= kLimit) return true;
  }
  return size(n.out()) >= kLimit;
}

/// It only adds to MLX's lazy graph.
class Tracer final : public Kernel {
 public:
  explicit Tracer(void (*trace)(Node)) : trace_(trace) {}
  void run(Node node) override {
    if (size(node.out()) != 0) trace_(node);
  }

 private:
  void (*trace_)(Node);
};

class Mlx final : public Extension, public Device {
 public:
  Mlx() {
    add_basic_ops(kernels_);
    add_attention_ops(kernels_);
    add_quantized_ops(kernels_);
    add_recurrent_ops(kernels_);
    add_routing_ops(kernels_);
    kernels_["scatter_reduce"] = scatter_reduce;
  }

  Device& device() override { return *this; }
  Description describe() const override {
    return {"mlx", std::string("mlx ") + mx::version() + (on_gpu() ? " (gpu)" : " (cpu)"),
            mx::get_memory_limit(), /*largest_buffer=*/0,
            tensor_capabilities(on_gpu()) | ANYBIT_PLUGIN_BATCH_DEPENDENT};
  }

  const char* const* additions() const override {
    static constexpr auto kKnown =
        std::to_array<const char*>({"paged_attention.last_seen", nullptr});
    return kKnown.data();
  }

  const char* objection(Node n) const override {
    if (!kernels_.contains(n.op())) return "it has no kernel for this op";
    if (is_too_large(n)) return "MLX's sizes have 32 bits";
    if (n.op() == "cast" && n.out().dtype > ANYBIT_PLUGIN_BF16)
      return "MLX's casts to integers do not saturate";
    if (n.op() == "scatter_reduce" && on_gpu() && n.out().dtype == ANYBIT_PLUGIN_I64)
      return "Metal has no 64-bit atomics";
    return nullptr;
  }

  std::unique_ptr<Kernel> prepare(Node node) override {
    return std::make_unique<Tracer>(kernels_.at(node.op()));
  }
  void run(Kernel& kernel, Node node) override {
    evaluate([&] { kernel.run(node); });
  }
  void run_series(const Series& series) override {
    evaluate([&] { Extension::run_series(series); });
  }

  void* allocate(std::size_t bytes) override {
    constexpr std::int64_t kRow = 64;
    const mx::Shape shape{narrow(ceil_div(static_cast<std::int64_t>(bytes), kRow)), kRow};
    const std::size_t rounded = static_cast<std::size_t>(shape[0]) * kRow;
    auto* buffer = new mx::array(mx::allocator::malloc(rounded), shape, mx::uint8);
    if (buffer->buffer().ptr() == nullptr) {
      delete buffer;
      throw std::bad_alloc();
    }
    buffers_peak_ = std::max(buffers_peak_, buffers_ += buffer->buffer_size());
    return buffer;
  }
  void free(void* buffer) noexcept override {
    const std::unique_ptr<mx::array> array(static_cast<mx::array*>(buffer));
    buffers_ -= array->buffer_size();
  }

  // Every run is evaluated before it returns, so the bytes are always current.
  void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) override {
    std::memcpy(bytes_of(buffer, offset), from, bytes);
  }
  void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) override {
    std::memcpy(to, bytes_of(buffer, offset), bytes);
  }
  void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
            std::size_t bytes) override {
    std::memcpy(bytes_of(to, to_offset), bytes_of(from, from_offset), bytes);
  }

  void get_memory(anybit_plugin_memory& memory) override {
    memory.active = std::max(mx::get_active_memory(), buffers_) - buffers_;
    memory.cached = mx::get_cache_memory();
    memory.peak = std::max(mx::get_peak_memory(), buffers_peak_) - buffers_peak_;
  }

  void control_memory(std::int32_t request, std::uint64_t limit) override {
    if (request == ANYBIT_PLUGIN_CLEAR_CACHE) mx::clear_cache();
    if (request == ANYBIT_PLUGIN_SET_CACHE_LIMIT) mx::set_cache_limit(limit);
    if (request == ANYBIT_PLUGIN_SET_WIRED_LIMIT) mx::set_wired_limit(limit);
    if (request == ANYBIT_PLUGIN_RESET_PEAK) {
      mx::reset_peak_memory();
      buffers_peak_ = buffers_;
    }
  }

 private:
  bool on_gpu() const { return device_ == mx::Device::gpu; }

  template <class Body>
  void evaluate(const Body& body) const {
    const mx::StreamContext current(device_);
    // By default, MLX rounds the factors of float32 products to 10 bits on GPUs that gain by it.
    const mx::config::ScopedUpdate full_precision(mx::config::ConfigDict{{"MLX_ENABLE_TF32", 0}});
    try {
      body();
    } catch (...) {
      discard();
      throw;
    }
    flush();
  }

  mx::Device device_ = choose_device();
  Kernels kernels_;
  /// MLX's figures include these, which anybit counts itself.
  std::size_t buffers_ = 0;
  std::size_t buffers_peak_ = 0;
};

}  // namespace
}  // namespace anybit::ext::mlx

const anybit_plugin* anybit_plugin_open(uint32_t /*host_abi*/, anybit_plugin_message* message) {
  using namespace anybit::ext;
  return open_extension(
      []() -> std::unique_ptr<Extension> { return std::make_unique<anybit::ext::mlx::Mlx>(); },
      message);
}
