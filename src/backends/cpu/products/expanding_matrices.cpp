// The matrices of the families `vectors` and `ternary`. expanders-inl.hpp has their layout.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/expanding_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/matrix-inl.hpp"
#include "backends/cpu/products/vector_expanders-inl.hpp"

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
void lend([[maybe_unused]] const std::byte* grid, FunctionRef<void(Expand)> use) {
  if constexpr (std::is_empty_v<E>) {
    use([](const Expansion& work) { E::expand(work); });
  } else {
    const E expander(grid);
    use([&](const Expansion& work) { expander.expand(work); });
  }
}

template <class E>
constexpr Expander kExpander{E::kWords, lend<E>};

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

/// F reads bytes that are `added` more than the entries of the codebook. The expander writes G.
template <Format F, Format G>
class ExpandingMatrix final : public Matrix {
 public:
  ExpandingMatrix(const ops::QuantizedMatmul& op, int added)
      : Matrix(op, QuadNibbles<F>({}, 0), SpanScales(op, op.format.unit), true, op.format.bits),
        format_(codebook_of(op.format), added),
        expander_(expander_for(op.format)),
        grouping_(grouping_of(op, added)),
        bits_(op.format.bits) {}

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
    HWY_ALIGN Word words[kSpanBricks * kBrickWords<G>];
    BrickRun run = source(task.first_brick);
    expander_.lend(run.grid, [&](Expand expand) {
      const auto expanded = [&](std::int64_t brick) {
        if (brick != task.first_brick) run = source(brick);
        const std::int64_t count = std::min(run.count, task.bricks - brick);
        for (std::int64_t i = 0; i < count; ++i) {
          expand({reinterpret_cast<const std::uint8_t*>(run.words) + i * brick_bytes(),
                  reinterpret_cast<const std::uint8_t*>(run.ahead()) + i * brick_bytes(),
                  words + i * kBrickWords<G>});
        }
        return BrickRun{words, nullptr, count, run.scales};
      };
      if constexpr (std::is_same_v<G, QuadNibbles<F>>) {
        multiply_panel(format_, expanded, task, prepared, totals);
      } else {
        const G format(format_, run.grid, 1 << VectorCodes(bits_).index_bits);
        multiply_panel(format, expanded, task, prepared, totals);
      }
    });
  }

 private:
  QuadNibbles<F> format_;
  Expander expander_;
  Grouping grouping_;
  std::int64_t bits_;
};

template <Format F>
std::unique_ptr<Matrix> expanding_into(const ops::QuantizedMatmul& op, int added = 0) {
#if !ANYBIT_VNNI
  if (op.format.family == Family::vectors && VectorCodes(op.format.bits).length == 8)
    return std::make_unique<ExpandingMatrix<F, GridIndices<F, 8>>>(op, added);
  if (op.format.family == Family::vectors)
    return std::make_unique<ExpandingMatrix<F, GridIndices<F, 4>>>(op, added);
#endif
  return std::make_unique<ExpandingMatrix<F, QuadNibbles<F>>>(op, added);
}

}  // namespace

std::unique_ptr<Matrix> expanding_matrix(const ops::QuantizedMatmul& op,
                                         [[maybe_unused]] Extensions extensions) {
#if ANYBIT_BYTE_PRODUCTS
  if (op.precision == Precision::fastest && extensions.dot_products)
    return expanding_into<Decoded<ByteRoute>>(op, kByteOffset);
#endif
#if ANYBIT_SHORT_SUMS
  if (op.precision == Precision::fastest) {
    const auto size = [](float entry) { return std::fabs(entry); };
    const auto largest = static_cast<int>(size(std::ranges::max(op.format.codebook, {}, size)));
    if (ShortSumRoute::holds(grouping_of(op, largest)))
      return expanding_into<Decoded<ShortSumRoute>>(op, largest);
    return expanding_into<Decoded<WideningRoute>>(op, largest);
  }
#endif
  if (op.precision != Precision::exact) return expanding_into<Int8Format<IntegerRoute>>(op);
  return expanding_into<Int8Format<FloatRoute>>(op);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
