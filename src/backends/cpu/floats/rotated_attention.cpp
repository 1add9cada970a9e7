// Attention with a rotation is the kernels of `rope` and of attention, so joining them changes no
// bit.
#include "backends/cpu/kernel_table.hpp"
#include "core/allocator.hpp"

namespace anybit::cpu {
namespace {

using Prepare = decltype(KernelTable::Entry::prepare);
using Op = ops::PagedAttention;

class RotatedAttention final : public Kernel {
 public:
  RotatedAttention(const KernelRequest& request, const Prepare& rope, const Prepare& attention)
      : attention_(attention(request)), scratch_bytes_(attention_->scratch_bytes()) {
    for (Turned& each : turned_) {
      const std::array types{request.inputs[each.input], request.inputs[Op::at.rotation]};
      each.rope = rope({ir::Node(ops::Rope{}), types});
      each.offset = round_up(scratch_bytes_, kAlignment);
      scratch_bytes_ = each.offset + request.type(each.input).bytes();
    }
  }

  std::size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const KernelArgs& args) const override {
    std::array<Tensor, Op::inputs.size()> inputs;
    std::ranges::copy(args.inputs, inputs.begin());
    for (const auto& [input, offset, rope] : turned_) {
      inputs[input] =
          Tensor::borrow(static_cast<void*>(args.scratch + offset), inputs[input].type());
      rope->run({std::array{args.inputs[input], inputs[Op::at.rotation]}, {&inputs[input], 1}});
    }
    attention_->run({inputs, args.outputs, args.scratch});
  }

 private:
  struct Turned {
    std::size_t input;
    /// In the scratch memory.
    std::size_t offset = 0;
    std::unique_ptr<Kernel> rope = nullptr;
  };

  /// It pays no heed to the rotation.
  std::unique_ptr<Kernel> attention_;
  std::size_t scratch_bytes_;
  std::array<Turned, 2> turned_{{{Op::at.q}, {Op::at.k}}};
};

}  // namespace

void add_rotated_attention(KernelTable& table) {
  Prepare& prepare = table[Op{}].prepare;
  prepare = [rope = table[ops::Rope{}].prepare,
             attention = prepare](const KernelRequest& request) -> std::unique_ptr<Kernel> {
    if (!ops::named_types<Op>(request.inputs).rotation.given()) return attention(request);
    return std::make_unique<RotatedAttention>(request, rope, attention);
  };
}

}  // namespace anybit::cpu
