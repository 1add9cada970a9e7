// The op `choose_keys`.
#include <bit>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/indexer.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

using ops::kPageTokens;

class IndexerKernel final : public Kernel {
 public:
  using Op = ops::ChooseKeys;

  static std::unique_ptr<Kernel> make(const Op& op, const KernelRequest& request) {
    return std::make_unique<IndexerKernel>(op, ops::named_types<Op>(request.inputs));
  }

  IndexerKernel(const Op& op, const Op::Types& in)
      : op_(op),
        wave_(std::min(in.q.shape()[0], kMostInWave)),
        most_runs_(in.page_table.shape()[1] * kPageTokens / op.run) {}

  std::size_t scratch_bytes() const override {
    return static_cast<std::size_t>(wave_ * most_runs_) * sizeof(std::int32_t);
  }

  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<Op>(args.inputs);
    const std::int64_t rows = in.positions.size();
    const std::int64_t d = in.k.shape()[1];
    for (std::int64_t row = 0; row < rows; ++row)
      write_floats(in.k.data<float>() + row * d, d, in.cache,
                   Op::key_index(in, row, places(in, row) - 1));

    for (std::int64_t first = 0; first < rows; first += wave_) {
      const std::int64_t count = std::min(wave_, rows - first);
      const auto scores_of = [&](std::int64_t i) {
        return std::span(reinterpret_cast<std::int32_t*>(args.scratch) + i * most_runs_,
                         static_cast<std::size_t>(places(in, first + i) / op_.run));
      };
      std::int64_t longest = 0;
      for (std::int64_t i = 0; i < count; ++i)
        longest = std::max(longest, std::ssize(scores_of(i)));
      // The rows take turns at a few keys, which stay in the CPU's cache meanwhile.
      parallel_for(longest > op_.most ? ceil_div(longest, kRunsInTask) : 0, 1,
                   [&](std::int64_t begin, std::int64_t end) {
                     for (std::int64_t task = begin * count; task < end * count; ++task) {
                       visit_floating(in.cache.dtype(), [&]<class T>(T) {
                         score<T>(in, first + task % count, task / count * kRunsInTask,
                                  scores_of(task % count));
                       });
                     }
                   });
      parallel_for(count, grain_for(longest), [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t i = begin; i < end; ++i)
          choose(scores_of(i), places(in, first + i),
                 args.outputs[0].slice(first + i, 1).span<std::int32_t>());
      });
    }
  }

 private:
  /// So many rows have their scores in the scratch memory at a time.
  static constexpr std::int64_t kMostInWave = 32;
  static constexpr std::int64_t kRunsInTask = 64;

  static std::int64_t places(In<Op> in, std::int64_t row) {
    return in.positions.data<std::int32_t>()[row] + 1;
  }

  /// A score is never negative, so it is kept as its bits, which are in the same order.
  template <class T>
  void score(In<Op> in, std::int64_t row, std::int64_t first,
             std::span<std::int32_t> scores) const {
    const std::int64_t d = in.k.shape()[1];
    const std::int64_t width = in.q.shape()[1];
    const float* queries = in.q.data<float>() + row * width;
    for (std::int64_t run = first; run < std::min(first + kRunsInTask, std::ssize(scores)); ++run) {
      const T* key = in.cache.data<T>() + Op::key_index(in, row, (run + 1) * op_.run - 1);
      float total = 0;
      for (const float* query = queries; query != queries + width; query += d) {
        LaneSums sums;
        for_each_vector(0, d, [&](std::int64_t i, auto part) HWY_ATTR {
          sums.add(hn::Mul(part.load(query + i), part.load(key + i)));
        });
        const float dot = sums.total();
        total += std::isnan(dot) ? HUGE_VALF : std::max(0.0F, dot);
      }
      scores[static_cast<std::size_t>(run)] = std::bit_cast<std::int32_t>(total);
    }
  }

  void choose(std::span<const std::int32_t> scores, std::int64_t places,
              std::span<std::int32_t> words) const {
    std::ranges::fill(words, 0);
    const auto take = [&](std::int64_t first, std::int64_t count) {
      const std::uint64_t bits = ((std::uint64_t{1} << count) - 1) << first % kPageTokens;
      if (count > 0)
        words[static_cast<std::size_t>(first / kPageTokens)] |= static_cast<std::int32_t>(bits);
    };
    if (std::ssize(scores) <= op_.most) {
      for (std::int64_t first = 0; first < places; first += kPageTokens)
        take(first, std::min(kPageTokens, places - first));
      return;
    }
    const auto count_above = [&](std::int32_t bar) {
      std::int32_t count = 0;
      for (const std::int32_t score : scores) count += score > bar ? 1 : 0;
      return count;
    };
    // The score of the last run that is taken, bit by bit.
    std::int32_t last = 0;
    for (std::int32_t bit = 1 << 30; bit != 0; bit >>= 1)
      last |= count_above((last | bit) - 1) >= op_.most ? bit : 0;
    std::int64_t equals = op_.most - count_above(last);
    std::int64_t first = 0;
    for (const std::int32_t score : scores) {
      if (score > last || (score == last && equals-- > 0)) take(first, op_.run);
      first += op_.run;
    }
    take(first, places - first);
  }

  Op op_;
  std::int64_t wave_, most_runs_;
};

}  // namespace

void add_indexer(KernelTable& table) { table.add(IndexerKernel::make); }

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_indexer)
}
#endif
