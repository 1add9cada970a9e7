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
  gpu.launch("map_elements", groups_for(size(n.out())), n.in(0),
             kFunction >= Function::add ? n.in(1) : kAbsent, n.out(), size(n.out()), function);
}

void identity(Driver& gpu, Node n) {
  const std::int64_t count = size(n.out());
  gpu.launch("slice_columns", groups_for(count), n.in(0), n.out(), count, count, 0, count);
}

void cast(Driver& gpu, Node n) {
  gpu.launch("cast_elements", groups_for(size(n.out())), n.in(0), n.out(), size(n.out()));
}

void slice(Driver& gpu, Node n) {
  gpu.launch("slice_columns", groups_for(size(n.out())), n.in(0), n.out(), size(n.out()),
             columns(n.in(0)), n.integer("first"), n.integer("count"));
}

void transpose(Driver& gpu, Node n) {
  const Tensor& x = n.in(0);
  gpu.launch("transpose_tiles", ceil_div(rows(x), kTeam) * ceil_div(columns(x), kTeam), x, n.out(),
             rows(x), columns(x));
}

void embedding(Driver& gpu, Node n) {
  gpu.launch("embedding", groups_for(size(n.out())), n.in(0), n.in(1), n.out(), size(n.out()),
             columns(n.out()));
}

void scatter_reduce(Driver& gpu, Node n) {
  constexpr std::array<std::string_view, 6> kReductions{"sum", "min", "max", "and", "or", "xor"};
  const Tensor& values = n.in(2);
  identity(gpu, n);
  gpu.launch("scatter_reduce", groups_for(size(values)), n.in(1), values, n.out(), size(values),
             product(values, 1, values.rank),
             std::ranges::find(kReductions, n.text("reduction")) - kReductions.begin());
}

void softmax(Driver& gpu, Node n) {
  const Tensor& x = n.in(0);
  if (size(x) == 0) return;
  const std::int64_t dim = n.integer("dim") + (n.integer("dim") < 0 ? x.rank : 0);
  const std::int64_t length = x.shape[dim];
  gpu.launch("softmax", size(x) / length, x, n.out(), length, product(x, dim + 1, x.rank));
}

template <bool kCentre>
void normalize(Driver& gpu, Node n) {
  gpu.launch("normalize_rows", rows(n.in(0)), n.in(0), n.in(1), kCentre ? n.in(2) : kAbsent,
             n.out(), columns(n.in(0)), kCentre, n.real("eps"));
}

void matmul(Driver& gpu, Node n) {
  // In a dot product, b is one row of weights.
  launch_product(gpu, "dense", n.in(0).rank == 2, n.in(0), kAbsent, n.out(), n.in(1));
}

void linear(Driver& gpu, Node n) {
  launch_product(gpu, "dense", false, n.in(0), n.in(2), n.out(), n.in(1));
}

void rope_table(Driver& gpu, Node n) {
  const std::int64_t count = size(n.out()) / 2;
  gpu.launch("rope_table", groups_for(count), n.in(0), n.in(1), n.out(), count, size(n.in(1)));
}

void rope(Driver& gpu, Node n) {
  const std::int64_t pairs = size(n.out()) / 2;
  gpu.launch("rope", groups_for(pairs), n.in(0), n.in(1), n.out(), pairs, columns(n.in(0)),
             columns(n.in(1)));
}

void attention(Driver& gpu, Node n) {
  const std::int64_t kv_heads = n.in(3).shape[1];
  const std::int64_t head_size = n.in(3).shape[2];
  const std::int64_t heads = columns(n.in(0)) / head_size;
  gpu.launch("fill_cache", groups_for(size(n.in(1))), n.in(1), n.in(2), n.in(3), n.in(4), n.in(5),
             size(n.in(1)), kv_heads, head_size);
  gpu.launch("attend", rows(n.in(0)) * heads, n.in(0), n.in(3), n.in(4), n.in(5), n.out(), heads,
             kv_heads, head_size, n.integer("window"),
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
  table["attention"] = {attention, [](Features, Node n) {
                          return n.in(3).shape[2] > 2 * kGroup ? "heads are larger than 256"
                                                               : nullptr;
                        }};
  table["scatter_reduce"] = {scatter_reduce, [](Features features, Node n) {
                               return n.in(0).dtype == ANYBIT_PLUGIN_I64 && !features.atomics_64
                                          ? "the device has no 64-bit atomics"
                                          : nullptr;
                             }};
}

}  // namespace anybit::ext::gpu
