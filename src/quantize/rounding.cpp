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

  /// Rounds a group into `levels_` and `errors_`, and gives each row's loss.
  Lanes try_scaling(std::int64_t begin, std::int64_t end, const Scaling& scaling) {
    Lanes inverse;
    std::ranges::transform(scaling.scale, inverse.begin(),
                           [](float s) { return s == 0 ? 0 : 1 / s; });
    Lanes loss{};
    for (std::int64_t j = begin; j < end; ++j) {
      aim(j, begin, j, wanted_);
      Lanes& level = at(levels_, j);
      for (std::size_t i = 0; i < kLanes; ++i)
        level[i] = (wanted_[i] - scaling.offset[i]) * inverse[i];
      work_.grid.round(level);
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
    for (std::int64_t j = begin; j < end; ++j) {
      aim(j, begin, j, wanted_);
      extremes.include(wanted_);
      std::ranges::transform(wanted_, at(weights_, j), at(errors_, j).begin(), std::minus());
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
          round_panel(tiles[static_cast<std::size_t>(i)], end - shares.shape()[0], debts);
      });
    }
    for (const Tile& tile : tiles) loss += tile.loss();
    take(result);
  }
  return loss;
}

}  // namespace anybit::quantizer
