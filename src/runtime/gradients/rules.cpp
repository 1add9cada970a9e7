// The gradient of each op, written in other ops. An op without a rule cannot be trained through.
#include <limits>
#include <set>

#include "core/text.hpp"
#include "ops/product_parts.hpp"
#include "runtime/gradients/terms.hpp"

namespace anybit {
namespace {

/// One node's way back. `grad_` is the gradient of its last output.
class Rules : Terms {
 public:
  Rules(BackwardPass& backward, const ir::Node& node, Id grad)
      : Terms(backward), node_(node), grad_(grad) {}

  void apply() {
    std::visit(
        [&](const auto& op) {
          if constexpr (requires { rule(op); }) rule(op);
        },
        node_.op);
    for (std::size_t i = 0; i < node_.inputs.size(); ++i) {
      if (wants(i) && !served_.contains(i))
        throw Unsupported(concat("the op ", node_.name(), " has no gradient for its input ",
                                 ops::input_names(node_.op)[i],
                                 ", so the model cannot be trained"));
    }
  }

 private:
  Id in(std::size_t input) { return pass.recall(node_.inputs[input]); }
  Id out(std::size_t output = 0) { return pass.recall(node_.outputs[output]); }
  std::int64_t width_of(std::size_t input) const { return width(node_.inputs[input]); }
  bool wants(std::size_t input) { return pass.needs_gradient(node_.inputs[input]); }
  void give(std::size_t input, Id term) {
    served_.insert(input);
    pass.give(node_.inputs[input], term);
  }

  void rule(const ops::Identity& op) { give(op.at.x, grad_); }
  void rule(const ops::Cast& op) {
    give(op.at.x, add(ops::Cast{graph.type(node_.inputs[0]).dtype}, {grad_}));
  }
  void rule(const ops::Reshape& op) { give(op.at.x, shaped_like(grad_, node_.inputs[op.at.x])); }
  void rule(const ops::Slice& op) {
    give(op.at.x, gathered(grad_, width_of(op.at.x), [&](std::int64_t i) { return i - op.first; }));
  }
  void rule(const ops::GatherColumns& op) {
    const Tensor columns = graph.info(node_.inputs[op.at.columns]).constant;
    if (!columns.defined()) return;
    give(op.at.x, scattered(grad_, width_of(op.at.x),
                            [&](std::int64_t i) { return ops::index_at(columns, i); }));
  }
  /// No row may be taken twice, or the sums would have no fixed order.
  void rule(const ops::Embedding& op) {
    Id so_far = pass.take(node_.inputs[op.at.table]);
    if (!so_far) so_far = full(in(op.at.table), width(grad_), 0);
    give(op.at.table, add(ops::ScatterReduce{}, {so_far, in(op.at.ids), grad_}));
  }

  void rule(const ops::Add& op) {
    give(op.at.a, grad_);
    give(op.at.b, grad_);
  }
  void rule(const ops::Mul& op) {
    // A gate is one op, which needs no output of its activation.
    const std::optional<ir::Node> before = pass.producer(node_.inputs[op.at.a]);
    if (before && ops::activation_of(before->op) != Activation::none) {
      const Id x = before->inputs.front();
      const std::vector<Id> both = graph.add_node(ops::GateBackward{ops::activation_of(before->op)},
                                                  {grad_, pass.recall(x), in(op.at.b)});
      pass.give(x, both[0]);
      served_.insert(op.at.a);
      return give(op.at.b, both[1]);
    }
    if (wants(op.at.a)) give(op.at.a, product(grad_, in(op.at.b)));
    if (wants(op.at.b)) give(op.at.b, product(grad_, in(op.at.a)));
  }
  void rule(const ops::ScaleColumns& op) { give(op.at.x, add(op, {grad_, in(op.at.weight)})); }

  void rule(const ops::Relu& op) { give(op.at.x, through(Activation::relu, in(op.at.x), grad_)); }
  void rule(const ops::Silu& op) { give(op.at.x, through(Activation::silu, in(op.at.x), grad_)); }
  void rule(const ops::Gelu& op) {
    give(op.at.x, through(ops::activation_of(op), in(op.at.x), grad_));
  }
  void rule(const ops::Sigmoid& op) {
    give(op.at.x, product(grad_, product(out(), affine(out(), -1, 1))));
  }
  /// A loss overwrites the capped logits, so they are computed again.
  void rule(const ops::SoftCap& op) {
    const Id y = add(op, {in(op.at.x)});
    give(op.at.x, product(grad_, affine(product(y, y), -1 / (op.cap * op.cap), 1)));
  }
  /// y / 2x, but 0 at 0.
  void rule(const ops::SignedRoot& op) {
    const Id x = in(op.at.x);
    give(op.at.x,
         product(grad_, add(ops::Div{}, {product(out(), x), affine(product(x, x), 2, 1e-30F)})));
  }
  /// It is silu(alpha · g) · (u + 1) / alpha.
  void rule(const ops::ClampedSwiglu& op) {
    const auto [a, b] = std::array{in(op.at.a), in(op.at.b)};
    const Id g =
        add(ops::Clamp{.least = std::numeric_limits<float>::lowest(), .most = op.limit}, {a});
    const Id u = add(ops::Clamp{.least = -op.limit, .most = op.limit}, {b});
    const std::vector<Id> both = graph.add_node(ops::GateBackward{Activation::silu},
                                                {grad_, affine(g, op.alpha), affine(u, 1, 1)});
    const auto within_limit = [&](Id x, float sign, Id term) {
      return through(Activation::relu, affine(x, -sign, op.limit), term);
    };
    give(op.at.a, within_limit(a, 1, both[0]));
    give(op.at.b, within_limit(b, 1, within_limit(b, -1, affine(both[1], 1 / op.alpha))));
  }

