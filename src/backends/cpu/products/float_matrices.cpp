// The family `floats`, and weights that are dequantized to floats as they are packed.
#include <algorithm>
#include <cstring>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/float_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/matrix-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

// A reader gives any run of weights within a stored row as f32: `read(row, column, count, out)`.
// `prefetch(row, column)` may be past the matrix's end.

template <class T>
class FloatReader {
 public:
  FloatReader(const ops::QuantizedMatmul& op, const StoredMatrix& in)
      : weights_(in.codes.data<T>()), rows_(op.shape[0]), columns_(op.shape[1]) {}
  void read(std::int64_t row, std::int64_t column, std::int64_t count, float* out) const {
    convert_floats(weights_ + row * columns_ + column, count, out);
  }
  void prefetch(std::int64_t row, std::int64_t column) const {
    if (row + 1 >= rows_ || columns_ < kPanel) return;
    for (std::int64_t i = 0; i < kPanel; i += 16)
      prefetch_here(weights_ + row * columns_ + column + i);
  }

 private:
  const T* weights_;
  std::int64_t rows_;
  std::int64_t columns_;
};

class LookupReader {
 public:
  LookupReader(const ops::QuantizedMatmul& op, const StoredMatrix& in)
      : nibbles_(op.format, in), columns_(op.shape.columns()) {}
  void read(std::int64_t row, std::int64_t column, std::int64_t count, float* out) const {
    nibbles_.read(row * columns_ + column, count, out);
  }
  void prefetch(std::int64_t row, std::int64_t column) const {
    nibbles_.prefetch(row * columns_ + column);
  }

 private:
  NibbleReader nibbles_;
  std::int64_t columns_;
};

class ByteReader {
 public:
  ByteReader(const ops::QuantizedMatmul& op, const StoredMatrix& in)
      : op_(op),
        codes_(in.codes.data<std::int8_t>()),
        scales_(op.format, in),
        group_of_(op.format, op.shape[1]) {}
  /// `column` is where a panel begins.
  void read(std::int64_t row, std::int64_t column, std::int64_t count, float* out) const {
    const std::int64_t step = op_.format.group == 0 ? count : op_.format.group;
    for (std::int64_t i = 0; i < count; i += step) {
      const float scale = scales_[group_of_(row, column + i)] / op_.format.unit;
      scale_ints(codes_ + row * op_.shape[1] + column + i, std::min(step, count - i), scale,
                 out + i);
    }
  }
  void prefetch(std::int64_t row, std::int64_t column) const {
    prefetch_here(codes_ + std::min(row, op_.shape[0] - 1) * op_.shape[1] + column);
  }

 private:
  const ops::QuantizedMatmul& op_;
  const std::int8_t* codes_;
  BlockScales scales_;
  GroupIndex group_of_;
};

/// x · W: the stored rows run along the output, so they are read straight into a brick.
template <class Reader>
void read_backward(const ops::QuantizedMatmul& op, const Reader& reader, std::int64_t panel,
                   std::int64_t brick, Word* out) {
  const std::int64_t rows = std::min(kBrickDepth, op.depth() - brick * kBrickDepth);
  const std::int64_t columns = std::min(kPanel, op.width() - panel * kPanel);
  if (rows < kBrickDepth || columns < kPanel) std::fill_n(out, kBrickDepth * kPanel, 0.0F);
  for (std::int64_t i = 0; i < rows; ++i) {
    reader.prefetch((brick + 1) * kBrickDepth + i, panel * kPanel);
    reader.read(brick * kBrickDepth + i, panel * kPanel, columns, out + i * kPanel);
  }
}

/// x · Wᵀ: they are transposed.
template <class Reader>
void read_forward(const ops::QuantizedMatmul& op, const Reader& reader, std::int64_t panel,
                  std::int64_t brick, Word* out) {
  const std::int64_t count = std::min(kBrickDepth, op.depth() - brick * kBrickDepth);
  for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
    const std::int64_t row = panel * kPanel + lane;
    float rows[kLanes][kBrickDepth];
    if (count < kBrickDepth || row + kLanes > op.width()) std::memset(rows, 0, sizeof(rows));
    for (std::int64_t i = 0; i < std::min(kLanes, op.width() - row); ++i)
      reader.read(row + i, brick * kBrickDepth, count, rows[i]);
    pack_words<DenseFormat<float>>(reinterpret_cast<const std::uint8_t*>(rows), sizeof(rows[0]),
                                   out + lane);
  }
}

template <class Reader, auto kReadBrick>
class DequantizingMatrix final : public Matrix {
 public:
  explicit DequantizingMatrix(const ops::QuantizedMatmul& op)
      : Matrix(op, DenseFormat<float>(), {}, false), op_(op) {}
  Preparer preparer() const override { return preparer_of<FloatRoute>(); }

