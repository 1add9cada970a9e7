// It goes through a row group by group. For each it tries some two dozen scales, each with the
// feedback among the group's own weights, and keeps the best. What the errors mean for later panels
// of columns is one matrix product.
#include "quantize/rounding.hpp"

#include <algorithm>
#include <numeric>

#include "anybit/core/parallel.hpp"
#include "quantize/source.hpp"
#include "quantize/vector_search.hpp"

namespace anybit::quantizer {
namespace {

constexpr auto kTileRows = static_cast<std::int64_t>(kLanes);
constexpr std::int64_t kRowsAtOnce = 32 * kTileRows;

/// All matrices here are f32[places in the feedback's order, rows], padded to whole tiles of rows.
Lanes& lanes_at(const Tensor& matrix, std::int64_t place, std::int64_t first_row) {
  return *reinterpret_cast<Lanes*>(matrix.data<float>() + place * matrix.shape()[1] + first_row);
}

struct Work {
  const Feedback& feedback;
  const WeightFormat& format;
  const Grid& grid;
  /// Null for the other families.
  const VectorSearch* vectors;
  std::span<const float> vector_costs;
  Rounded& result;
  Tensor weights, errors;
};

/// kLanes rows, from one panel of columns to the next.
class Tile {
 public:
  Tile(const Work& work, std::int64_t first_row) : work_(work), first_row_(first_row) {}

  /// `debts` has, for the panel's places, what the earlier panels' errors take off each weight.
  void round_panel(std::int64_t first, const Tensor& debts) {
    first_ = first;
    const std::int64_t count = debts.shape()[0];
    for (std::int64_t j = 0; j < count; ++j) {
      at(weights_, j) = lanes_at(work_.weights, first + j, first_row_);
      std::ranges::transform(at(weights_, j), lanes_at(debts, j, first_row_),
                             at(targets_, j).begin(), std::minus());
    }
    for (std::int64_t begin = 0; begin < count; begin += work_.format.group) {
      if (work_.format.has_two_level_scales() && (first + begin) % kTwoLevelSpan == 0)
        choose_units(first + begin);
      const std::int64_t end = begin + work_.format.group;
      keep(begin, end, best_scaling(begin, end));
      for (std::int64_t j = end; j < count; ++j) aim(j, begin, end, at(targets_, j));
    }
  }

  double loss() const { return loss_; }

 private:
  using Panel = std::array<Lanes, Triangle::kRows>;
  static Lanes& at(Panel& panel, std::int64_t j) { return panel[static_cast<std::size_t>(j)]; }

  /// What place j should come to, after the errors of the places from `begin` to `end`.
  void aim(std::int64_t j, std::int64_t begin, std::int64_t end, Lanes& out) {
    const float* shares = work_.feedback.shares.row(first_ + j) + first_;
    // In plain loops over the lanes, GCC keeps the sums in memory.
    using Eight [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
    constexpr std::size_t kParts = kLanes / 8;
    const auto parts = [](Lanes& lanes) { return reinterpret_cast<Eight*>(lanes.data()); };
    Eight sums[kParts];
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kParts; ++k) sums[k] = parts(at(targets_, j))[k];
    for (std::int64_t i = begin; i < end; ++i) {
#pragma GCC unroll 4
      for (std::size_t k = 0; k < kParts; ++k) sums[k] -= shares[i] * parts(at(errors_, i))[k];
    }
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kParts; ++k) parts(out)[k] = sums[k];
  }

  void choose_units(std::int64_t first) {
    std::vector<Extremes> groups(static_cast<std::size_t>(kTwoLevelSpan / work_.format.group));
    for (std::int64_t j = 0; j < kTwoLevelSpan; ++j)
      groups[static_cast<std::size_t>(j / work_.format.group)].include(
          lanes_at(work_.weights, first + j, first_row_));
    units_ = work_.grid.units_for(groups);
  }

  /// Where the places from `first` to `end` would go if they were not rounded, into `levels_`.
  void aim_unrounded(std::int64_t begin, std::int64_t first, std::int64_t end) {
    for (std::int64_t j = first; j < end; ++j) {
      aim(j, begin, j, at(levels_, j));
      std::ranges::transform(at(levels_, j), at(weights_, j), at(errors_, j).begin(), std::minus());
    }
  }

  /// Eight places at once, with no feedback among them.
  void round_vectors(std::int64_t begin, std::int64_t first, const Lanes& inverse) {
    aim_unrounded(begin, first, first + 8);
    const std::span<Lanes, 8> eight(&at(levels_, first), 8);
    for (Lanes& x : eight) std::ranges::transform(x, inverse, x.begin(), std::multiplies());
    work_.vectors->round(
        eight, work_.vector_costs.subspan(static_cast<std::size_t>(first_ + first)).first<8>());
  }

