// Quantizing, and bitsandbytes' ops on 8-bit data.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {
namespace {

/// The structs of these names in kernels/.
constexpr std::int64_t kSortedCodebookBytes = 2048;

struct Codebook4 {
  std::array<float, 16> values;
  std::array<float, 16> midpoints;
  std::array<std::int32_t, 16> ascending;
};

struct AdamStep {
  float beta1, rest1, unbias1;
  float beta2, rest2, unbias2;
  float eps, lr, shrink, gnorm_scale;
  std::int32_t skip_zeros;
};

Codebook4 codebook_of(Node n) {
  const float* values = n.attribute("codebook").reals;
  Codebook4 book{};
  std::copy_n(values, 16, book.values.begin());
  std::iota(book.ascending.begin(), book.ascending.end(), 0);
  std::ranges::sort(book.ascending, {}, [&](int code) { return std::pair(values[code], code); });
  for (std::size_t i = 0; i < 15; ++i)
    book.midpoints[i] = (values[book.ascending[i]] + values[book.ascending[i + 1]]) / 2;
  return book;
}

int shift_of(Node n) {
  return std::countr_zero(static_cast<std::uint64_t>(n.integer("blocksize")));
}

void find_absmax(Driver& gpu, Node n) {
  gpu.launch("block_absmax", groups_for(size(n.out("absmax")) * kTeam), n.in("x"), n.out("absmax"),
             size(n.in("x")), shift_of(n));
}

void quantize_4bit(Driver& gpu, Node n) {
  find_absmax(gpu, n);
  gpu.launch("encode_4bit", groups_for(size(n.out())), n.in("x"), n.out("absmax"), n.out(),
             size(n.in("x")), shift_of(n), codebook_of(n));
}

void quantize_blockwise(Driver& gpu, Node n) {
  gpu.launch("sort_codebook", groups_for(256), n.in("code"), n.scratch(), 0);
  find_absmax(gpu, n);
  gpu.launch("encode_8bit", groups_for(size(n.out())), n.in("x"), n.out("absmax"), n.scratch(),
             n.out(), size(n.out()), shift_of(n));
}

void dequantize_blockwise(Driver& gpu, Node n) {
  gpu.launch("decode_8bit", groups_for(size(n.out())), n.in("codes"), n.in("absmax"), n.in("code"),
             n.in("offset"), n.out(), size(n.out()), shift_of(n));
}

std::int64_t groups_along_rows(const Tensor& out) {
  return ceil_div(rows(out), kProductRows) * ceil_div(columns(out), kTeams);
}

void int8_matmul(Driver& gpu, Node n) {
  gpu.launch("int8_product", groups_along_rows(n.out()), n.in("a"), n.in("b"), kAbsent, kAbsent,
             kAbsent, n.out(), rows(n.out()), columns(n.out()), columns(n.in("a")));
}

void int8_scaled_matmul(Driver& gpu, Node n) {
  gpu.launch("int8_product", groups_along_rows(n.out()), n.in("a"), n.in("b"), n.in("a_absmax"),
             n.in("b_absmax"), n.in("bias"), n.out(), rows(n.out()), columns(n.out()),
             columns(n.in("a")));
}

void adam_8bit(Driver& gpu, Node n) {
  const auto f = [](double value) { return static_cast<float>(value); };
  const auto unbias = [&](double beta) { return f(1 / (1 - std::pow(beta, n.integer("step")))); };
  const double beta1 = n.real("beta1");
  const double beta2 = n.real("beta2");
  const AdamStep step{f(beta1),
                      f(1 - beta1),
                      unbias(beta1),
                      f(beta2),
                      f(1 - beta2),
                      unbias(beta2),
                      f(n.real("eps")),
                      f(n.real("lr")),
                      f(1 - n.real("lr") * n.real("weight_decay")),
                      f(n.real("gnorm_scale")),
                      n.flag("skip_zeros")};
  gpu.launch("write_zero", 1, n.out());  // The norm of the update, which only `max_unorm` needs.
  gpu.launch("sort_codebook", groups_for(256), n.in("code1"), n.scratch(), 0);
  gpu.launch("sort_codebook", groups_for(256), n.in("code2"), n.scratch(), 1);
  gpu.launch("adam_8bit", size(n.in("absmax1")), n.in("grad"), n.in("param"), n.in("state1"),
             n.in("state2"), n.in("absmax1"), n.in("absmax2"), n.in("code1"), n.in("code2"),
             n.scratch(), size(n.in("param")), step);
}

const char* unless_exact(Features features, Node n) {
  if (n.has("centred") && n.flag("centred")) return "the mean needs double precision";
  return features.exact_arithmetic ? nullptr : kInexact;
}

const char* unless_adam_8bit(Features /*features*/, Node n) {
  const bool adam = n.text("optimizer") == "adam" || n.text("optimizer") == "lamb";
  return adam && n.in("state1").dtype == ANYBIT_PLUGIN_U8 && n.real("max_unorm") == 0
             ? nullptr
             : "it has only Adam with 8-bit state and no max_unorm";
}

const char* unless_sums_fit(Features /*features*/, Node n) {
  return columns(n.in("a")) < (kTeam << 16) ? nullptr : "a thread's sum might not fit 32 bits";
}

template <int kCount>
std::int64_t sorted_codebooks(Node /*node*/) {
  return kCount * kSortedCodebookBytes;
}

}  // namespace

void add_quantized_ops(Launchers& table) {
  table.insert({{"quantize_4bit", {quantize_4bit, unless_exact}},
                {"quantize_blockwise", {quantize_blockwise, unless_exact, sorted_codebooks<1>}},
                {"dequantize_blockwise", {dequantize_blockwise}},
                {"int8_matmul", {int8_matmul}},
                {"int8_scaled_matmul", {int8_scaled_matmul, unless_sums_fit}},
                {"optimizer_step", {adam_8bit, unless_adam_8bit, sorted_codebooks<2>}}});
}

}  // namespace anybit::ext::gpu
