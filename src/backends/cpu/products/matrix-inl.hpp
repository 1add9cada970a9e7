// The weights of a product, whatever their format. A `Matrix` joins a format with a *packer*, which
// makes bricks of the stored tensors. Constant weights are packed once. Others are packed brick by
// brick as they are used, which gives the same bits and needs no second copy.
#if defined(ANYBIT_CPU_PRODUCTS_MATRIX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_MATRIX_INL
#undef ANYBIT_CPU_PRODUCTS_MATRIX_INL
#else
#define ANYBIT_CPU_PRODUCTS_MATRIX_INL
#endif

#include <memory>
#include <utility>

#include "backends/cpu/products/loop-inl.hpp"
#include "backends/cpu/products/packing-inl.hpp"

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

class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual Preparer preparer() const = 0;
  /// False where packing widens the weights, which would cost memory.
  virtual bool packs_in_advance() const = 0;
  virtual Tensor pack(const StoredMatrix& stored) const = 0;
  /// One task, from `packed` unless that is null.
  virtual void multiply(const StoredMatrix& stored, const Tensor* packed, const Task& task,
                        const std::byte* prepared, Word* totals) const = 0;
};

/// `make_packer(stored)` gives a function `(panel, brick, count, out)` that packs `count` bricks,
/// at most kPackedTogether. If it `kKeepsWords`, the stored codes are a matrix of the format's
/// words, with a row for each column of the output.
template <Format F, bool kKeepsWords, class MakePacker>
class MatrixOf final : public Matrix {
 public:
  MatrixOf(const ops::QuantizedMatmul& op, const F& format, int scale_rows, MakePacker make_packer)
      : format_(format),
        scale_rows_(scale_rows),
        width_(op.width()),
        bricks_(ceil_div(op.depth(), kBrickDepth)),
        make_packer_(std::move(make_packer)) {}

  Preparer preparer() const override {
    return {sizeof(ChunkOf<F>), prepare_floats<typename F::Arithmetic>};
  }
  bool packs_in_advance() const override { return kKeepsWords; }

  Tensor pack(const StoredMatrix& stored) const override {
    const std::int64_t panels = ceil_div(width_, kPanel);
    Tensor packed = Tensor::empty(DType::f32, {panels, bricks_, stride()});
    const auto packer = make_packer_(stored);
    parallel_for(panels, grain_for(bricks_ * stride()), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t panel = begin; panel < end; ++panel) {
        for (std::int64_t brick = 0; brick < bricks_; brick += kRun)
          pack_run(packer, panel, brick,
                   packed.data<Word>() + (panel * bricks_ + brick) * stride());
      }
    });
    return packed;
  }

  void multiply(const StoredMatrix& stored, const Tensor* packed, const Task& task,
                const std::byte* prepared, Word* totals) const override {
    const auto multiply_from = [&](BrickSource source) {
      multiply_panel(format_, scale_rows_, source, task, prepared, totals);
    };
    if (packed != nullptr) {
      const Word* words = packed->data<Word>();
      // The bricks that have enough behind them to prefetch.
      const std::int64_t followed = packed->shape()[0] * bricks_ - kPrefetchBricks;
      return multiply_from([&](std::int64_t brick, Word* /*buffer*/) {
        const std::int64_t index = task.panel * bricks_ + brick;
        const Word* first = words + index * stride();
        return index < followed ? BrickRun{first, first + kPrefetchWords, followed - index}
                                : BrickRun{first, nullptr, bricks_};
      });
    }
    const auto packer = make_packer_(stored);
    const StoredRows rows(stored.codes, width_);
    multiply_from([&](std::int64_t brick, Word* buffer) HWY_ATTR {
      if (brick % kRun == 0) pack_run(packer, task.panel, brick, buffer);
      return BrickRun{buffer + brick % kRun * stride(),
                      kKeepsWords ? rows.upcoming<F>(task.panel, brick) : nullptr,
                      kRun - brick % kRun};
    });
  }

 private:
  static constexpr std::int64_t kRun = kPackedTogether<F>;
  /// How far ahead of the arithmetic packed weights are fetched.
  static constexpr std::int64_t kPrefetchWords = 1024;
  static constexpr std::int64_t kPrefetchBricks = ceil_div(kPrefetchWords, brick_words<F>(0));

  std::int64_t stride() const { return brick_words<F>(scale_rows_); }

  template <class Packer>
  HWY_NOINLINE void pack_run(const Packer& packer, std::int64_t panel, std::int64_t brick,
                             Word* out) const {
    packer(panel, brick, kRun == 1 ? 1 : std::min(kRun, bricks_ - brick), out);
  }

  F format_;
  int scale_rows_;
  std::int64_t width_;
  std::int64_t bricks_;
  MakePacker make_packer_;
};

template <bool kKeepsWords, Format F, class MakePacker>
std::unique_ptr<Matrix> make_matrix(const ops::QuantizedMatmul& op, const F& format, int scale_rows,
                                    MakePacker make_packer) {
  return std::make_unique<MatrixOf<F, kKeepsWords, MakePacker>>(op, format, scale_rows,
                                                                std::move(make_packer));
}

/// For codes with scales. They stay as narrow as they are stored until they are in a register,
/// where a decoded weight of `unit` stands for the scale.
template <Format F>
std::unique_ptr<Matrix> scaled_matrix(const ops::QuantizedMatmul& op, const F& format, float unit) {
  const int scale_rows = ScalePacker::rows_for(op.format);
  return make_matrix<true>(op, format, scale_rows, [=](const StoredMatrix& in) {
    return [rows = StoredRows(in.codes, op.width()), scales = ScalePacker(op, in, unit),
            stride = brick_words<F>(scale_rows)](std::int64_t panel, std::int64_t brick,
                                                 std::int64_t count, Word* out) HWY_ATTR {
      rows.template pack<F>(panel, brick, out, count, stride);
      scales.template pack<F>(panel, brick, count, out);
    };
  });
}

/// One function for each family, in a file of its name. They take only forward products, and
/// `lookup_matrix` only those in which no brick's row of scales would span two groups.
std::unique_ptr<Matrix> float_matrix(const ops::QuantizedMatmul& op, DType dtype);
std::unique_ptr<Matrix> lookup_matrix(const ops::QuantizedMatmul& op);
std::unique_ptr<Matrix> byte_matrix(const ops::QuantizedMatmul& op);
/// Any other product: each brick is dequantized to f32 first.
std::unique_ptr<Matrix> dequantizing_matrix(const ops::QuantizedMatmul& op, DType codes);

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