  /// Rounds a group into `levels_` and `errors_`, and gives each row's loss.
  Lanes try_scaling(std::int64_t begin, std::int64_t end, const Scaling& scaling) {
    Lanes inverse;
    std::ranges::transform(scaling.scale, inverse.begin(),
                           [](float s) { return s == 0 ? 0 : 1 / s; });
    Lanes loss{};
    for (std::int64_t j = begin; j < end; ++j) {
      if (work_.vectors != nullptr && j % 8 == 0) round_vectors(begin, j, inverse);
      aim(j, begin, j, wanted_);
      Lanes& level = at(levels_, j);
      if (work_.vectors == nullptr) {
        for (std::size_t i = 0; i < kLanes; ++i)
          level[i] = (wanted_[i] - scaling.offset[i]) * inverse[i];
        work_.grid.round(level);
      }
      const float cost = work_.feedback.costs[static_cast<std::size_t>(first_ + j)];
      for (std::size_t i = 0; i < kLanes; ++i) {
        const float value = level[i] * scaling.scale[i] + scaling.offset[i];
        loss[i] += cost * (value - wanted_[i]) * (value - wanted_[i]);
        at(errors_, j)[i] = value - at(weights_, j)[i];
      }
    }
    return loss;
  }

  Scaling best_scaling(std::int64_t begin, std::int64_t end) {
    // The scale has to cover what the weights would come to if the group were not rounded.
    Extremes extremes;
    aim_unrounded(begin, begin, end);
    for (std::int64_t j = begin; j < end; ++j) extremes.include(at(levels_, j));
    Scaling best;
    Lanes least;
    least.fill(INFINITY);
    const auto consider = [&](const Scaling& scaling) {
      const Lanes loss = try_scaling(begin, end, scaling);
      for (std::size_t i = 0; i < kLanes; ++i) {
        if (!(loss[i] < least[i])) continue;
        least[i] = loss[i];
        best.scale[i] = scaling.scale[i];
        best.offset[i] = scaling.offset[i];
      }
    };
    for (std::size_t i = 0; i < work_.grid.attempts(); ++i)
      consider(work_.grid.attempt(i, extremes, units_));
    for (const float direction : work_.grid.nudges())
      consider(work_.grid.nudged(best, direction, units_));
    return best;
  }

  void keep(std::int64_t begin, std::int64_t end, const Scaling& scaling) {
    const Lanes loss = try_scaling(begin, end, scaling);
    for (std::int64_t j = begin; j < end; ++j)
      lanes_at(work_.errors, first_ + j, first_row_) = at(errors_, j);
    const Rounded& out = work_.result;
    const Shape& shape = out.weights.shape();
    const std::int32_t* inputs = work_.feedback.order.data() + first_;
    const std::int32_t* columns = work_.feedback.stored.data() + first_;
    for (std::int64_t row = first_row_; row < std::min(first_row_ + kTileRows, shape[0]); ++row) {
      const auto lane = static_cast<std::size_t>(row - first_row_);
      std::uint8_t* codes = out.stored.codes.data<std::uint8_t>() + row * shape[1];
      float* weights = out.weights.data<float>() + row * shape[1];
      for (std::int64_t j = begin; j < end; ++j) {
        codes[columns[j]] = work_.grid.code_of(at(levels_, j)[lane]);
        weights[inputs[j]] = at(weights_, j)[lane] + at(errors_, j)[lane];
      }
      work_.grid.store(scaling, units_, lane,
                       (row * shape[1] + columns[begin]) / work_.format.group, out.stored);
      loss_ += loss[lane];
    }
  }

  const Work& work_;
  std::int64_t first_row_;
  /// The place at which the panel begins.
  std::int64_t first_ = 0;
  alignas(64) Panel weights_{}, targets_{}, levels_{}, errors_{};
  Lanes wanted_{};
  Scaling units_;
  double loss_ = 0;
};

/// The same bits from vectors that are twice as wide as those of every x86-64.
#ifdef __x86_64__
[[gnu::target("avx2"), gnu::flatten]] void round_panel_with_avx2(Tile& tile, std::int64_t first,
                                                                 const Tensor& debts) {
  tile.round_panel(first, debts);
}
#endif

void round_panel(Tile& tile, std::int64_t first, const Tensor& debts) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return round_panel_with_avx2(tile, first, debts);
#endif
  tile.round_panel(first, debts);
}

/// In f32, padded to whole tiles.
Tensor padded(const Tensor& rows) {
  const Tensor all = Tensor::zeros(
      DType::f32, rows.shape().with(0, ceil_div(rows.shape()[0], kTileRows) * kTileRows));
  copy(compute(ops::Cast{DType::f32}, rows), all.slice(0, rows.shape()[0]));
  if (!std::ranges::all_of(all.span<float>(), [](float x) { return std::isfinite(x); }))
    throw FormatError("a weight is a NaN or an infinity");
  return all;
}

