// The C++ that the plug-ins in ext/ are written in.
#include "extension.hpp"

#include "anybit/runtime/plugin_backend.hpp"
#include "testing.hpp"

namespace anybit::ext {
namespace {

float* elements_of(const Tensor& tensor) {
  return reinterpret_cast<float*>(static_cast<char*>(tensor.buffer) + tensor.offset);
}

int live_kernels = 0;

/// `mul` by a constant, which it keeps in a form of its own.
class PackedMul final : public Kernel {
 public:
  explicit PackedMul(Node n) : b_(elements_of(n.in("b")), elements_of(n.in("b")) + size(n.out())) {
    absorbed = 1U << ops::Mul::at.b;
    ++live_kernels;
  }
  ~PackedMul() override { --live_kernels; }

  void run(Node n) override {
    EXPECT_EQ(n.in("b").buffer, nullptr);
    for (std::size_t i = 0; i < b_.size(); ++i)
      elements_of(n.out())[i] = elements_of(n.in("a"))[i] * b_[i];
  }

 private:
  std::vector<float> b_;
};

class Packer final : public Extension, public Device {
 public:
  Device& device() override { return *this; }
  const char* objection(Node n) const override { return n.op() == "mul" ? nullptr : "no"; }
  std::unique_ptr<Kernel> prepare(Node n) override { return std::make_unique<PackedMul>(n); }

  Description describe() const override { return {"packer", "packer"}; }
  void* allocate(std::size_t bytes) override { return std::malloc(bytes); }
  void free(void* buffer) noexcept override { std::free(buffer); }
  void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) override {
    std::memcpy(static_cast<char*>(buffer) + offset, from, bytes);
  }
  void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) override {
    std::memcpy(to, static_cast<char*>(buffer) + offset, bytes);
  }
  void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
            std::size_t bytes) override {
    upload(static_cast<char*>(from) + from_offset, to, to_offset, bytes);
  }
};

TEST(Extension, KeepsWhatItsKernelsHavePacked) {
  const anybit_plugin* table = open_extension(
      []() -> std::unique_ptr<Extension> { return std::make_unique<Packer>(); }, nullptr);
  Registry registry;
  registry.add(make_plugin_backend(*table, make_reference_backend()), 0);
  const auto x = floats({1, 2});
  for (const int nodes : {1, 3}) {  // Alone, and as a series.
    ir::Graph graph;
    ir::ValueId y = graph.input("x", x.type());
    for (int i = 0; i < nodes; ++i) y = graph.add(ops::Mul{}, {y, graph.constant(floats({2, -1}))});
    graph.output(y);
    const auto plan = std::make_shared<const Plan>(std::move(graph), registry);
    EXPECT_EQ(live_kernels, nodes);
    EXPECT_THAT(values_of(Executor(plan).run({&x, 1})[0]), ElementsAre(1 << nodes, -2));
  }
  EXPECT_EQ(live_kernels, 0);
}

}  // namespace
}  // namespace anybit::ext
