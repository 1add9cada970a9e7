// It goes through a row group by group. For each it tries some two dozen scales, each with the
// feedback among the group's own weights, and keeps the best. What the errors mean for later panels
// of columns is one matrix product.
#include "quantize/rounding.hpp"

#include <algorithm>
#include <numeric>

#include "anybit/core/parallel.hpp"
#include "quantize/grid.hpp"
#include "quantize/source.hpp"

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
      if (work_.format.scale_storage == ScaleStorage::two_level &&
          (first + begin) % kTwoLevelSpan == 0)
        choose_units(first + begin);
      const std::int64_t end = begin + work_.format.group;
      keep(begin, end, best_scaling(begin, end));
      for (std::int64_t j = end; j < count; ++j) at(targets_, j) = target(j, begin, end);
    }
  }

  double loss() const { return loss_; }

 private:
  using Panel = std::array<Lanes, Triangle::kRows>;
  static Lanes& at(Panel& panel, std::int64_t j) { return panel[static_cast<std::size_t>(j)]; }

  /// What place j should come to, after the errors of the places from `begin` to `end`.
  Lanes target(std::int64_t j, std::int64_t begin, std::int64_t end) {
    const float* shares = work_.feedback.shares.row(first_ + j) + first_;
    Lanes sum = at(targets_, j);
    for (std::int64_t i = begin; i < end; ++i) {
      const Lanes& error = at(errors_, i);
      for (std::size_t lane = 0; lane < kLanes; ++lane) sum[lane] -= shares[i] * error[lane];
    }
    return sum;
  }

  void choose_units(std::int64_t first) {
    std::vector<Extremes> groups(static_cast<std::size_t>(kTwoLevelSpan / work_.format.group));
    for (std::int64_t j = 0; j < kTwoLevelSpan; ++j)
      groups[static_cast<std::size_t>(j / work_.format.group)].include(
          lanes_at(work_.weights, first + j, first_row_));
    units_ = work_.grid.units_for(groups);
  }

  /// Rounds a group into `levels_` and `errors_`, and gives each row's loss.
  Lanes try_scaling(std::int64_t begin, std::int64_t end, const Scaling& scaling) {
    Lanes inverse;
    std::ranges::transform(scaling.scale, inverse.begin(),
                           [](float s) { return s == 0 ? 0 : 1 / s; });
    Lanes loss{};
    for (std::int64_t j = begin; j < end; ++j) {
      const Lanes wanted = target(j, begin, j);
      Lanes level;
      for (std::size_t i = 0; i < kLanes; ++i)
        level[i] = (wanted[i] - scaling.offset[i]) * inverse[i];
      work_.grid.round(level);
      const float cost = work_.feedback.costs[static_cast<std::size_t>(first_ + j)];
      Lanes error = at(weights_, j);
      for (std::size_t i = 0; i < kLanes; ++i) {
        const float value = level[i] * scaling.scale[i] + scaling.offset[i];
        loss[i] += cost * (value - wanted[i]) * (value - wanted[i]);
        error[i] = value - error[i];
      }
      at(levels_, j) = level;
      at(errors_, j) = error;
    }
    return loss;
  }

  Scaling best_scaling(std::int64_t begin, std::int64_t end) {
    // The scale has to cover what the weights would come to if the group were not rounded.
    Extremes extremes;
    for (std::int64_t j = begin; j < end; ++j) {
      const Lanes wanted = target(j, begin, j);
      extremes.include(wanted);
      std::ranges::transform(wanted, at(weights_, j), at(errors_, j).begin(), std::minus());
    }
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
    for (const float direction : {0.4F, -0.4F, 0.15F, -0.15F})
      consider(work_.grid.nudged(best, direction, units_));
    return best;
  }

  void keep(std::int64_t begin, std::int64_t end, const Scaling& scaling) {
    const Lanes loss = try_scaling(begin, end, scaling);
    for (std::int64_t j = begin; j < end; ++j)
      lanes_at(work_.errors, first_ + j, first_row_) = at(errors_, j);
    const Rounded& out = work_.result;
    const Shape& shape = out.weights.shape();
    const std::int32_t* columns = work_.feedback.order.data() + first_;
    for (std::int64_t row = first_row_; row < std::min(first_row_ + kTileRows, shape[0]); ++row) {
      const auto lane = static_cast<std::size_t>(row - first_row_);
      std::uint8_t* codes = out.stored.codes.data<std::uint8_t>() + row * shape[1];
      float* weights = out.weights.data<float>() + row * shape[1];
      for (std::int64_t j = begin; j < end; ++j) {
        codes[columns[j]] = work_.grid.code_of(at(levels_, j)[lane]);
        weights[columns[j]] = at(weights_, j)[lane] + at(errors_, j)[lane];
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
  Panel weights_{}, targets_{}, levels_{}, errors_{};
  Scaling units_;
  double loss_ = 0;
};

/// With the rows along the lanes.
Tensor in_order_of(const Feedback& feedback, const Tensor& rows) {
  const Tensor padded = Tensor::zeros(
      DType::f32, rows.shape().with(0, ceil_div(rows.shape()[0], kTileRows) * kTileRows));
  copy(compute(ops::Cast{DType::f32}, rows), padded.slice(0, rows.shape()[0]));
  if (!std::ranges::all_of(padded.span<float>(), [](float x) { return std::isfinite(x); }))
    throw FormatError("a weight is a NaN or an infinity");
  return compute(ops::Transpose{},
                 compute(ops::GatherColumns{}, padded, Tensor::from(feedback.order)));
}

}  // namespace

double round_matrix(const Tensor& weights, const Feedback& feedback, const WeightFormat& format,
                    DType floats, FunctionRef<void(const Rounded&)> take) {
  const Grid grid(format, floats);
  double loss = 0;
  for (std::int64_t first = 0; first < weights.shape()[0]; first += kRowsAtOnce) {
    const Tensor rows = weights.slice(first, std::min(kRowsAtOnce, weights.shape()[0] - first));
    auto types = ops::storage_types(format, rows.shape(), floats);
    types.codes = {DType::u8, rows.shape()};
    Rounded result{
        first,
        transformed(types, [](const auto& type) { return type ? Tensor::empty(*type) : Tensor(); }),
        Tensor::empty(DType::f32, rows.shape())};
    const Tensor ordered = in_order_of(feedback, rows);
    const Work work{feedback, format,  grid,
                    result,   ordered, Tensor::zeros(DType::f32, ordered.shape())};
    std::vector<Tile> tiles;
    tiles.reserve(kRowsAtOnce / kTileRows);
    for (std::int64_t row = 0; row < rows.shape()[0]; row += kTileRows)
      tiles.emplace_back(work, row);

    for (std::int64_t panel = 0; panel < feedback.shares.panels(); ++panel) {
      const Tensor shares = feedback.shares.panel(panel);
      const std::int64_t end = shares.shape()[1];
      const Tensor debts = compute(ops::Matmul{}, shares, work.errors.slice(0, end));
      parallel_for(std::ssize(tiles), 1, [&](std::int64_t begin, std::int64_t stop) {
        for (std::int64_t i = begin; i < stop; ++i)
          tiles[static_cast<std::size_t>(i)].round_panel(end - shares.shape()[0], debts);
      });
    }
    for (const Tile& tile : tiles) loss += tile.loss();
    take(result);
  }
  return loss;
}

}  // namespace anybit::quantizer