/// u of moments.hpp, for padded `rows` from `first` on; undefined if nothing has drifted.
Tensor shifts_of(const Feedback& feedback, std::int64_t first, const Tensor& rows) {
  if (!feedback.shifts.defined()) return {};
  if (feedback.drift_of == DriftOf::inputs) return rough_product(feedback.shifts, rows);
  std::vector<std::int32_t> outputs(static_cast<std::size_t>(rows.shape()[0]));
  for (std::int64_t row = first; std::int32_t& output : outputs)
    output = static_cast<std::int32_t>(std::min(row++, feedback.shifts.shape()[1] - 1));
  return compute(ops::GatherColumns{}, feedback.shifts, Tensor::from(outputs));
}

/// What an error of each place costs while the others of its eight stay, against their mean.
std::vector<float> costs_within_eights(const Feedback& feedback) {
  std::vector<float> costs = feedback.costs;
  for (std::size_t first = 0; first < costs.size(); first += 8) {
    const std::span<float> eight = std::span(costs).subspan(first, 8);
    for (std::size_t j = first; j < first + 8; ++j) {
      const float* shares = feedback.shares.row(static_cast<std::int64_t>(j));
      for (std::size_t i = first; i < j; ++i) costs[i] += feedback.costs[j] * shares[i] * shares[i];
    }
    const float mean = std::accumulate(eight.begin(), eight.end(), 0.0F) / 8;
    for (float& cost : eight) cost /= mean;
  }
  return costs;
}

}  // namespace

std::vector<std::int64_t> groups_of(const WeightFormat& format) {
  std::vector<std::int64_t> groups{format.group};
  if (format.family == Family::vectors) groups.insert(groups.begin(), 8);
  if (format.has_two_level_scales()) groups.push_back(kTwoLevelSpan);
  return groups;
}

double round_matrix(const Tensor& weights, const Feedback& feedback, const Encoding& encoding,
                    FunctionRef<void(const Rounded&)> take) {
  const WeightFormat& format = encoding.format;
  const Grid grid(encoding);
  const auto vectors =
      format.family == Family::vectors ? std::make_unique<VectorSearch>(encoding) : nullptr;
  const std::vector<float> vector_costs =
      vectors ? costs_within_eights(feedback) : std::vector<float>();
  double loss = 0;
  for (std::int64_t first = 0; first < weights.shape()[0]; first += kRowsAtOnce) {
    const Tensor rows = weights.slice(first, std::min(kRowsAtOnce, weights.shape()[0] - first));
    auto types = ops::storage_types(format, rows.shape(), encoding.floats);
    types.codes = {DType::u8, rows.shape()};
    types.nested_code.reset();
    Rounded result{first,
                   transformed(types,
                               [](const auto& type) {
                                 return type ? Tensor::zeros(type->dtype, type->shape) : Tensor();
                               }),
                   Tensor::empty(DType::f32, rows.shape())};
    const Tensor floats = padded(rows);
    const Tensor shifts = shifts_of(feedback, first, floats);
    const Tensor ordered = compute(
        ops::Transpose{}, compute(ops::GatherColumns{}, floats, Tensor::from(feedback.order)));
    const Work work{feedback,     format, grid,    vectors.get(),
                    vector_costs, result, ordered, Tensor::zeros(DType::f32, ordered.shape())};
    std::vector<Tile> tiles;
    tiles.reserve(kRowsAtOnce / kTileRows);
    for (std::int64_t row = 0; row < rows.shape()[0]; row += kTileRows)
      tiles.emplace_back(work, row);

    for (std::int64_t panel = 0; panel < feedback.shares.panels(); ++panel) {
      const Tensor shares = feedback.shares.panel(panel);
      const std::int64_t end = shares.shape()[1];
      const Tensor debts = compute(ops::Matmul{}, shares, work.errors.slice(0, end));
      if (shifts.defined()) {
        std::ranges::transform(
            debts.span<float>(),
            shifts.slice(end - shares.shape()[0], shares.shape()[0]).span<float>(),
            debts.data<float>(), std::minus());
      }
      parallel_for(std::ssize(tiles), 1, [&](std::int64_t begin, std::int64_t stop) {
        for (std::int64_t i = begin; i < stop; ++i)
          round_panel(tiles[static_cast<std::size_t>(i)], end - shares.shape()[0], debts);
      });
    }
    for (const Tile& tile : tiles) loss += tile.loss();
    if (vectors) result.stored.codes = vectors->pack(result.stored.codes);
    take(result);
  }
  return loss;
}

}  // namespace anybit::quantizer
