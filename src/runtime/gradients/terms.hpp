// What the gradient rules are written in: small formulas that add ops to the graph.
#pragma once

#include <algorithm>

#include "runtime/gradients/backward_pass.hpp"

namespace anybit {

class Terms {
 public:
  using Id = ir::ValueId;
  /// As `gather_columns` takes them.
  using Source = FunctionRef<std::int64_t(std::int64_t)>;

  explicit Terms(BackwardPass& backward) : pass(backward), graph(backward.graph()) {}

  Shape shape(Id x) const { return graph.type(x).shape; }
  std::int64_t width(Id x) const { return shape(x).columns(); }
  Id add(const ops::Op& op, std::vector<Id> inputs) { return graph.add(op, std::move(inputs)); }
  Id sum(Id a, Id b) { return add(ops::Add{}, {a, b}); }
  Id product(Id a, Id b) { return add(ops::Mul{}, {a, b}); }
  Id minus(Id a, Id b) { return sum(a, affine(b, -1)); }
  /// x · factor + shift
  Id affine(Id x, float factor, float shift = 0) {
    return add(ops::ScaleColumns{}, {x, pass.filled(width(x), factor),
                                     shift != 0 ? pass.filled(width(x), shift) : Id{}});
  }
  /// x with rows like those of `other`.
  Id shaped_like(Id x, Id other) {
    const Shape all = shape(other);
    return add(ops::Reshape{Shape(std::span(all.begin() + 1, all.end()))}, {x});
  }
  Id gathered(Id x, std::int64_t count, Source source) {
    std::vector<std::int32_t> columns(static_cast<std::size_t>(count));
    for (std::int64_t i = 0; std::int32_t& column : columns)
      column = static_cast<std::int32_t>(source(i++));
    return add(ops::GatherColumns{}, {x, graph.constant(Tensor::from(columns))});
  }
  /// `count` columns of `value` for each row of x.
  Id full(Id x, std::int64_t count, float value) {
    const Id zeros = gathered(x, count, [](std::int64_t) { return -1; });
    return value == 0 ? zeros : affine(zeros, 1, value);
  }
  /// Along the last dimension, which becomes 1.
  Id total(Id x) {
    const Shape row{1, width(x)};
    const Id ones =
        graph.constant(Tensor::from(std::vector(static_cast<std::size_t>(row[1]), 1.0F), row));
    return add(ops::QuantizedMatmul{.shape = row}, {x, {}, ones});
  }
  /// The first column, `count` times.
  Id repeated(Id x, std::int64_t count) {
    return gathered(x, count, [](std::int64_t) { return 0; });
  }
  /// The reverse of `gathered`: `count` columns, each the sum of those that it is the source of.
  Id scattered(Id x, std::int64_t count, Source source) {
    std::vector<std::vector<std::int64_t>> takers(static_cast<std::size_t>(count));
    std::int64_t most = 1;
    for (std::int64_t i = 0; i < width(x); ++i) {
      if (source(i) < 0 || source(i) >= count) continue;
      takers.data()[source(i)].push_back(i);
      most = std::max(most, std::ssize(takers.data()[source(i)]));
    }
    const auto taker = [&](std::int64_t column, std::int64_t turn) {
      return turn < std::ssize(takers.data()[column]) ? takers.data()[column].data()[turn] : -1;
    };
    if (most > 16 && shape(x).rank() == 2) {
      x = gathered(x, count * most, [&](std::int64_t i) { return taker(i / most, i % most); });
      return add(ops::Reshape{{count}}, {total(add(ops::Reshape{{count, most}}, {x}))});
    }
    Id all;
    for (std::int64_t turn = 0; turn < most; ++turn) {
      const Id term = gathered(x, count, [&](std::int64_t i) { return taker(i, turn); });
      all = all ? sum(all, term) : term;
    }
    return all;
  }
  /// From a part of `size` columns for each head to one for each `sharing` heads.
  Id by_group(Id x, std::int64_t size, std::int64_t sharing) {
    if (sharing == 1) return x;
    return scattered(x, width(x) / sharing,
                     [&](std::int64_t i) { return i / size / sharing * size + i % size; });
  }
  /// grad times the activation's slope at x.
  Id through(Activation activation, Id x, Id grad) {
    return add(ops::GateBackward{activation}, {grad, x, full(x, width(x), 1)});
  }

  BackwardPass& pass;
  ir::Graph& graph;
};

}  // namespace anybit