 protected:
  void with_packer(const StoredMatrix& stored, FunctionRef<void(Packer)> use) const override {
    const Reader reader(op_, stored);
    use([&](std::int64_t panel, std::int64_t brick, std::int64_t /*count*/, Word* out)
            HWY_ATTR { kReadBrick(op_, reader, panel, brick, out); });
  }
  void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                       Word* totals) const override {
    multiply_panel(DenseFormat<float>(), source, task, prepared, totals);
  }

 private:
  ops::QuantizedMatmul op_;
};

/// A brick of floats as one of the 16-bit route: 32 words of weights, and then one with their
/// scale.
void round_brick(const Word* HWY_RESTRICT floats, Word* HWY_RESTRICT out) {
  constexpr float kLimit = IntegerRoute::kWeightLimit;
  for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
    const auto row = [&](std::int64_t i)
                         HWY_ATTR { return hn::Load(df, floats + i * kPanel + lane); };
    Ints largest = bits_of(splat(0x1p-110F));
    for (std::int64_t i = 0; i < kBrickDepth; ++i)
      largest = hn::Max(largest, magnitude_bits(row(i)));
    const Floats absmax = hn::BitCast(df, largest);
    const Floats inverse = hn::Div(splat(kLimit), absmax);
    const auto rounded = [&](std::int64_t i) HWY_ATTR {
      return bits_of(hn::MulAdd(row(i), inverse, splat(Rounding::kShift)));
    };
    for (std::int64_t step = 0; step < IntegerRoute::kSteps; ++step) {
      const std::int64_t first = 2 * step - (step & 1);
      const Ints pair =
          hn::Or(hn::And(rounded(first), splat_int(0xFFFF)), hn::ShiftLeft<16>(rounded(first + 2)));
      hn::Store(hn::BitCast(df, pair), df, out + step * kPanel + lane);
    }
    hn::Store(hn::Mul(absmax, splat(1 / kLimit)), df, out + IntegerRoute::kSteps * kPanel + lane);
  }
}

/// For `rounds_floats`.
template <class Reader, auto kReadBrick>
class RoundedMatrix final : public Matrix {
 public:
  explicit RoundedMatrix(const ops::QuantizedMatmul& op)
      : Matrix(op, WithScale(), {}, !op.backward), op_(op) {}
  Preparer preparer() const override { return preparer_of<IntegerRoute>(); }

 protected:
  void with_packer(const StoredMatrix& stored, FunctionRef<void(Packer)> use) const override {
    const Reader reader(op_, stored);
    use([&](std::int64_t panel, std::int64_t brick, std::int64_t /*count*/, Word* out) HWY_ATTR {
      HWY_ALIGN Word floats[kBrickDepth * kPanel];
      kReadBrick(op_, reader, panel, brick, floats);
      round_brick(floats, out);
    });
  }
  void multiply_bricks(BrickSource source, const Task& task, const std::byte* prepared,
                       Word* totals) const override {
    const auto one_by_one = [&](std::int64_t brick) {
      const BrickRun run = source(brick);
      return BrickRun{run.words, run.upcoming, 1, {run.words + IntegerRoute::kSteps * kPanel}};
    };
    multiply_panel(Decoded<IntegerRoute>(), one_by_one, task, prepared, totals);
  }

 private:
  struct WithScale : Decoded<IntegerRoute> {
    static constexpr int kWords = IntegerRoute::kSteps + 1;
  };

  ops::QuantizedMatmul op_;
};

bool rounds(const ops::QuantizedMatmul& op) {
  return op.rounds_floats && op.precision != Precision::exact;
}

template <class Reader>
std::unique_ptr<Matrix> backward_matrix(const ops::QuantizedMatmul& op) {
  if (rounds(op)) return std::make_unique<RoundedMatrix<Reader, read_backward<Reader>>>(op);
  return std::make_unique<DequantizingMatrix<Reader, read_backward<Reader>>>(op);
}

}  // namespace

std::unique_ptr<Matrix> float_matrix(const ops::QuantizedMatmul& op, DType dtype) {
  return visit_floating(dtype, [&]<class T>(T) -> std::unique_ptr<Matrix> {
    if (!rounds(op)) return make_matrix(op, DenseFormat<T>());
    return std::make_unique<RoundedMatrix<FloatReader<T>, read_forward<FloatReader<T>>>>(op);
  });
}

std::unique_ptr<Matrix> dequantizing_matrix(const ops::QuantizedMatmul& op, DType codes) {
  const Family family = op.format.family;
  if (!op.backward)  // Groups straddle the stored rows.
    return std::make_unique<DequantizingMatrix<LookupReader, read_forward<LookupReader>>>(op);
  if (family == Family::lookup) return backward_matrix<LookupReader>(op);
  if (family == Family::bytes) return backward_matrix<ByteReader>(op);
  return visit_floating(codes, [&]<class T>(T) { return backward_matrix<FloatReader<T>>(op); });
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