  void rule(const ops::RmsNorm& op) {
    give(op.at.x, add(ops::RmsNormBackward{op.eps}, {grad_, in(op.at.x), in(op.at.weight)}));
  }
  /// It is `rms_norm` of x minus its mean.
  void rule(const ops::LayerNorm& op) {
    const auto centred = [&](Id x) {
      return sum(x, repeated(affine(total(x), -1 / static_cast<float>(width(x))), width(x)));
    };
    const Id x = centred(in(op.at.x));
    give(op.at.x, centred(add(ops::RmsNormBackward{op.eps}, {grad_, x, in(op.at.weight)})));
  }

  void rule(ops::QuantizedMatmul op) {
    op.backward = !op.backward;
    op.rounds_floats = op.precision != Precision::exact;
    std::vector<Id> inputs = node_.inputs;
    inputs[op.at.x] = grad_;
    inputs[op.at.bias] = {};
    give(op.at.x, add(op, inputs));
  }
  void rule(const ops::AddLora& op) {
    if (!op.single) return;
    give(op.at.y, grad_);
    const std::vector<Id> all = graph.add_node(
        ops::AddLoraBackward{},
        {grad_, in(op.at.x), in(op.at.a), in(op.at.b), pass.take(node_.inputs[op.at.x])});
    give(op.at.x, all[0]);
    give(op.at.a, all[1]);
    give(op.at.b, all[2]);
  }

  void rule(ops::RoutedMatmul op) {
    op.backward = true;
    std::vector<Id> inputs = node_.inputs;
    inputs[op.at.x] = grad_;
    inputs[op.at.bias] = {};
    Id term = add(op, inputs);
    if (shape(node_.inputs[op.at.x]).rank() == 2) {  // The slots share it.
      const Id slots = add(ops::Cast{DType::f32}, {in(op.at.experts)});
      term = add(ops::MixExperts{}, {term, affine(slots, 0, 1)});
    }
    give(op.at.x, term);
  }
  void rule(const ops::MixExperts& op) {
    const std::int64_t slots = width_of(op.at.weights);
    const std::int64_t size = width(grad_);
    const Id each =
        shaped_like(gathered(grad_, slots * size, [&](std::int64_t i) { return i % size; }),
                    node_.inputs[op.at.y]);
    if (wants(op.at.weights))
      give(op.at.weights, add(ops::Reshape{{slots}}, {total(product(each, in(op.at.y)))}));
    if (wants(op.at.y))
      give(op.at.y,
           product(each, repeated(add(ops::Reshape{{slots, 1}}, {in(op.at.weights)}), size)));
  }
  /// The choice itself has no gradient, but the weights have.
  void rule(const ops::ChooseExperts& op) {
    const std::int64_t all = width_of(op.at.scores);
    const Tensor identity = Tensor::zeros(DType::f32, {all, all});
    for (std::int64_t i = 0; i < all; ++i) identity.data<float>()[i * all + i] = 1;
    const Id one_hot = add(ops::Embedding{}, {graph.constant(identity), node_.outputs[0]});
    const auto by_expert = [&](Id by_slot) { return add(ops::MixExperts{}, {one_hot, by_slot}); };
    const Id for_logs = by_expert(product(grad_, out(1)));
    const Id is_chosen = by_expert(full(grad_, op.slots, 1));
    const auto totals = [&](Id x) { return repeated(total(x), all); };

    if (const Id shares = in(op.at.shares)) {
      served_.insert(op.at.scores);
      Id term = by_expert(grad_);
      if (in(op.at.factors)) term = add(ops::ScaleColumns{}, {term, in(op.at.factors)});
      if (!op.renormalize) return give(op.at.shares, term);
      const Id divisor = affine(totals(product(shares, is_chosen)), 1, op.eps);
      return give(op.at.shares,
                  add(ops::Div{}, {minus(term, product(totals(for_logs), is_chosen)), divisor}));
    }
    if (op.groups > 0 && !op.renormalize) return;
    const Id softmax = op.renormalize ? by_expert(graph.add_node(op, {in(op.at.scores)})[1])
                                      : add(ops::Softmax{}, {in(op.at.scores)});
    give(op.at.scores, minus(for_logs, product(softmax, totals(for_logs))));
  }

