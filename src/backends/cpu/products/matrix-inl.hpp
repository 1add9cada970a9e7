// The weights of a product, whatever their format. A `Matrix` joins a format with a *packer*, which
// makes bricks of the stored tensors. Constant weights are packed once. Others are packed span by
// span as they are used, which gives the same bits and needs no second copy.
#if defined(ANYBIT_CPU_PRODUCTS_MATRIX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_MATRIX_INL
#undef ANYBIT_CPU_PRODUCTS_MATRIX_INL
#else
#define ANYBIT_CPU_PRODUCTS_MATRIX_INL
#endif

#include <memory>
#include <utility>

#include "backends/cpu/products/loop-inl.hpp"
#include "backends/cpu/products/span_scales-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// What a route does to floating-point x. Matrices with equal ones can share the chunks.
struct Preparer {
  std::size_t chunk_bytes;
  Grouping grouping;
  void (*function)(const std::byte*, DType, std::int64_t, Grouping, std::byte*, std::int64_t);

  bool operator==(const Preparer& other) const = default;
  /// As `prepare_chunks`, from elements of `dtype`.
  void prepare(const std::byte* x, DType dtype, std::int64_t count, std::byte* out,
               std::int64_t stride) const {
    function(x, dtype, count, grouping, out, stride);
  }
};

template <Route R>
void prepare_floats(const std::byte* x, DType dtype, std::int64_t count, Grouping grouping,
                    std::byte* out, std::int64_t stride) {
  visit_floating(dtype, [&]<class T>(T) {
    prepare_chunks<R>(reinterpret_cast<const T*>(x), count, grouping,
                      reinterpret_cast<typename R::Chunk*>(out), stride);
  });
}

template <Route R>
Preparer preparer_of(const Grouping& grouping = {}) {
  return {sizeof(typename R::Chunk), WithGroups<R> || grouping.in_bytes ? grouping : Grouping{},
          prepare_floats<R>};
}

/// For a product whose decoded weights are `added` more than its codes, or than the entries of its
/// codebook.
inline Grouping grouping_of(const ops::QuantizedMatmul& op, int added = 0) {
  const int centre = op.format.family == Family::affine ? 1 << op.format.bits >> 1 : added;
  const bool centred = op.format.offset_storage == OffsetStorage::middle;
  return {Scales{.shift = SpanScales::shift_of(op)}.cuts(), added + (centred ? centre : 0), centre,
          op.precision == Precision::fastest};
}

class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual Preparer preparer() const = 0;
  /// False where packing widens the weights, which would cost memory.
  bool packs_in_advance() const { return keeps_words_; }
  /// Its dtype is that of the packed scales.
  Tensor pack(const StoredMatrix& stored) const;

  /// One task, from either form. The grid of `vectors` is never packed.
  void multiply(const Tensor& packed, const Tensor& grid, const Task& task,
                const std::byte* prepared, Word* totals) const;
  virtual void multiply(const StoredMatrix& stored, const Task& task, const std::byte* prepared,
                        Word* totals) const;

 protected:
  /// Writes the words of `count` bricks, at most kPackedTogether.
  using Packer =
      FunctionRef<void(std::int64_t panel, std::int64_t brick, std::int64_t count, Word* out)>;

  /// If it `keeps_words`, the stored codes have a row for each column of the output, with
  /// `column_bytes` for each brick.
  template <Format F>
  Matrix(const ops::QuantizedMatmul& op, const F& /*format*/, const SpanScales& scales,
         bool keeps_words, std::int64_t column_bytes = F::kWords * std::int64_t{sizeof(Word)})
      : scales_(scales),
        width_(op.width()),
        bricks_(ceil_div(op.depth(), kBrickDepth)),
        column_bytes_(column_bytes),
        together_(kPackedTogether<F>),
        keeps_words_(keeps_words) {}

  virtual void with_packer(const StoredMatrix& stored, FunctionRef<void(Packer)> use) const = 0;
  virtual void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                               Word* totals) const = 0;
  std::int64_t width() const { return width_; }
  std::int64_t brick_bytes() const { return column_bytes_ * kPanel; }

 private:
  /// Of one packed panel.
  std::int64_t panel_bytes(DType dtype) const;

  SpanScales scales_;
  std::int64_t width_;
  std::int64_t bricks_;
  std::int64_t column_bytes_;
  std::int64_t together_;
  bool keeps_words_;
};

/// Weights that stay as narrow as they are stored until they are in a register. There a decoded
/// weight of `unit` stands for its scale, if the format has scales, after `added` is taken off.
template <Format F>
class MatrixOf : public Matrix {
 public:
  explicit MatrixOf(const ops::QuantizedMatmul& op, const F& format = {}, float unit = 1,
                    int added = 0)
      : Matrix(op, format, F::kHasScales ? SpanScales(op, unit) : SpanScales(), true),
        format_(format),
        grouping_(grouping_of(op, added)) {}

  Preparer preparer() const override { return preparer_of<typename F::Arithmetic>(grouping_); }

 protected:
  void with_packer(const StoredMatrix& stored, FunctionRef<void(Packer)> use) const override {
    const StoredRows rows(stored.codes, width());
    use([&](std::int64_t panel, std::int64_t brick, std::int64_t count, Word* out)
            HWY_ATTR { rows.pack<F>(panel, brick, out, count); });
  }
  void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                       Word* totals) const override {
    multiply_panel(format_, source, task, prepared, totals);
  }
  const F& format() const { return format_; }

 private:
  F format_;
  Grouping grouping_;
};

template <Format F>
std::unique_ptr<Matrix> make_matrix(const ops::QuantizedMatmul& op, const F& format, float unit = 1,
                                    int added = 0) {
  return std::make_unique<MatrixOf<F>>(op, format, unit, added);
}

/// One function for each family, in a file of its name. They take only forward products, and
/// `lookup_matrix` only those in which no row of scales would lie across two groups. `byte_matrix`
/// is for `fp8` too, and `expanding_matrix` for `vectors` and `ternary`. Where bytes would be no
/// faster, `fastest` multiplies the same integers in 16 bits.
std::unique_ptr<Matrix> float_matrix(const ops::QuantizedMatmul& op, DType dtype);
std::unique_ptr<Matrix> lookup_matrix(const ops::QuantizedMatmul& op, Extensions extensions);
std::unique_ptr<Matrix> byte_matrix(const ops::QuantizedMatmul& op, Extensions extensions);
std::unique_ptr<Matrix> affine_matrix(const ops::QuantizedMatmul& op, Extensions extensions);
std::unique_ptr<Matrix> expanding_matrix(const ops::QuantizedMatmul& op, Extensions extensions);
/// Whether a backward product can read weights of this family as they are stored.
inline bool reads_backward(Family family) {
  return family == Family::floats || family == Family::lookup || family == Family::bytes;
}
/// Those backward products, and the rest of `lookup`: each brick is dequantized to f32 first.
std::unique_ptr<Matrix> dequantizing_matrix(const ops::QuantizedMatmul& op, DType codes);

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
