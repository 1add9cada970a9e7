// A mixture of experts. The slots are sorted by expert, so that each expert's weights are read once
// for all the rows that chose it. From there on it is an ordinary product, and has its bits.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernel_table.hpp"
#include "core/allocator.hpp"
#include "core/portable_math.hpp"
#include "core/wired.hpp"
#include "ops/product_parts.hpp"
#include "runtime/weight_store.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/experts.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/backward-inl.hpp"
#include "backends/cpu/products/resident_experts-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// An insertion sort that keeps only the best. Nearly every score loses to the last of them.
template <class Score>
void find_best(std::int32_t count, const Score& score, std::span<std::int32_t> best) {
  for (std::int32_t expert = 0; expert < count; ++expert) {
    std::size_t place = std::min(static_cast<std::size_t>(expert), best.size());
    for (; place > 0 && ops::ChooseExperts::is_better(score(expert), score(best[place - 1]));
         --place) {
      if (place < best.size()) best[place] = best[place - 1];
    }
    if (place < best.size()) best[place] = expert;
  }
}

/// A bit for each group that is among the best. Each has `size` scores.
std::uint64_t best_groups(const ops::ChooseExperts& op, const float* scores, std::int32_t size) {
  float sums[ops::ChooseExperts::kMostGroups];
  for (std::int64_t group = 0; group < op.groups; ++group, scores += size) {
    std::array<std::int32_t, 2> two{};
    find_best(size, [&](std::int32_t i) { return scores[i]; }, two);
    sums[group] = scores[two[0]] + scores[two[1]];
  }
  std::array<std::int32_t, ops::ChooseExperts::kMostGroups> room{};
  const std::span best = std::span(room).first(static_cast<std::size_t>(op.best_groups));
  find_best(static_cast<std::int32_t>(op.groups), [&](std::int32_t i) { return sums[i]; }, best);
  std::uint64_t bits = 0;
  for (const std::int32_t group : best) bits |= std::uint64_t{1} << group;
  return bits;
}

void choose_for_row(const ops::ChooseExperts& op, In<ops::ChooseExperts> in, std::int64_t row,
                    std::span<std::int32_t> experts, float* weights) {
  const auto all = static_cast<std::int32_t>(in.scores.shape()[1]);
  const float* scores = in.scores.data<float>() + row * all;
  const auto size = static_cast<std::int32_t>(op.groups > 0 ? all / op.groups : 0);
  const std::uint64_t groups = size > 0 ? best_groups(op, scores, size) : 0;
  const auto score = [&](std::int32_t expert) {
    return size == 0 || (groups >> expert / size & 1) != 0 ? scores[expert] : -INFINITY;
  };
  find_best(all, score, experts);

  const bool has_shares = in.shares.defined();
  const auto share = [&, best = score(experts.front())](std::int32_t expert) {
    return has_shares ? in.shares.data<float>()[row * all + expert]
                      : portable::exp(score(expert) - best);
  };
  float total = has_shares ? op.eps : 0;
  for (std::size_t slot = 0; slot < experts.size(); ++slot)
    total += weights[slot] = share(experts[slot]);
  if (!op.renormalize) {
    total = has_shares ? 1 : 0;
    for (std::int32_t expert = 0; !has_shares && expert < all; ++expert) total += share(expert);
  }
  for (std::size_t slot = 0; slot < experts.size(); ++slot)
    weights[slot] = weights[slot] / total *
                    (in.factors.defined() ? in.factors.data<float>()[experts[slot]] : 1);
}

void choose_experts(const ops::ChooseExperts& op, In<ops::ChooseExperts> in,
                    Out<ops::ChooseExperts> out) {
  const Shape& shape = in.scores.shape();
  parallel_for(shape[0], grain_for(4 * shape[1]), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t t = begin; t < end; ++t) {
      choose_for_row(op, in, t, out.experts.slice(t, 1).span<std::int32_t>(),
                     out.weights.data<float>() + t * op.slots);
    }
  });
}

