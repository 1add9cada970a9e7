// The basic and transformer ops.
#include <algorithm>
#include <cmath>

#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {
namespace {

/// As in kernels/elementwise.cl.
enum class Function : std::uint8_t { relu, silu, gelu, gelu_tanh, add, mul };

template <Function kFunction>
void map(Driver& gpu, Node n) {
  const Function function =
      kFunction == Function::gelu && n.flag("tanh_approximation") ? Function::gelu_tanh : kFunction;
  constexpr bool kBinary = kFunction >= Function::add;
  gpu.launch("map_elements", groups_for(size(n.out())), n.in(kBinary ? "a" : "x"),
             kBinary ? n.in("b") : kAbsent, n.out(), size(n.out()), function);
}

void identity(Driver& gpu, Node n) {
  const std::int64_t count = size(n.out());
  gpu.launch("slice_columns", groups_for(count), n.in("x"), n.out(), count, count, 0, count);
}

void cast(Driver& gpu, Node n) {
  gpu.launch("cast_elements", groups_for(size(n.out())), n.in("x"), n.out(), size(n.out()));
}

void slice(Driver& gpu, Node n) {
  gpu.launch("slice_columns", groups_for(size(n.out())), n.in("x"), n.out(), size(n.out()),
             columns(n.in("x")), n.integer("first"), n.integer("count"));
}

void transpose(Driver& gpu, Node n) {
  const Tensor& x = n.in("x");
  gpu.launch("transpose_tiles", ceil_div(rows(x), kTeam) * ceil_div(columns(x), kTeam), x, n.out(),
             rows(x), columns(x));
}

void embedding(Driver& gpu, Node n) {
  gpu.launch("embedding", groups_for(size(n.out())), n.in("table"), n.in("ids"), n.out(),
             size(n.out()), columns(n.out()));
}

void scatter_reduce(Driver& gpu, Node n) {
  constexpr std::array<std::string_view, 6> kReductions{"sum", "min", "max", "and", "or", "xor"};
  const Tensor& values = n.in("values");
  identity(gpu, n);
  gpu.launch("scatter_reduce", groups_for(size(values)), n.in("index"), values, n.out(),
             size(values), product(values, 1, values.rank),
             std::ranges::find(kReductions, n.text("reduction")) - kReductions.begin());
}

void softmax(Driver& gpu, Node n) {
  const Tensor& x = n.in("x");
  if (size(x) == 0) return;
  const std::int64_t dim = n.integer("dim") + (n.integer("dim") < 0 ? x.rank : 0);
  const std::int64_t length = x.shape[dim];
  gpu.launch("softmax", size(x) / length, x, n.out(), length, product(x, dim + 1, x.rank));
}

template <bool kCentre>
void normalize(Driver& gpu, Node n) {
  gpu.launch("normalize_rows", rows(n.in("x")), n.in("x"), n.in("weight"),
             kCentre ? n.in("bias") : kAbsent, n.out(), columns(n.in("x")), kCentre, n.real("eps"));
}

void matmul(Driver& gpu, Node n) {
  // In a dot product, b is one row of weights.
  launch_product(gpu, "dense", n.in("a").rank == 2, n.in("a"), kAbsent, n.out(), n.in("b"));
}

void linear(Driver& gpu, Node n) {
  launch_product(gpu, "dense", false, n.in("x"), n.in("bias"), n.out(), n.in("weight"));
}

void rope_table(Driver& gpu, Node n) {
  const std::int64_t count = size(n.out()) / 2;
  gpu.launch("rope_table", groups_for(count), n.in("positions"), n.in("frequencies"), n.out(),
             count, size(n.in("frequencies")));
}

void rope(Driver& gpu, Node n) {
  const std::int64_t pairs = size(n.out()) / 2;
  gpu.launch("rope", groups_for(pairs), n.in("x"), n.in("table"), n.out(), pairs,
             columns(n.in("x")), columns(n.in("table")));
}

void attention(Driver& gpu, Node n) {
  const std::int64_t kv_heads = n.in("key_cache").shape[1];
  const std::int64_t head_size = n.in("key_cache").shape[2];
  const std::int64_t heads = columns(n.in("q")) / head_size;
  gpu.launch("fill_cache", groups_for(size(n.in("k"))), n.in("k"), n.in("v"), n.in("key_cache"),
             n.in("value_cache"), n.in("start"), size(n.in("k")), kv_heads, head_size);
  gpu.launch("attend", rows(n.in("q")) * heads, n.in("q"), n.in("key_cache"), n.in("value_cache"),
             n.in("start"), n.out(), heads, kv_heads, head_size, n.integer("window"),
             n.has("scale") ? n.real("scale") : 1 / std::sqrt(static_cast<double>(head_size)));
}

}  // namespace

void add_float_ops(Launchers& table) {
  table.insert({{"identity", {identity}},
                {"reshape", {identity}},
                {"cast", {cast}},
                {"relu", {map<Function::relu>}},
                {"silu", {map<Function::silu>}},
                {"gelu", {map<Function::gelu>}},
                {"add", {map<Function::add>}},
                {"mul", {map<Function::mul>}},
                {"softmax", {softmax}},
                {"rms_norm", {normalize<false>}},
                {"layer_norm", {normalize<true>}},
                {"matmul", {matmul}},
                {"linear", {linear}},
                {"transpose", {transpose}},
                {"slice", {slice}},
                {"embedding", {embedding}},
                {"rope_table", {rope_table}},
                {"rope", {rope}}});
  table["attention"] = {
      attention, [](Features, Node n) {
        return n.in("key_cache").shape[2] > 2 * kWorkGroup ? "heads are larger than 256" : nullptr;
      }};
  table["scatter_reduce"] = {scatter_reduce, [](Features features, Node n) {
                               return n.in("x").dtype == ANYBIT_PLUGIN_I64 && !features.atomics_64
                                          ? "the device has no 64-bit atomics"
                                          : nullptr;
                             }};
}

}  // namespace anybit::ext::gpu
