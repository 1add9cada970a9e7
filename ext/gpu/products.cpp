// Products with weights in any format, and the ops that expand such weights.
#include <vector>

#include "gpu/matrix.hpp"

namespace anybit::ext::gpu {
namespace {

/// As in kernels/weights.cl and kernels/products.cl.
constexpr std::int64_t kRun = 16;
constexpr std::int64_t kStripe = kTeam * kRun;

std::int64_t bytes_of_spread(Node n) {
  const Tensor& x = n.in(n.op() == "matmul" ? "a" : "x");
  const std::int64_t padded_rows = ceil_div(rows(x), kProductRows) * kProductRows;
  return padded_rows * ceil_div(columns(x), kStripe) * kStripe * kFloatBytes;
}

/// Writes x, after its norm, into the scratch memory in the order in which the products read it.
void spread(Driver& gpu, const Normed& normed, const Tensor& scratch) {
  // Each part of a row measures all of it for a norm, which pays only while rows are few.
  const std::int64_t count = rows(normed.x);
  const std::int64_t stripes = ceil_div(columns(normed.x), kStripe);
  const bool whole_rows = count > 32 && given(normed.weight);
  const std::int64_t parts = std::min<std::int64_t>(stripes, whole_rows ? 2 : stripes);
  gpu.launch("spread_rows", count * parts, normed.parameters(), scratch, parts);
}

/// As in kernels/products.cl.
struct Stack {
  std::int64_t first = 0, count = 1, sharing = 1;
};

/// Rows that are spread, times the matrix. Every kernel sums an output in the same order.
void multiply_spread(Driver& gpu, const Tensor& x, std::int64_t rows, const Matrix& matrix,
                     const Ending& ending, const Tensor& experts = kAbsent,
                     const Stack& stack = {}) {
  const bool aligned = matrix.is_aligned(kRun);
  const std::string family(
      aligned ? names_of(Family{}).at(static_cast<std::size_t>(matrix.format.family))
              : "unaligned");
  const auto launch = [&](const char* shape, std::int64_t height, std::int64_t lines) {
    const std::int64_t across = ceil_div(matrix.format.rows / stack.count, kTeams * lines);
    gpu.launch(family + shape, ceil_div(rows, height) * across, x, rows, experts, stack,
               matrix.parameters(), ending.parameters());
  };
  if (rows == 1 || given(experts)) return launch("_one_row", 1, 2);
  launch("_rows", kProductRows, aligned ? 4 : 1);
}

void multiply(Driver& gpu, Node n, const Tensor& x, const Matrix& matrix, const Tensor& bias,
              bool backward) {
  const Ending ending{n.out(), bias};
  if (!backward) {
    spread(gpu, {x}, n.scratch());
    return multiply_spread(gpu, n.scratch(), rows(x), matrix, ending);
  }
  gpu.launch("down_columns",
             ceil_div(rows(x), kProductRows) * ceil_div(matrix.format.columns, kTeam), x, rows(x),
             matrix.parameters(), ending.parameters());
}

void matmul(Driver& gpu, Node n) {
  // In a dot product, b is one row of weights.
  multiply(gpu, n, n.in("a"), dense_matrix(n.in("b")), kAbsent, n.in("a").rank == 2);
}

void quantized_matmul(Driver& gpu, Node n) {
  multiply(gpu, n, n.in("x"), stored_matrix(n), n.in("bias"), n.flag("backward"));
}

void routed_matmul(Driver& gpu, Node n) {
  const Tensor& x = n.in("x");
  const Tensor& experts = n.in("experts");
  spread(gpu, {x}, n.scratch());
  multiply_spread(gpu, n.scratch(), size(experts), stored_matrix(n), {n.out(), n.in("bias")},
                  experts,
                  {n.integer("first"), n.integer("count"), x.rank == 2 ? columns(experts) : 1});
}

/// Most of a model's nodes are of this op, so it reads its many attributes once.
class FusedLinear final : public Kernel {
 public:
  static std::unique_ptr<Kernel> make(Driver& gpu, Node n) {
    return std::make_unique<FusedLinear>(gpu, n);
  }

