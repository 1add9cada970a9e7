// `add_lora` has no arithmetic of its own. Neighbouring rows with the same adapter go through the
// kernels of `quantized_matmul` and `add`, and so get the bits that a model with only that adapter
// gives.
#include "backends/cpu/kernel_table.hpp"
#include "core/allocator.hpp"

namespace anybit::cpu {
namespace {

using Prepare = decltype(KernelTable::Entry::prepare);
using Product = ops::QuantizedMatmul;
template <class T>
using ProductInputs = std::array<T, Product::inputs.size()>;

/// One adapter's matrix, from those of all.
Tensor matrix_of(const Tensor& all, std::int64_t index) {
  if (!all.defined()) return {};
  return all.slice(index, 1).reshape({all.shape()[1], all.shape()[2]});
}

class LoraKernel final : public Kernel {
 public:
  LoraKernel(const KernelRequest& request, const Prepare& linear, const Prepare& add)
      : narrow_{DType::f32, request.type(kAt.y).shape.with_columns(request.type(kAt.a).shape[1])},
        wide_(request.type(kAt.y)) {
    for (const auto& [input, x] : {std::pair{kAt.a, request.type(kAt.x)}, {kAt.b, narrow_}}) {
      const Shape& all = request.type(input).shape;
      const Tensor* constant = request.constant(input);
      const Product op{.shape = {all[1], all[2]}};
      const ProductInputs<std::optional<TensorType>> types{x, {}, {{DType::f32, op.shape}}};
      for (std::int64_t j = 0; j < all[0]; ++j) {
        const ProductInputs<Tensor> constants{Tensor(), Tensor(),
                                              constant ? matrix_of(*constant, j) : Tensor()};
        auto kernel = linear({ir::Node(op), types, constants});
        inner_scratch_ = std::max(inner_scratch_, round_up(kernel->scratch_bytes(), kAlignment));
        (input == kAt.a ? firsts_ : seconds_).push_back(std::move(kernel));
      }
    }
    const std::array<std::optional<TensorType>, 2> terms{wide_, wide_};
    add_ = add({ir::Node(ops::Add{}), terms});
  }

  std::size_t scratch_bytes() const override { return inner_scratch_ + narrow_.bytes(); }
  bool absorbed(std::size_t input) const override {
    if (firsts_.empty() || (input != kAt.a && input != kAt.b)) return false;
    return (input == kAt.a ? firsts_ : seconds_).front()->absorbed(Product::at.matrix.codes);
  }

  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<ops::AddLora>(args.inputs);
    const std::int32_t* adapters = in.adapters.data<std::int32_t>();
    for (std::int64_t first = 0, end = 0; first < in.adapters.size(); first = end) {
      while (end < in.adapters.size() && adapters[end] == adapters[first]) ++end;
      const Tensor y = in.y.slice(first, end - first);
      const Tensor out = args.outputs.front().slice(first, end - first);
      if (adapters[first] == 0) {
        copy(y, out);
        continue;
      }
      const std::int64_t j = adapters[first] - 1;
      const Tensor narrow = Tensor::borrow(static_cast<void*>(args.scratch + inner_scratch_),
                                           {DType::f32, narrow_.shape.with(0, end - first)});
      const auto run = [&](const Kernel& kernel, const Tensor& x, const Tensor& weights,
                           const Tensor& to) {
        kernel.run({ProductInputs<Tensor>{x, Tensor(), weights}, {&to, 1}, args.scratch});
      };
      const auto index = static_cast<std::size_t>(j);
      run(*firsts_[index], in.x.slice(first, end - first), matrix_of(in.a, j), narrow);
      run(*seconds_[index], narrow, matrix_of(in.b, j), out);
      add_->run({std::array{y, out}, {&out, 1}, args.scratch});
    }
  }

 private:
  static constexpr auto kAt = ops::AddLora::at;

  TensorType narrow_;
  TensorType wide_;
  /// By adapter, the products with a and with b.
  std::vector<std::unique_ptr<Kernel>> firsts_;
  std::vector<std::unique_ptr<Kernel>> seconds_;
  std::unique_ptr<Kernel> add_;
  std::size_t inner_scratch_ = 0;
};

}  // namespace

void add_lora(KernelTable& table) {
  table[ops::AddLora{}].prepare = [linear = table[Product{}].prepare,
                                   add = table[ops::Add{}].prepare](const KernelRequest& request) {
    return std::make_unique<LoraKernel>(request, linear, add);
  };
}

}  // namespace anybit::cpu
