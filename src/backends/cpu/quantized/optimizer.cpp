// Optimizer steps, a block of 256 at a time. A block is widened or dequantized into the first-level
// cache, updated there and written back, so every array is read and written once and nothing else
// is allocated. With max_unorm, a pass that writes nothing measures the norms first.
#include <algorithm>
#include <array>
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/portable_math.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/quantized/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/quantized/blockwise-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// The op's attributes as the loop uses them, worked out in double.
struct Factors {
  explicit Factors(const ops::OptimizerStep& op)
      : keep{narrow(op.beta1), narrow(op.beta2), narrow(op.beta3)},
        take{narrow(1 - op.beta1), narrow(1 - op.beta2), narrow(1 - op.beta3)},
        unbias_first(narrow(1 / (1 - portable::pow(op.beta1, static_cast<double>(op.step))))),
        unbias_root(
            narrow(1 / std::sqrt(1 - portable::pow(op.beta2, static_cast<double>(op.step))))),
        alpha(narrow(op.alpha)),
        eps(narrow(op.eps)),
        grad_scale(narrow(op.gnorm_scale)),
        coupled_decay(op.decouples_decay() ? 0 : narrow(op.weight_decay)),
        decoupled_decay(op.decouples_decay() ? narrow(op.lr * op.weight_decay) : 0),
        rate(narrow(op.lr)),
        first_step(op.step == 1),
        skip_zeros(op.skip_zeros) {}

  static float narrow(double value) { return static_cast<float>(value); }

  /// With beta1, beta2 or beta3.
  HWY_INLINE Floats average(std::size_t beta, Floats old, Floats value) const {
    return hn::MulAdd(old, splat(keep[beta - 1]), hn::Mul(value, splat(take[beta - 1])));
  }

  std::array<float, 3> keep, take;
  float unbias_first, unbias_root, alpha, eps, grad_scale, coupled_decay, decoupled_decay, rate;
  bool first_step, skip_zeros;
};

/// The state is state1, then state2, then AdEMAMix's second part of state1.
constexpr std::size_t moments_of(Optimizer rule) {
  return rule == Optimizer::ademamix ? 3 : rule == Optimizer::adam ? 2 : 1;
}

/// Advances the state, and returns the update u.
template <Optimizer kRule>
HWY_INLINE Floats advance(const Factors& f, Floats g, Floats* s) {
  if constexpr (kRule == Optimizer::momentum) {
    return s[0] = f.first_step ? g : hn::MulAdd(s[0], splat(f.keep[0]), g);
  } else if constexpr (kRule == Optimizer::lion) {
    const Floats direction = f.average(1, s[0], g);
    s[0] = f.average(2, s[0], g);
    const Floats sign =
        hn::IfThenZeroElse(hn::Eq(direction, hn::Zero(df)), hn::CopySignToAbs(splat(1), direction));
    return hn::IfThenElse(hn::IsFinite(direction), sign, hn::NaN(df));
  } else if constexpr (kRule == Optimizer::rmsprop || kRule == Optimizer::adagrad) {
    s[0] = kRule == Optimizer::rmsprop ? f.average(1, s[0], hn::Mul(g, g)) : hn::MulAdd(g, g, s[0]);
    return hn::Div(g, hn::Add(hn::Sqrt(s[0]), splat(f.eps)));
  } else {
    s[0] = f.average(1, s[0], g);
    s[1] = f.average(2, s[1], hn::Mul(g, g));
    Floats direction = hn::Mul(s[0], splat(f.unbias_first));
    if constexpr (kRule == Optimizer::ademamix) {
      s[2] = f.average(3, s[2], g);
      direction = hn::MulAdd(s[2], splat(f.alpha), direction);
    }
    return hn::Div(direction, hn::MulAdd(hn::Sqrt(s[1]), splat(f.unbias_root), splat(f.eps)));
  }
}

