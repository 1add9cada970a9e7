// The first visible CUDA device, and its default stream, which runs in order.
#pragma once

#include <cuda.h>

#include <bit>
#include <list>
#include <vector>

#include "gpu/launchers.hpp"

namespace anybit::ext::cuda {

class Card final : public gpu::Driver {
 public:
  explicit Card(std::string_view binary);

  Description describe() const override;
  gpu::Features features() const override { return {.holds_states = has_own_kernels()}; }
  void replace_kernels(gpu::Launchers& table) override;
  std::string revision() const override;

  void* allocate(std::size_t bytes) override;
  void free(void* buffer) noexcept override;
  void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) override;
  void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) override;
  void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
            std::size_t bytes) override;

  /// The second time that a key comes, its launches are recorded as a CUDA graph. From then on they
  /// cost the host one call.
  void run_recorded(const Series::Key& key, const std::function<void()>& launches) override;

  bool has_own_kernels() const { return capability_ >= 80; }
  int multiprocessors() const { return multiprocessors_; }
  /// Until all that is queued has ended.
  void wait();
  /// Whether no graph is being recorded, and the card has the memory that `seconds_of` needs.
  bool can_time() const;
  /// The shortest of a few runs on the card's own clock, each with nothing in the card's cache.
  double seconds_of(const std::function<void()>& launches);

 private:
  struct Destroy {
    void operator()(CUgraph graph) const;
    void operator()(CUgraphExec graph) const;
    void operator()(CUevent event) const;
  };
  using Graph = std::unique_ptr<CUgraphExec_st, Destroy>;
  struct Recording {
    Series::Key key;
    std::size_t launches;
    Graph graph;
  };
  struct Function {
    CUfunction handle = nullptr;
    /// What it has asked for.
    std::size_t shared_bytes = 0;
  };

  int attribute(CUdevice_attribute which) const;
  /// Its compute capability, such as "8.6".
  std::string kind() const;
  /// Of the code that runs here, which may be built for an older card: 80 for 8.0.
  int capability_of_code();
  Function& find_kernel(const std::string& name);
  Graph record(const std::function<void()>& launches);
  void enqueue(const std::string& name, const gpu::Grid& grid,
               std::span<const gpu::Argument> arguments) override;

  std::string_view binary_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  int capability_ = 0, multiprocessors_ = 0;
  /// Where kernels go: the default stream, but `recorder_` while a graph is recorded.
  CUstream stream_ = nullptr;
  CUstream recorder_ = nullptr;
  /// The latest first.
  std::list<Recording> recent_;
  std::size_t launches_ = 0, recorded_launches_ = 0;
  std::map<std::string, Function> kernels_;
  std::vector<void*> pointers_;
};

/// For a kernel: a buffer's handle is its address on the card. Null if the tensor is left out.
template <class T>
T* address_of(const Tensor& tensor, std::int64_t offset = 0) {
  if (!given(tensor)) return nullptr;
  return std::bit_cast<T*>(std::bit_cast<std::size_t>(tensor.buffer) + tensor.offset +
                           static_cast<std::size_t>(offset));
}

constexpr std::int32_t narrow(std::int64_t value) { return static_cast<std::int32_t>(value); }

void add_own_products(gpu::Launchers& table);
void add_own_attention(gpu::Launchers& table);

}  // namespace anybit::ext::cuda