  FusedLinear(Driver& gpu, Node n)
      : gpu_(gpu),
        centres_(n.text("norm") == "layer"),
        eps_(n.real("eps")),
        gated_(n.flag("gated")),
        activation_(
            choice<Function>(n.text("activation"), {"none", "relu", "silu", "gelu", "gelu_tanh"})) {
    while (layers_.size() < (gated_ ? 2 : n.raw().output_count)) {
      const std::string prefix = "layers." + std::to_string(layers_.size()) + ".";
      const Tensor& bias = n.in((prefix + "bias").c_str());
      layers_.push_back(
          {stored_matrix(n, prefix), static_cast<std::size_t>(&bias - n.raw().inputs)});
    }
  }

  void run(Node n) override {
    const Normed normed{n.in("x"), n.in("norm_weight"), n.in("norm_bias"), centres_, eps_};
    spread(gpu_, normed, n.scratch());
    const auto multiply_layer = [&](std::size_t index, Ending ending) {
      auto& [matrix, bias] = layers_[index];
      ending.bias = n.raw().inputs[bias];
      multiply_spread(gpu_, n.scratch(), rows(normed.x), matrix.at(n, bias + 1), ending);
    };
    // The second layer of a gated pair waits in the output for the first.
    if (gated_) multiply_layer(1, {n.out()});
    multiply_layer(0, {.out = n.out(),
                       .gate = gated_ ? n.out() : kAbsent,
                       .residual = n.in("residual"),
                       .function = activation_});
    for (std::size_t layer = 1; layer < n.raw().output_count; ++layer)
      multiply_layer(layer, {n.raw().outputs[layer]});
  }

 private:
  struct Layer {
    Matrix matrix;
    /// Which input its bias is. Its matrix follows.
    std::size_t bias;
  };

  Driver& gpu_;
  bool centres_;
  double eps_;
  bool gated_;
  Function activation_;
  std::vector<Layer> layers_;
};

void expand_rows(Driver& gpu, const Matrix& matrix, const Tensor& ids, const Tensor& out) {
  gpu.launch("expand_rows", groups_for(size(out)), matrix.parameters(), ids, out, size(out));
}

void quantized_embedding(Driver& gpu, Node n) {
  expand_rows(gpu, stored_matrix(n), n.in("ids"), n.out());
}

void dequantize_4bit(Driver& gpu, Node n) {
  expand_rows(gpu, four_bit_matrix(n), kAbsent, n.out());
}

std::int64_t lora_rank(Node n) { return n.in("a").shape[1]; }

void add_lora(Driver& gpu, Node n) {
  const Tensor& x = n.in("x");
  gpu.launch("lora_down", rows(x) * lora_rank(n), x, n.in("adapters"), n.in("a"), n.scratch(),
             lora_rank(n), columns(x));
  gpu.launch("lora_up", groups_for(size(n.out())), n.in("y"), n.in("adapters"), n.in("b"),
             n.scratch(), n.out(), size(n.out()), lora_rank(n), columns(n.out()));
}

}  // namespace

void add_products(Launchers& table) {
  const auto with_spread = [](void (*run)(Driver&, Node)) {
    return Launcher{.run = run, .scratch_bytes = bytes_of_spread};
  };
  const auto bytes_of_narrow = [](Node n) { return rows(n.out()) * lora_rank(n) * kFloatBytes; };
  table.insert({{"matmul", with_spread(matmul)},
                {"quantized_matmul", with_spread(quantized_matmul)},
                {"routed_matmul", with_spread(routed_matmul)},
                {"fused_linear", {.scratch_bytes = bytes_of_spread, .prepare = FusedLinear::make}},
                {"quantized_embedding", {quantized_embedding}},
                {"dequantize_4bit", {dequantize_4bit}},
                {"add_lora", {.run = add_lora, .scratch_bytes = bytes_of_narrow}}});
}

}  // namespace anybit::ext::gpu
