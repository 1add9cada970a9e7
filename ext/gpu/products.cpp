// Products with weights in any format, and the ops that expand such weights.
#include "gpu/linear.hpp"

namespace anybit::ext::gpu {
namespace {

/// As in kernels/weights.cl and kernels/products.cl.
constexpr std::int64_t kRun = 16;
constexpr std::int64_t kStripe = kTeam * kRun;

std::int64_t bytes_of_spread(const Tensor& x) {
  const std::int64_t padded_rows = ceil_div(rows(x), kProductRows) * kProductRows;
  return padded_rows * ceil_div(columns(x), kStripe) * kStripe * kFloatBytes;
}

/// Writes x, after its norm, into the scratch memory in the order in which the products read it.
void spread_rows(Driver& gpu, const Normed& normed, const Tensor& scratch) {
  // Each part of a row measures all of it for a norm, which pays only while rows are few.
  const std::int64_t count = rows(normed.x);
  const std::int64_t stripes = ceil_div(columns(normed.x), kStripe);
  const bool whole_rows = count > 32 && given(normed.weight);
  const std::int64_t parts = std::min<std::int64_t>(stripes, whole_rows ? 2 : stripes);
  gpu.launch("spread_rows", count * parts, normed.parameters(), scratch, parts);
}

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

void multiply_backward(Driver& gpu, const Tensor& x, const Matrix& matrix, const Ending& ending) {
  gpu.launch("down_columns",
             ceil_div(rows(x), kProductRows) * ceil_div(matrix.format.columns, kTeam), x, rows(x),
             matrix.parameters(), ending.parameters());
}

void matmul(Driver& gpu, Node n) {
  const Tensor& a = n.in("a");
  if (a.rank == 2) return multiply_backward(gpu, a, dense_matrix(n.in("b")), {n.out()});
  // In a dot product, b is one row of weights.
  spread_rows(gpu, {a}, n.scratch());
  multiply_spread(gpu, n.scratch(), 1, dense_matrix(n.in("b")), {n.out()});
}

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

Linear::Linear(Driver& gpu, Node n)
    : gpu_(gpu),
      fused_(n.op() == "fused_linear"),
      routed_(n.op() == "routed_matmul"),
      backward_(n.has("backward") && n.flag("backward")) {
  const Tensor& x = n.in("x");
  scratch_bytes = static_cast<std::size_t>(bytes_of_spread(x));
  if (routed_)
    stack_ = {n.integer("first"), n.integer("count"), x.rank == 2 ? columns(experts(n)) : 1};
  if (fused_) {
    centres_ = n.text("norm") == "layer";
    gated_ = n.flag("gated");
    eps_ = n.real("eps");
    activation_ =
        choice<Function>(n.text("activation"), {"none", "relu", "silu", "gelu", "gelu_tanh"});
  }
  while (layers_.size() < (gated_ ? 2 : n.raw().output_count)) {
    const std::string prefix = fused_ ? "layers." + std::to_string(layers_.size()) + "." : "";
    const Matrix matrix = stored_matrix(n, prefix);
    const bool is_exact = n.text((prefix + "precision").c_str()) == "exact" || backward_ ||
                          (matrix.codes.dtype == ANYBIT_PLUGIN_F32 &&
                           (routed_ || !n.flag((prefix + "rounds_floats").c_str())));
    const Tensor& bias = n.in((prefix + "bias").c_str());
    layers_.push_back({matrix, static_cast<std::size_t>(&bias - n.raw().inputs), !is_exact});
  }
}

Normed Linear::input(Node n) const {
  if (!fused_) return {n.in("x")};
  return {n.in("x"), n.in("norm_weight"), n.in("norm_bias"), centres_, eps_};
}

Ending Linear::ending(Node n, std::size_t layer, const Tensor& gate) const {
  const Tensor& bias = n.raw().inputs[layers_[layer].bias];
  if (layer > 0) return {gated_ ? gate : n.raw().outputs[layer], bias};
  return {n.out(), bias, gated_ ? gate : kAbsent, fused_ ? n.in("residual") : kAbsent, activation_};
}

void Linear::spread(Node n) const {
  if (!backward_) spread_rows(gpu_, input(n), n.scratch());
}

void Linear::multiply(Node n, std::size_t layer, const Tensor& gate) const {
  Matrix matrix = layers_[layer].matrix;
  matrix.at(n, layers_[layer].bias + 1);
  if (backward_) return multiply_backward(gpu_, n.in("x"), matrix, ending(n, layer, gate));
  multiply_spread(gpu_, n.scratch(), rows(n.out()), matrix, ending(n, layer, gate), experts(n),
                  stack_);
}

void Linear::run(Node n) {
  spread(n);
  for (std::size_t layer = layers_.size(); layer-- > 0;) multiply(n, layer, /*gate=*/n.out());
}

void add_products(Launchers& table) {
  const auto bytes_of_row = [](Node n) { return bytes_of_spread(n.in("a")); };
  const auto bytes_of_narrow = [](Node n) { return rows(n.out()) * lora_rank(n) * kFloatBytes; };
  table.insert({{"matmul", {.run = matmul, .scratch_bytes = bytes_of_row}},
                {"quantized_embedding", {quantized_embedding}},
                {"dequantize_4bit", {dequantize_4bit}},
                {"add_lora", {.run = add_lora, .scratch_bytes = bytes_of_narrow}}});
  for (const char* op : {"quantized_matmul", "routed_matmul", "fused_linear"}) {
    table[op].prepare = [](Driver& gpu, Node n) -> std::unique_ptr<Kernel> {
      return std::make_unique<Linear>(gpu, n);
    };
  }
}

}  // namespace anybit::ext::gpu
