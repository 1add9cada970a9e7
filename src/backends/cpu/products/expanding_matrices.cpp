// The matrices of the families `vectors` and `ternary`. expanders-inl.hpp has their layout.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/expanding_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/expanders-inl.hpp"
#include "backends/cpu/products/matrix-inl.hpp"
#include "backends/cpu/products/nibble_formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

using Expand = FunctionRef<void(const Expansion&)>;

/// An expander, whatever its type.
struct Expander {
  std::int64_t words;
  /// Makes it for the length of a task.
  void (*lend)(const std::byte* grid, FunctionRef<void(Expand)> use);
};

template <class E>
constexpr Expander kExpander{E::kWords, [](const std::byte* grid, FunctionRef<void(Expand)> use) {
                               const E expander(grid);
                               use([&](const Expansion& work) { expander.expand(work); });
                             }};

template <std::size_t kIndex = 0>
Expander expander_for(const WeightFormat& format) {
  if constexpr (kIndex == VectorCodes::kBits.size()) {
    return kExpander<TernaryExpander>;
  } else {
    constexpr int kBits = VectorCodes::kBits[kIndex];
    return format.bits == kBits ? kExpander<VectorExpander<kBits>>
                                : expander_for<kIndex + 1>(format);
  }
}

/// One brick of a panel. Past the matrix's edge, it is zeros.
void pack_runs(const StoredRows& rows, std::int64_t run_bytes, std::int64_t words,
               std::int64_t panel, std::int64_t brick, std::uint8_t* HWY_RESTRICT out) {
  const std::int64_t columns = std::min(kPanel, rows.rows - panel * kPanel);
  if (columns < kPanel) std::fill_n(out, run_bytes * kPanel, 0);
  for (std::int64_t column = 0; column < columns; ++column) {
    const std::uint8_t* run =
        rows.data + (panel * kPanel + column) * rows.row_bytes + brick * run_bytes;
    for (std::int64_t word = 0; word < words; ++word)
      std::memcpy(out + 4 * (word * kPanel + column), run + 4 * word, 4);
    std::uint8_t* place = out + place_in_byte_row(column);
    for (std::int64_t byte = 4 * words; byte < run_bytes; ++byte) place[byte * kPanel] = run[byte];
  }
}

/// With the bit that an expander leaves in the codes of long vectors.
Codebook codebook_of(const WeightFormat& format) {
  Codebook entries = format.codebook;
  for (std::size_t code = 0; code < entries.size(); ++code) {
    if (format.family == Family::vectors && VectorCodes(format.bits).length == 8)
      entries[code] = format.codebook[code & 11];
  }
  return entries;
}

/// F reads bytes that are `added` more than the entries of the codebook.
template <Format F>
class ExpandingMatrix final : public Matrix {
 public:
  explicit ExpandingMatrix(const ops::QuantizedMatmul& op, int added = 0)
      : Matrix(op, QuadNibbles<F>({}, 0), SpanScales(op, op.format.unit), true, op.format.bits),
        format_(codebook_of(op.format), added),
        expander_(expander_for(op.format)),
        grouping_(grouping_of(op, added)) {}

  Preparer preparer() const override { return preparer_of<typename F::Arithmetic>(grouping_); }

 protected:
  void with_packer(const StoredMatrix& stored, FunctionRef<void(Packer)> use) const override {
    const StoredRows rows(stored.codes, width());
    use([&](std::int64_t panel, std::int64_t brick, std::int64_t count, Word* out) {
      for (std::int64_t i = 0; i < count; ++i) {
        pack_runs(rows, brick_bytes() / kPanel, expander_.words, panel, brick + i,
                  reinterpret_cast<std::uint8_t*>(out) + i * brick_bytes());
      }
    });
  }

  void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                       Word* totals) const override {
    if (task.first_brick == task.bricks) return void(std::fill_n(totals, task.rows * kPanel, 0.0F));
    HWY_ALIGN Word nibbles[kSpanBricks * kBrickWords<QuadNibbles<F>>];
    BrickRun run = source(task.first_brick);
    expander_.lend(run.grid, [&](Expand expand) {
      const auto expanded = [&](std::int64_t brick) {
        if (brick != task.first_brick) run = source(brick);
        const std::int64_t count = std::min(run.count, task.bricks - brick);
        for (std::int64_t i = 0; i < count; ++i) {
          expand({reinterpret_cast<const std::uint8_t*>(run.words) + i * brick_bytes(),
                  reinterpret_cast<const std::uint8_t*>(run.ahead()) + i * brick_bytes(),
                  nibbles + i * kBrickWords<QuadNibbles<F>>});
        }
        return BrickRun{nibbles, nullptr, count, run.scales};
      };
      multiply_panel(format_, expanded, task, prepared, totals);
    });
  }

 private:
  QuadNibbles<F> format_;
  Expander expander_;
  Grouping grouping_;
};

}  // namespace

std::unique_ptr<Matrix> expanding_matrix(const ops::QuantizedMatmul& op,
                                         [[maybe_unused]] Extensions extensions) {
#if ANYBIT_BYTE_PRODUCTS
  if (op.precision == Precision::fastest && extensions.dot_products)
    return std::make_unique<ExpandingMatrix<Decoded<ByteRoute>>>(op, kByteOffset);
#endif
#if ANYBIT_SHORT_SUMS
  if (op.precision == Precision::fastest) {
    const auto size = [](float entry) { return std::fabs(entry); };
    const auto largest = static_cast<int>(size(std::ranges::max(op.format.codebook, {}, size)));
    if (ShortSumRoute::holds(grouping_of(op, largest)))
      return std::make_unique<ExpandingMatrix<Decoded<ShortSumRoute>>>(op, largest);
    return std::make_unique<ExpandingMatrix<Decoded<WideningRoute>>>(op, largest);
  }
#endif
  if (op.precision != Precision::exact)
    return std::make_unique<ExpandingMatrix<Int8Format<IntegerRoute>>>(op);
  return std::make_unique<ExpandingMatrix<Int8Format<FloatRoute>>>(op);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