void mix_experts(const ops::MixExperts& /*op*/, In<ops::MixExperts> in, const Tensor& out) {
  const std::int64_t slots = in.y.shape()[1];
  const std::int64_t width = in.y.shape()[2];
  const auto mix_rows = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t t = begin; t < end; ++t) {
      const float* weights = in.weights.data<float>() + t * slots;
      const float* y = in.y.data<float>() + t * slots * width;
      for_each_vector(0, width, [&](std::int64_t i, auto part) HWY_ATTR {
        Floats sum = hn::Zero(df);
        for (std::int64_t slot = 0; slot < slots; ++slot)
          sum = hn::MulAdd(part.load(y + slot * width + i), splat(weights[slot]), sum);
        part.store(sum, out.data<float>() + t * width + i);
      });
    }
  };
  parallel_for(in.y.shape()[0], grain_for(slots * width / 4), mix_rows);
}

class RoutedKernel final : public Kernel {
 public:
  static std::unique_ptr<Kernel> make(const ops::RoutedMatmul& op, const KernelRequest& request,
                                      Extensions extensions) {
    return std::make_unique<RoutedKernel>(op, request, extensions);
  }

  RoutedKernel(const ops::RoutedMatmul& op, const KernelRequest& request, Extensions extensions)
      : op_(op),
        whole_(op.resident > 0 ? nullptr
                               : std::make_unique<PlacedMatrix>(
                                     request, extensions,
                                     ops::QuantizedMatmul{op.format, op.shape, op.precision},
                                     kAt.matrix, absorbed_)),
        resident_(whole_ ? nullptr : std::make_unique<ResidentExperts>(op, extensions)),
        backward_(op.backward ? std::make_unique<BackwardProduct>(*whole_, op.depth(),
                                                                  op.precision != Precision::exact)
                              : nullptr),
        preparer_(backward_ ? backward_->preparer()
                  : whole_  ? whole_->preparer()
                            : resident_->matrix().preparer()),
        bricks_(ceil_div(op.depth(), kBrickDepth)),
        most_slots_(static_cast<std::size_t>(request.type(kAt.experts).shape.size())) {}

  bool absorbed(std::size_t input) const override { return absorbed_[input]; }
  /// The chunks, the slabs, the slots in order, their places, and where each expert's slots end.
  std::size_t scratch_bytes() const override {
    return chunk_bytes() + most_slots_ * (sizeof(Slab) + sizeof(std::int64_t) + sizeof(Place)) +
           static_cast<std::size_t>(op_.count) * sizeof(std::int64_t);
  }