  /// The same rotation with the sines negated.
  void rule(const ops::Rope& op) {
    const Id table = in(op.at.table);
    std::vector signs(static_cast<std::size_t>(2 * width(table)), 1.0F);
    std::fill(signs.begin() + width(table), signs.end(), -1.0F);
    const Id flat = add(ops::Reshape{{2 * width(table)}}, {table});
    const Id back = add(ops::ScaleColumns{}, {flat, graph.constant(Tensor::from(signs))});
    give(op.at.x, add(op, {grad_, shaped_like(back, table)}));
  }
  /// For batches of whole sequences. Rounding keys and values for the cache counts as no change.
  void rule(const ops::PagedAttention& op) {
    if (node_.inputs[op.at.rotation] || node_.inputs[op.at.last_seen]) return;
    const auto size =
        op.extents(shape(node_.inputs[op.at.q]), graph.type(node_.inputs[op.at.key_cache]));
    const std::int64_t sharing = size.heads / size.kv_heads;
    const auto within_key = [&](std::int64_t i) {
      return i / size.value_size * size.head_size + i % size.value_size;
    };
    const bool has_v = static_cast<bool>(node_.inputs[op.at.v]);
    const Id v =
        has_v ? in(op.at.v) : gathered(in(op.at.k), size.kv_heads * size.value_size, within_key);
    const std::vector<Id> all = graph.add_node(
        ops::AttentionBackward{size.heads, op.scale_for(size.head_size), op.window, op.cap},
        {grad_, in(op.at.q), in(op.at.k), v, in(op.at.positions), in(op.at.sinks),
         in(op.at.chosen)});
    give(op.at.q, all[0]);
    give(op.at.k, by_group(all[1], size.head_size, sharing));
    const Id for_v = by_group(all[2], size.value_size, sharing);
    has_v ? give(op.at.v, for_v) : give(op.at.k, scattered(for_v, width_of(op.at.k), within_key));
  }

  void rule(const ops::CausalConv& op) {
    give(op.at.x, add(ops::CausalConvBackward{}, {grad_, in(op.at.weight), in(op.at.from)}));
  }
  /// The gradient of a recurrent layer's first input. `term` has three kinds of parts, each with
  /// one for every head. Those that `are_keys` are summed within each of the `groups`.
  Id by_key_head(Id term, const Shape& cell, std::int64_t groups, std::array<bool, 3> are_keys) {
    Id all;
    for (std::int64_t from = 0, to = 0; const bool is_key : are_keys) {
      const std::int64_t count = cell[1] * cell[is_key ? 2 : 3];
      Id part = add(ops::Slice{from, count}, {term});
      if (is_key) part = by_group(part, cell[2], cell[1] / groups);
      const Id placed = gathered(part, width_of(0), [&](std::int64_t i) { return i - to; });
      all = all ? sum(all, placed) : placed;
      from += count;
      to += width(part);
    }
    return all;
  }
  void rule(const ops::DeltaRule& op) {
    const Shape cell = shape(node_.inputs[op.at.cells]).with(0, 1);
    const std::vector<Id> all =
        graph.add_node(ops::DeltaRuleBackward{op.key_heads, cell},
                       {grad_, in(op.at.qkv), in(op.at.a), in(op.at.b), in(op.at.log_rates),
                        in(op.at.bias), in(op.at.from)});
    give(op.at.qkv, by_key_head(all[0], cell, op.key_heads, {true, true, false}));
    give(op.at.a, all[1]);
    give(op.at.b, all[2]);
  }
  void rule(const ops::SelectiveScan& op) {
    const Shape cell = shape(node_.inputs[op.at.cells]).with(0, 1);
    const std::vector<Id> all =
        graph.add_node(ops::SelectiveScanBackward{op.groups, cell},
                       {grad_, in(op.at.xbc), in(op.at.steps), in(op.at.log_rates), in(op.at.bias),
                        in(op.at.skips), in(op.at.from)});
    give(op.at.xbc, by_key_head(all[0], cell, op.groups, {false, true, true}));
    give(op.at.steps, all[1]);
  }

  const ir::Node& node_;
  const Id grad_;
  std::set<std::size_t> served_;
};

}  // namespace

void apply_gradient_rule(BackwardPass& pass, const ir::Node& node, ir::ValueId grad) {
  Rules(pass, node, grad).apply();
}

}  // namespace anybit
