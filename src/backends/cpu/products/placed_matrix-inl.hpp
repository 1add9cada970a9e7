// A matrix as a kernel holds it: picked for its format, and packed once if it is constant.
#if defined(ANYBIT_CPU_PRODUCTS_PLACED_MATRIX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_PLACED_MATRIX_INL
#undef ANYBIT_CPU_PRODUCTS_PLACED_MATRIX_INL
#else
#define ANYBIT_CPU_PRODUCTS_PLACED_MATRIX_INL
#endif

#include <bitset>
#include <typeinfo>

#include "backends/cpu/products/matrix-inl.hpp"
#include "core/wired.hpp"
#include "ops/product_parts.hpp"
#include "runtime/weight_store.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

inline std::unique_ptr<Matrix> matrix_for(const ops::QuantizedMatmul& op, DType codes,
                                          Extensions extensions) {
  const WeightFormat& format = op.format;
  if (op.backward) return dequantizing_matrix(op, codes);
  if (format.family == Family::floats) return float_matrix(op, codes);
  if (format.family == Family::affine) return affine_matrix(op, extensions);
  if (format.codes_share_bits()) return expanding_matrix(op, extensions);
  if (format.family != Family::lookup) return byte_matrix(op, extensions);
  const bool regular = op.depth() % std::min(format.group, kBrickDepth) == 0;
  return regular ? lookup_matrix(op, extensions) : dequantizing_matrix(op, codes);
}

using Absorbed = std::bitset<ops::FusedLinear::inputs.size()>;

/// A matrix at these inputs of a node. If they are constants, it is packed once, in the weight
/// store, and the kernel absorbs them.
class PlacedMatrix {
 public:
  PlacedMatrix(const KernelRequest& request, Extensions extensions, const ops::QuantizedMatmul& op,
               const MatrixInputs<std::size_t>& at, Absorbed& absorbed)
      : matrix_(matrix_for(op, request.type(at.codes).dtype, extensions)), at_(at) {
    const Matrix& matrix = *matrix_;
    if (request.constants.empty() || !matrix.packs_in_advance()) return;
    std::vector<std::size_t> given;
    for (const std::size_t input : in_order(at)) {
      if (input >= request.inputs.size() || !request.inputs[input]) continue;
      if (op.format.family == Family::vectors && input == at.nested_code) continue;
      if (request.constant(input) == nullptr) return;
      given.push_back(input);
    }
    // The class's name covers the format and the instruction set.
    const Digest form = Digest::of(typeid(matrix).name()).then(fingerprint_of(op));
    packed_ = request.shared_form(form, given, [&] {
      return as_weights(matrix.pack(ops::matrix_at(request.constants, at)));
    });
    for (const std::size_t input : given) absorbed[input] = true;
  }

  Preparer preparer() const { return matrix_->preparer(); }
  void multiply(const KernelArgs& args, const Task& task, const std::byte* prepared,
                Word* totals) const {
    if (!packed_)
      return matrix_->multiply(ops::matrix_at(args.inputs, at_), task, prepared, totals);
    matrix_->multiply(*packed_, ops::tensor_at(args.inputs, at_.nested_code), task, prepared,
                      totals);
  }

 private:
  std::unique_ptr<Matrix> matrix_;
  MatrixInputs<std::size_t> at_;
  std::shared_ptr<const Tensor> packed_;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