  void run(const KernelArgs& args) const override {
    const Sorted sorted = sort_slots(args);
    const std::int64_t depth = op_.depth();
    const std::int64_t mean_rows = ceil_div(args.inputs[kAt.experts].size(), sorted.slab_count + 1);
    parallel_for(args.inputs[kAt.x].shape().rows(), 2 * grain_for(2 * depth),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t row = begin; row < end; ++row) prepare(args, sorted, row);
                 });
    if (backward_) return multiply_backward(args, sorted);
    // An expert whose outputs are no whole panels may lie across two more.
    const std::int64_t panels = op_.width() / kPanel + (op_.width() % kPanel == 0 ? 0 : 2);
    const std::span<const Slab> slabs(sorted.slabs, static_cast<std::size_t>(sorted.slab_count));
    std::vector<ResidentExperts::Held> held;
    std::vector<std::int64_t> missing;
    for (const Slab& slab : whole_ ? slabs.first(0) : slabs) {
      if (!held.emplace_back(resident_->use(slab.expert, slab.rows)) &&
          (missing.empty() || missing.back() != slab.expert))
        missing.push_back(slab.expert);
    }
    parallel_for(sorted.slab_count * panels, grain_for(mean_rows * depth * kPanel / 4),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t i = begin; i < end; ++i) {
                     const Expert* own = whole_ ? nullptr : held.data()[i / panels].get();
                     if (whole_ || own != nullptr)
                       multiply(args, sorted, sorted.slabs[i / panels], i % panels, own);
                   }
                 });
    held.clear();  // Or those that are evicted would stay in memory meanwhile.
    if (!missing.empty()) read_and_multiply(args, sorted, missing, panels);
  }

 private:
  static constexpr auto kAt = ops::RoutedMatmul::at;

  using Expert = ResidentExperts::Expert;

  /// Slots of one expert, which lie side by side in `Sorted::slots`.
  struct Slab {
    /// Among the stack's.
    std::int64_t expert;
    std::int64_t first, rows;
  };

  /// A slot's first chunk, and how far apart its chunks are: 0 if its expert is elsewhere.
  struct Place {
    std::int64_t first, stride;
  };

  struct Sorted {
    Slab* slabs;
    Place* places;
    std::int64_t* slots;
    std::int64_t slab_count = 0;
  };

  std::size_t chunk_bytes() const {
    return round_up(most_slots_ * static_cast<std::size_t>(bricks_) * preparer_.chunk_bytes,
                    kAlignment);
  }

  /// A counting sort. Slots whose expert is elsewhere get their zeros here.
  Sorted sort_slots(const KernelArgs& args) const {
    const std::span<const std::int32_t> experts = args.inputs[kAt.experts].span<std::int32_t>();
    auto* slabs = reinterpret_cast<Slab*>(args.scratch + chunk_bytes());
    auto* places = reinterpret_cast<Place*>(slabs + most_slots_);
    Sorted sorted{slabs, places, reinterpret_cast<std::int64_t*>(places + most_slots_)};
    std::int64_t* ends = sorted.slots + most_slots_;
    std::fill_n(ends, op_.count, 0);
    for (const std::int32_t expert : experts) {
      if (op_.has(expert)) ++ends[expert - op_.first];
    }
    std::exclusive_scan(ends, ends + op_.count, ends, std::int64_t{0});
    for (std::int64_t slot = 0; slot < std::ssize(experts); ++slot) {
      if (const std::int32_t expert = experts.data()[slot]; op_.has(expert)) {
        sorted.slots[ends[expert - op_.first]++] = slot;
      } else {
        places[slot] = {};
        std::fill_n(args.outputs.front().data<float>() + slot * op_.width(), op_.width(), 0.0F);
      }
    }
    for (std::int64_t i = 0, first = 0; i < op_.count; first = ends[i++]) {
      for (; first < ends[i]; first += kSlabRows) {
        const std::int64_t rows = std::min(kSlabRows, ends[i] - first);
        slabs[sorted.slab_count++] = {i, first, rows};
        for (std::int64_t row = 0; row < rows; ++row)
          places[sorted.slots[first + row]] = {first * bricks_ + row, rows};
      }
    }
    return sorted;
  }

  /// Prepares a row of x for the first slot that reads it, and copies that for the others.
  void prepare(const KernelArgs& args, const Sorted& sorted, std::int64_t row) const {
    const Tensor& x = args.inputs[kAt.x];
    const std::int64_t depth = op_.depth();
    const std::int64_t sharing = x.shape().rank() == 2 ? args.inputs[kAt.experts].shape()[1] : 1;
    const auto chunk = [&](const Place& place, std::int64_t brick) {
      const auto number = static_cast<std::size_t>(place.first + brick * place.stride);
      return args.scratch + number * preparer_.chunk_bytes;
    };
    const Place* prepared = nullptr;
    for (const Place& place :
         std::span(sorted.places + row * sharing, static_cast<std::size_t>(sharing))) {
      if (place.stride == 0) continue;
      if (prepared == nullptr) {
        prepared = &place;
        preparer_.prepare(reinterpret_cast<const std::byte*>(x.data<float>() + row * depth),
                          DType::f32, depth, chunk(place, 0), place.stride);
        continue;
      }
      for (std::int64_t brick = 0; brick < bricks_; ++brick)
        std::copy_n(chunk(*prepared, brick), preparer_.chunk_bytes, chunk(place, brick));
    }
  }

  /// The experts that are not in memory, each on one thread, so that their reads overlap.
  void read_and_multiply(const KernelArgs& args, const Sorted& sorted,
                         std::span<const std::int64_t> missing, std::int64_t panels) const {
    const std::span<const Slab> slabs(sorted.slabs, static_cast<std::size_t>(sorted.slab_count));
    parallel_for(std::ssize(missing), 1, [&](std::int64_t begin, std::int64_t end) {
      for (const std::int64_t number : std::span(missing.data() + begin, missing.data() + end)) {
        const ResidentExperts::Held expert = resident_->read(number);
        for (const Slab& slab : std::ranges::equal_range(slabs, number, {}, &Slab::expert)) {
          for (std::int64_t panel = 0; panel < panels; ++panel)
            multiply(args, sorted, slab, panel, expert.get());
        }
        resident_->offer(number, expert);
      }
    });
  }

  /// With a matrix of the expert's `own`, or else with the whole stack.
  void multiply(const KernelArgs& args, const Sorted& sorted, const Slab& slab,
                std::int64_t own_panel, const Expert* own) const {
    const std::int64_t first_output = own != nullptr ? 0 : slab.expert * op_.width();
    const std::int64_t panel = first_output / kPanel + own_panel;
    const std::int64_t begin = std::max(panel * kPanel, first_output);
    const std::int64_t end = std::min((panel + 1) * kPanel, first_output + op_.width());
    if (begin >= end) return;
    HWY_ALIGN Word totals[kSlabRows * kPanel];
    const Task task{
        .panel = panel, .rows = slab.rows, .bricks = bricks_, .first_chunk = slab.first * bricks_};
    const Tensor& bias = args.inputs[kAt.bias];
    if (own != nullptr) {
      resident_->multiply(*own, task, args.scratch, totals);
      add_bias(task, bias.defined() ? bias.slice(slab.expert * op_.width(), op_.width()) : bias,
               totals);
    } else {
      whole_->multiply(args, task, args.scratch, totals);
      add_bias(task, bias, totals);
    }
    store(args, sorted.slots + slab.first, slab.rows, totals + begin % kPanel, begin - first_output,
          end - begin);
  }

  /// Each row of the totals to its slot, as `count` outputs from `first` on.
  void store(const KernelArgs& args, const std::int64_t* slots, std::int64_t rows,
             const Word* totals, std::int64_t first, std::int64_t count) const {
    float* out = args.outputs.front().data<float>() + first;
    for (std::int64_t row = 0; row < rows; ++row)
      convert_floats(totals + row * kPanel, count, out + slots[row] * op_.width());
  }

  void multiply_backward(const KernelArgs& args, const Sorted& sorted) const {
    std::vector<std::pair<std::int64_t, std::vector<Task>>> experts;
    for (const Slab& slab : std::span(sorted.slabs, sorted.slabs + sorted.slab_count)) {
      if (experts.empty() || experts.back().first != slab.expert)
        experts.push_back({slab.expert, {}});
      experts.back().second.push_back(
          {.first_row = slab.first, .rows = slab.rows, .first_chunk = slab.first * bricks_});
    }
    const auto to_slots = [&](const Task& task, Word* totals) {
      const std::int64_t first = task.panel * kPanel;
      if (first >= op_.width()) return;
      store(args, sorted.slots + task.first_row, task.rows, totals, first,
            std::min(kPanel, op_.width() - first));
    };
    const std::int64_t strips = ceil_div(op_.width(), kBrickDepth);
    parallel_for(std::ssize(experts) * strips, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        const auto& [expert, slabs] = experts.data()[i / strips];
        backward_->multiply(args, expert * op_.rows(), i % strips, slabs, to_slots);
      }
    });
  }

  ops::RoutedMatmul op_;
  Absorbed absorbed_;
  /// One of the two is null.
  std::unique_ptr<PlacedMatrix> whole_;
  std::unique_ptr<ResidentExperts> resident_;
  /// Null for a forward product.
  std::unique_ptr<BackwardProduct> backward_;
  Preparer preparer_;
  std::int64_t bricks_;
  std::size_t most_slots_;
};

}  // namespace

void add_experts(KernelTable& table) {
  table.add(choose_experts);
  table.add(RoutedKernel::make);
  table.add(mix_experts);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_experts)
}
#endif