/// One block, as floats: in place where it is stored so, and otherwise in buffers.
struct Block {
  std::int64_t count;
  const float* grad;
  float* param;
  std::array<float*, 3> state;
  bool quantized;
};

struct Squares {
  double update = 0;
  double param = 0;
};

/// Either applies the step, or only adds the block's squares to `measured`.
template <Optimizer kRule, bool kApply>
void run_block(const Factors& factors, const Block& in, Squares& measured) {
  constexpr std::size_t kMoments = moments_of(kRule);
  // Copies, which the stores below cannot alias.
  const Factors f = factors;
  const Block block = in;
  LaneSums update_squares;
  LaneSums param_squares;
  for_each_vector(0, block.count, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats grad = part.load(block.grad + i);
    const Floats param = part.load(block.param + i);
    Floats old[kMoments];
    Floats s[kMoments];
    for (std::size_t j = 0; j < kMoments; ++j) s[j] = old[j] = part.load(block.state[j] + i);

    Floats g = hn::Mul(grad, splat(f.grad_scale));
    if (kMoments == 1 && f.coupled_decay != 0) g = hn::MulAdd(param, splat(f.coupled_decay), g);
    Floats u = advance<kRule>(f, g, s);
    Floats change = hn::Mul(u, splat(f.rate));
    if (f.decoupled_decay != 0) change = hn::MulAdd(param, splat(f.decoupled_decay), change);
    if (f.skip_zeros) {
      const auto skipped = hn::Eq(grad, hn::Zero(df));
      u = hn::IfThenZeroElse(skipped, u);
      change = hn::IfThenZeroElse(skipped, change);
      for (std::size_t j = 0; j < kMoments; ++j) s[j] = hn::IfThenElse(skipped, old[j], s[j]);
    }
    if constexpr (!kApply) {
      update_squares.add(part.fill_rest(hn::Mul(u, u), 0));
      param_squares.add(hn::Mul(param, param));
      return;
    }
    if (block.quantized) {
      Floats sum = s[0];
      for (std::size_t j = 1; j < kMoments; ++j) sum = hn::Add(sum, s[j]);
      const auto finite = hn::IsFinite(sum);
      change = hn::IfThenElse(finite, change, hn::NaN(df));
      for (std::size_t j = 0; j < kMoments; ++j) s[j] = hn::IfThenElseZero(finite, s[j]);
    }
    part.store(hn::Sub(param, change), block.param + i);
    for (std::size_t j = 0; j < kMoments; ++j) part.store(s[j], block.state[j] + i);
  });
  if constexpr (!kApply) {
    measured.update += update_squares.total();
    measured.param += param_squares.total();
  }
}

using RunBlock = void (*)(const Factors&, const Block&, Squares&);

template <bool kApply>
RunBlock block_function(Optimizer rule) {
  using enum Optimizer;
  switch (rule) {
    case ademamix:
      return run_block<ademamix, kApply>;
    case momentum:
      return run_block<momentum, kApply>;
    case lion:
      return run_block<lion, kApply>;
    case rmsprop:
      return run_block<rmsprop, kApply>;
    case adagrad:
      return run_block<adagrad, kApply>;
    default:
      return run_block<adam, kApply>;
  }
}

float smallest_positive(const CodeSearch& search) {
  float smallest = 1;
  for (const float entry : search.entries)
    smallest = entry > 0 ? std::min(smallest, entry) : smallest;
  return smallest;
}

/// Keeps a positive second moment from being rounded to zero; the reference says why.
void keep_positive(float* values, std::int64_t count, float floor) {
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats v = part.load(values + i);
    part.store(hn::IfThenElse(hn::Gt(v, hn::Zero(df)), hn::Max(v, splat(floor)), v), values + i);
  });
}

/// Where one moment is stored: as floats, or as codes.
struct Moment {
  float* floats = nullptr;
  std::uint8_t* codes = nullptr;
  float* absmax = nullptr;
  std::shared_ptr<const CodeSearch> search;
};

