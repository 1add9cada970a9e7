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

/// What a route does to floating-point x. Matrices with the same one can share the chunks.
struct Preparer {
  std::size_t chunk_bytes;
  /// As `prepare_chunks`, from elements of `dtype`.
  void (*prepare)(const std::byte* x, DType dtype, std::int64_t count, std::byte* out,
                  std::int64_t stride);
};

template <Route R>
void prepare_floats(const std::byte* x, DType dtype, std::int64_t count, std::byte* out,
                    std::int64_t stride) {
  visit_floating(dtype, [&]<class T>(T) {
    prepare_chunks<R>(reinterpret_cast<const T*>(x), count,
                      reinterpret_cast<typename R::Chunk*>(out), stride);
  });
}

template <Route R>
Preparer preparer_of() {
  return {sizeof(typename R::Chunk), prepare_floats<R>};
}

class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual Preparer preparer() const = 0;
  /// False where packing widens the weights, which would cost memory.
  bool packs_in_advance() const { return keeps_words_; }
  /// Its dtype is that of the packed scales.
  Tensor pack(const StoredMatrix& stored) const;

  /// One task, from either form.
  void multiply(const Tensor& packed, const Task& task, const std::byte* prepared,
                Word* totals) const;
  void multiply(const StoredMatrix& stored, const Task& task, const std::byte* prepared,
                Word* totals) const;

 protected:
  /// Writes the words of `count` bricks, at most kPackedTogether.
  using Packer =
      FunctionRef<void(std::int64_t panel, std::int64_t brick, std::int64_t count, Word* out)>;

  /// If it `keeps_words`, the stored codes are a matrix of the format's words, with a row for each
  /// column of the output.
  template <Format F>
  Matrix(const ops::QuantizedMatmul& op, const F& /*format*/, const SpanScales& scales,
         bool keeps_words)
      : scales_(scales),
        width_(op.width()),
        bricks_(ceil_div(op.depth(), kBrickDepth)),
        words_(F::kWords),
        together_(kPackedTogether<F>),
        keeps_words_(keeps_words) {}

  virtual void with_packer(const StoredMatrix& stored, FunctionRef<void(Packer)> use) const = 0;
  virtual void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                               Word* totals) const = 0;
  std::int64_t width() const { return width_; }

 private:
  std::int64_t brick_bytes() const { return words_ * kPanel * std::int64_t{sizeof(Word)}; }
  /// Of one packed panel.
  std::int64_t panel_bytes(DType dtype) const;

  SpanScales scales_;
  std::int64_t width_;
  std::int64_t bricks_;
  std::int64_t words_;
  std::int64_t together_;
  bool keeps_words_;
};

/// Weights that stay as narrow as they are stored until they are in a register. There a decoded
/// weight of `unit` stands for its scale, if the format has scales.
template <Format F>
class MatrixOf : public Matrix {
 public:
  explicit MatrixOf(const ops::QuantizedMatmul& op, const F& format = {}, float unit = 1)
      : Matrix(op, format, F::kHasScales ? SpanScales(op, unit) : SpanScales(), true),
        format_(format) {}

  Preparer preparer() const override { return preparer_of<typename F::Arithmetic>(); }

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

 private:
  F format_;
};

template <Format F>
std::unique_ptr<Matrix> make_matrix(const ops::QuantizedMatmul& op, const F& format,
                                    float unit = 1) {
  return std::make_unique<MatrixOf<F>>(op, format, unit);
}

/// One function for each family, in a file of its name. They take only forward products, and
/// `lookup_matrix` only those in which no row of scales would lie across two groups. `byte_matrix`
/// is for `fp8` too.
std::unique_ptr<Matrix> float_matrix(const ops::QuantizedMatmul& op, DType dtype);
std::unique_ptr<Matrix> lookup_matrix(const ops::QuantizedMatmul& op);
std::unique_ptr<Matrix> byte_matrix(const ops::QuantizedMatmul& op);
std::unique_ptr<Matrix> affine_matrix(const ops::QuantizedMatmul& op);
/// Any other product: each brick is dequantized to f32 first.
std::unique_ptr<Matrix> dequantizing_matrix(const ops::QuantizedMatmul& op, DType codes);

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
