// The basic ops.
#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {
namespace {

template <Function kFunction>
void map(Driver& gpu, Node n) {
  const Function function =
      kFunction == Function::gelu && n.flag("tanh_approximation") ? Function::gelu_tanh : kFunction;
  constexpr bool kBinary = kFunction >= Function::add;
  constexpr bool kClamps = kFunction == Function::clamp;
  const auto setting = [&](const char* name) { return n.has(name) ? n.real(name) : 0; };
  gpu.launch("map_elements", groups_for(size(n.out())), n.in(kBinary ? "a" : "x"),
             kBinary ? n.in("b") : kAbsent, n.out(), size(n.out()), function,
             setting(kFunction == Function::soft_cap ? "cap"
                     : kClamps                       ? "most"
                                                     : "limit"),
             setting(kClamps ? "least" : "alpha"));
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
  const Tensor& values = n.in("values");
  identity(gpu, n);
  gpu.launch("scatter_reduce", groups_for(size(values)), n.in("index"), values, n.out(),
             size(values), product(values, 1, values.rank),
             choice<int>(n.text("reduction"), {"sum", "min", "max", "and", "or", "xor"}));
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
  const Normed normed{n.in("x"), n.in("weight"), kCentre ? n.in("bias") : kAbsent, kCentre,
                      n.real("eps")};
  gpu.launch("normalize_rows", rows(normed.x), normed.parameters(), n.out());
}

void scale_columns(Driver& gpu, Node n) {
  gpu.launch("scale_columns", groups_for(size(n.out())), n.in("x"), n.in("weight"), n.in("bias"),
             n.out(), size(n.out()), columns(n.out()));
}

void gather_columns(Driver& gpu, Node n) {
  gpu.launch("gather_columns", groups_for(size(n.out())), n.in("x"), n.in("columns"), n.out(),
             size(n.out()), columns(n.in("x")), columns(n.out()));
}

void choose_experts(Driver& gpu, Node n) {
  const Tensor& scores = n.in("scores");
  gpu.launch("choose_experts", rows(scores), scores, n.in("factors"), n.in("shares"),
             n.out("experts"), n.out("weights"), columns(scores), n.integer("slots"),
             n.flag("renormalize"), n.real("eps"), n.integer("groups"), n.integer("best_groups"));
}

void mix_experts(Driver& gpu, Node n) {
  gpu.launch("mix_experts", groups_for(size(n.out())), n.in("y"), n.in("weights"), n.out(),
             size(n.out()), columns(n.in("weights")), columns(n.out()));
}

void shortlist(Driver& gpu, Node n) {
  gpu.launch("shortlist", size(n.out("rest")), n.in("x"), n.out("values"), n.out("columns"),
             n.out("rest"), columns(n.in("x")), n.integer("parts"), n.integer("kept"));
}

}  // namespace

void add_float_ops(Launchers& table) {
  table.insert({{"identity", {identity}},
                {"reshape", {identity}},
                {"cast", {cast}},
                {"relu", {map<Function::relu>}},
                {"silu", {map<Function::silu>}},
                {"gelu", {map<Function::gelu>}},
                {"sigmoid", {map<Function::sigmoid>}},
                {"signed_root", {map<Function::signed_root>}},
                {"soft_cap", {map<Function::soft_cap>}},
                {"clamp", {map<Function::clamp>}},
                {"clamped_swiglu", {map<Function::clamped_swiglu>}},
                {"add", {map<Function::add>}},
                {"mul", {map<Function::mul>}},
                {"softmax", {softmax}},
                {"rms_norm", {normalize<false>}},
                {"layer_norm", {normalize<true>}},
                {"scale_columns", {scale_columns}},
                {"gather_columns", {gather_columns}},
                {"choose_experts", {choose_experts}},
                {"mix_experts", {mix_experts}},
                {"shortlist", {shortlist}},
                {"transpose", {transpose}},
                {"slice", {slice}},
                {"embedding", {embedding}}});
  table["scatter_reduce"] = {scatter_reduce, [](Features features, Node n) {
                               return n.in("x").dtype == ANYBIT_PLUGIN_I64 && !features.atomics_64
                                          ? "the device has no 64-bit atomics"
                                          : nullptr;
                             }};
}

}  // namespace anybit::ext::gpu