class Step {
 public:
  Step(const ops::OptimizerStep& op, In<ops::OptimizerStep> in)
      : grad_(in.grad),
        param_(in.param),
        rule_(op.rule()),
        quantized_(in.state1.dtype() == DType::u8) {
    for (std::size_t j = 0; j < moments_of(rule_); ++j) {
      // The third moment is the second part of state1.
      const Tensor& state = j == 1 ? in.state2 : in.state1;
      const std::int64_t part = j == 2 ? 1 : 0;
      if (quantized_) {
        const Tensor& absmax = j == 1 ? in.absmax2 : in.absmax1;
        moments_[j] = {nullptr, state.data<std::uint8_t>() + part * param_.size(),
                       absmax.data<float>() + part * ceil_div(param_.size(), kStateBlock),
                       CodeSearch::of(j == 1 ? in.code2 : in.code1)};
        if (j == 1) smallest_second_ = smallest_positive(*moments_[j].search);
      } else {
        moments_[j].floats = state.data<float>() + part * param_.size();
      }
    }
  }

  Squares run(const Factors& factors, bool apply, std::int64_t begin, std::int64_t end) const {
    const RunBlock function = apply ? block_function<true>(rule_) : block_function<false>(rule_);
    HWY_ALIGN float buffers[5][kStateBlock];
    Squares squares;
    for (std::int64_t first = begin; first < end; first += kStateBlock) {
      const std::int64_t count = std::min(kStateBlock, end - first);
      Block block{count,
                  as_floats(grad_, first, count, buffers[3]),
                  as_floats(param_, first, count, buffers[4]),
                  {},
                  quantized_};
      for (std::size_t j = 0; j < moments_of(rule_); ++j) {
        const Moment& m = moments_[j];
        block.state[j] = quantized_ ? buffers[j] : m.floats + first;
        if (quantized_) {
          dequantize_block(m.search->entries.data(), m.codes + first, count,
                           m.absmax[first / kStateBlock], buffers[j]);
        }
      }
      function(factors, block, squares);
      if (!apply) continue;
      if (param_.dtype() != DType::f32) write_floats(block.param, count, param_, first);
      for (std::size_t j = 0; quantized_ && j < moments_of(rule_); ++j) {
        const Moment& m = moments_[j];
        const float absmax = m.absmax[first / kStateBlock] = absmax_of(buffers[j], count);
        if (j == 1) keep_positive(buffers[j], count, smallest_second_ * absmax);
        code_values(*m.search, buffers[j], count, absmax, m.codes + first);
      }
    }
    return squares;
  }

 private:
  const Tensor& grad_;
  const Tensor& param_;
  Optimizer rule_;
  bool quantized_;
  std::array<Moment, 3> moments_;
  float smallest_second_ = 0;
};

void optimizer_step(const ops::OptimizerStep& op, In<ops::OptimizerStep> in, const Tensor& out) {
  const Step step(op, in);
  Factors factors(op);
  const std::int64_t size = in.param.size();
  Squares total;
  if (op.max_unorm > 0) {
    // Always the same pieces, added in order, whatever the number of threads.
    std::array<Squares, 128> pieces{};
    const std::int64_t piece = kGrain * (size / kGrain / std::ssize(pieces) + 1);
    parallel_for(ceil_div(size, piece), 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        pieces[static_cast<std::size_t>(i)] =
            step.run(factors, false, i * piece, std::min((i + 1) * piece, size));
      }
    });
    for (const Squares& squares : pieces)
      total = {total.update + squares.update, total.param + squares.param};
    factors.rate =
        Factors::narrow(op.lr * op.clip(std::sqrt(total.update), std::sqrt(total.param)));
  }
  *out.data<float>() = Factors::narrow(std::sqrt(total.update));
  parallel_for(size, kGrain / 2,
               [&](std::int64_t begin, std::int64_t end) { step.run(factors, true, begin, end); });
}

}  // namespace

void add_optimizer(KernelTable& table) { table.add(optimizer_step); }

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_optimizer)
}
#endif
