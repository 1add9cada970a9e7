// `paged_attention` on a backend that has only `attention`: that runs once for each sequence. It
// wants a sequence's pages side by side. Those of a session are, and others are copied together.
#include "runtime/planner/rewrites.hpp"

namespace anybit {
namespace {

using Paged = ops::PagedAttention;

/// The node of one sequence, with its largest input types.
struct PlainNode {
  PlainNode(const Paged& op, const Paged::Types& in)
      : node(op.plain()),
        types{in.q.type(),
              in.k.type(),
              in.v.type(),
              of_one_sequence(in.key_cache.type(), in),
              of_one_sequence(in.value_cache.type(), in),
              TensorType{DType::i32, {1}}} {}

  static TensorType of_one_sequence(const TensorType& cache, const Paged::Types& in) {
    return {cache.dtype, cache.shape.with(0, in.page_table.shape()[1])};
  }

  ir::Node node;
  std::array<std::optional<TensorType>, ops::Attention::inputs.size()> types;
};

class BySequence final : public Kernel {
 public:
  explicit BySequence(std::unique_ptr<Kernel> plain) : plain_(std::move(plain)) {}

  std::size_t scratch_bytes() const override { return plain_->scratch_bytes(); }
  std::string arithmetic() const override { return plain_->arithmetic(); }

  void run(const KernelArgs& args) const override {
    Paged::for_each_sequence(ops::named_inputs<Paged>(args.inspected),
                             [&](const Paged::Rows& rows) { attend(args, rows); });
  }

 private:
  void attend(const KernelArgs& args, const Paged::Rows& rows) const {
    const auto in = ops::named_inputs<Paged>(args.inputs);
    const std::int64_t pages = ops::KvLayout::pages_for(rows.start + rows.count);
    const auto run_from = [&](std::int64_t first) {
      std::int64_t count = 1;
      while (first + count < pages && rows.pages[first + count] == rows.pages[first] + count)
        ++count;
      return count;
    };
    const bool in_place = run_from(0) == pages;
    const auto together = [&](const Tensor& cache) {
      if (in_place) return cache.slice(rows.pages[0], pages);
      Tensor own = Tensor::empty({cache.dtype(), cache.shape().with(0, pages)}, cache.device());
      for (std::int64_t page = 0, count = 0; page < pages; page += count) {
        count = run_from(page);
        copy(cache.slice(rows.pages[page], count), own.slice(page, count));
      }
      return own;
    };
    const auto part = [&](const Tensor& all) { return all.slice(rows.first, rows.count); };
    const Tensor keys = together(in.key_cache);
    const Tensor values = together(in.value_cache);
    const Tensor start = in.positions.slice(rows.first, 1);
    const std::array inputs{part(in.q), part(in.k), part(in.v), keys, values, start};
    const Tensor out = part(args.outputs.front());
    plain_->run({inputs, {&out, 1}, args.scratch, args.device_scratch});
    for (std::int64_t page = rows.start / ops::kPageTokens; !in_place && page < pages; ++page) {
      copy(keys.slice(page, 1), in.key_cache.slice(rows.pages[page], 1));
      copy(values.slice(page, 1), in.value_cache.slice(rows.pages[page], 1));
    }
  }

  std::unique_ptr<Kernel> plain_;
};

}  // namespace

bool runs_by_sequence(const Backend& backend, const ir::Node& node, InputTypes inputs) {
  const auto* op = std::get_if<Paged>(&node.op);
  if (op == nullptr || runs_itself(backend, node, inputs)) return false;
  const Paged::Types in = ops::named_types<Paged>(inputs);
  const PlainNode plain(*op, in);
  return is_floating(in.key_cache.dtype()) && !in.sinks.given() &&
         runs_itself(backend, plain.node, plain.types);
}

std::unique_ptr<Kernel> prepare_by_sequence(const Backend& backend, const KernelRequest& request) {
  const PlainNode plain(std::get<Paged>(request.node.op), ops::named_types<Paged>(request.inputs));
  return std::make_unique<BySequence>(backend.prepare({plain.node, plain.types}));
}

}  // namespace anybit
