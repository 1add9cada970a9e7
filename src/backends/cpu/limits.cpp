// What the hardware can do at most: loops that only read, or only multiply.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>

#include "anybit/backends/builtin.hpp"
#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/limits.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/intrinsics-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// Enough independent sums to hide an instruction's latency, and few enough for 16 registers.
constexpr int kChains = 12;
constexpr std::int64_t kRounds = 1 << 20;

/// The best of several runs of `work(thread)` on all threads, in `amount` per second and thread.
double best_rate(double amount, FunctionRef<std::int32_t(std::int64_t)> work) {
  double shortest = HUGE_VAL;
  std::atomic<std::int32_t> used{0};  // Or the compiler would drop the work.
  for (int run = 0; run < 12; ++run) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(get_num_threads(), 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t thread = begin; thread < end; ++thread) used ^= work(thread);
    });
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    shortest = std::min(shortest, took.count());
  }
  return amount * get_num_threads() / shortest;
}

/// In four streams, which fill the bus better than one.
HWY_NOINLINE std::int32_t read_all(const std::int32_t* data, std::int64_t count) {
  const std::int64_t quarter = count / 4;
  Ints sum = hn::Zero(di32);
  for (std::int64_t i = 0; i < quarter; i += kLanes) {
    for (int stream = 0; stream < 4; ++stream)
      sum = hn::Xor(sum, hn::Load(di32, data + stream * quarter + i));
  }
  return hn::GetLane(hn::SumOfLanes(di32, sum));
}

template <class Sum, class Step>
HWY_INLINE std::int32_t repeat(Sum start, const Step& step) {
  Sum sums[kChains];
  ANYBIT_UNROLL(12)
  for (int i = 0; i < kChains; ++i) {
    sums[i] = hn::Add(start, hn::Set(hn::DFromV<Sum>(), static_cast<hn::TFromV<Sum>>(i)));
  }
  for (std::int64_t round = 0; round < kRounds; ++round) {
    ANYBIT_UNROLL(12)
    for (int i = 0; i < kChains; ++i) sums[i] = step(sums[i]);
  }
  Ints all = hn::Zero(di32);
  ANYBIT_UNROLL(12)
  for (int i = 0; i < kChains; ++i) all = hn::Xor(all, hn::BitCast(di32, sums[i]));
  return hn::GetLane(all);
}

}  // namespace

CpuLimits measure_limits([[maybe_unused]] Extensions extensions) {
  // Far more than any cache holds.
  const std::int64_t share = (std::int64_t{1} << 27) / get_num_threads() / 1024 * 1024;
  const Tensor data = Tensor::empty(DType::i32, {get_num_threads(), share});
  std::fill_n(data.data<std::int32_t>(), data.size(), 1);
  const auto read = [&](std::int64_t thread) {
    return read_all(data.data<std::int32_t>() + thread * share, share);
  };
  const auto floats = [](std::int64_t thread) HWY_ATTR {
    const Floats x = splat(static_cast<float>(thread + 1) * 1e-3F);
    return repeat(x, [x](Floats sum) HWY_ATTR { return hn::MulAdd(sum, x, x); });
  };
  const auto integers = [](std::int64_t thread) HWY_ATTR {
    const Ints x = splat_int(static_cast<std::int32_t>(thread + 3));
    return repeat(x, [x](Ints sum) HWY_ATTR {
      return multiply_add_pairs(hn::BitCast(di16, sum), hn::BitCast(di16, x), sum);
    });
  };
  constexpr double kProducts = kRounds * kChains * kLanes;
  CpuLimits limits{best_rate(4.0 * static_cast<double>(share), read), best_rate(kProducts, floats),
                   best_rate(2 * kProducts, integers)};
  limits.byte_multiply_adds = limits.integer_multiply_adds;
#if ANYBIT_BYTE_PRODUCTS
  const auto bytes = [&](std::int64_t thread) HWY_ATTR {
    const Ints x = splat_int(static_cast<std::int32_t>(thread + 3));
#if ANYBIT_SHORT_SUMS
    if (!extensions.dot_products) {
      return repeat(hn::BitCast(di16, x), [x](Shorts sum) HWY_ATTR {
        sum = hn::Add(sum, multiply_byte_pairs(hn::BitCast(di32, sum), x));
        keep_in_register(sum);
        return sum;
      });
    }
#endif
    return repeat(x, [x](Ints sum) HWY_ATTR { return multiply_add_quads(sum, x, sum); });
  };
  if (ANYBIT_SHORT_SUMS || extensions.dot_products)
    limits.byte_multiply_adds = best_rate(4 * kProducts, bytes);
#endif
  return limits;
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit {
namespace cpu {
HWY_EXPORT(measure_limits);
}

CpuLimits measure_cpu_limits() {
  const cpu::InstructionSet set = cpu::find_instruction_set({});
  return cpu::HWY_DISPATCH_TABLE(measure_limits)[cpu::dispatch_index(set.target)](set.extensions);
}
}  // namespace anybit
#endif
