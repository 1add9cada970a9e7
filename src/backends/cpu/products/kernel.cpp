// The one kernel of every product with floating-point x. It runs up to three matrices over the same
// x in one round of tasks, with a norm as it prepares x and the rest as it stores the totals.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "backends/cpu/kernel_table.hpp"
#include "core/mapped_file.hpp"
#include "core/wired.hpp"
#include "ops/product_parts.hpp"
#include "runtime/weight_store.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/kernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/backward-inl.hpp"
#include "backends/cpu/simd/math-inl.hpp"
#include "backends/cpu/simd/norm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

using Fused = ops::FusedLinear;
using Positions = Fused::Inputs<std::size_t>;
using ops::kNoInput;
using ops::tensor_at;

/// Rows of a matrix are its product with the identity, taken one brick at a time. That is next to
/// nothing beside a layer, works in any format, and shares the packed form with a tied head.
class EmbeddingKernel final : public Kernel {
 public:
  static std::unique_ptr<Kernel> make(const ops::QuantizedEmbedding& op,
                                      const KernelRequest& request, Extensions extensions) {
    return std::make_unique<EmbeddingKernel>(op, request, extensions);
  }

  EmbeddingKernel(const ops::QuantizedEmbedding& op, const KernelRequest& request,
                  Extensions extensions)
      : matrix_(request, extensions, {op.format, op.shape, op.precision}, kAt.matrix, absorbed_) {}

  bool absorbed(std::size_t input) const override { return absorbed_[input]; }

  void run(const KernelArgs& args) const override {
    const Tensor& ids = args.inputs[kAt.ids];
    const Tensor& out = args.outputs.front();
    const std::int64_t depth = out.shape().columns();
    // Neighbouring ids in one panel share a product, so the ids are the inner loop.
    const auto work = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      HWY_ALIGN Word totals[kBrickDepth * kPanel];
      std::array<std::int64_t, 2> done{-1};
      for (std::int64_t item = begin; item < end; ++item) {
        const std::int64_t brick = item / ids.size();
        const std::int64_t place = item % ids.size();
        const std::int64_t id = ops::index_at(ids, place);
        if (const std::array wanted{id / kPanel, brick}; std::exchange(done, wanted) != wanted)
          decoder_.decode(args, id / kPanel, brick, totals);
        float* to = out.data<float>() + place * depth + brick * kBrickDepth;
        for (std::int64_t k = 0; k < std::min(kBrickDepth, depth - brick * kBrickDepth); ++k)
          to[k] = totals[k * kPanel + id % kPanel];
      }
    };
    parallel_for(ceil_div(depth, kBrickDepth) * ids.size(), 4, work);
  }

 private:
  static constexpr auto kAt = ops::QuantizedEmbedding::at;

  Absorbed absorbed_;
  PlacedMatrix matrix_;
  BrickDecoder decoder_{matrix_};
};

/// A backward product of weights that a forward one may have packed, or of a family that has no
/// reader of its own.
class BackwardKernel final : public Kernel {
 public:
  static bool applies(const KernelRequest& request, const ops::QuantizedMatmul& op,
                      std::size_t codes) {
    const bool shares = request.constant(codes) != nullptr &&
                        (op.format.family != Family::floats || op.rounds_floats);
    return op.backward && (shares || !reads_backward(op.format.family));
  }

  BackwardKernel(const KernelRequest& request, Extensions extensions,
                 const ops::QuantizedMatmul& op, const Positions& at)
      : at_(at),
        matrix_(request, extensions,
                {op.format, op.shape, op.rounds_floats ? op.precision : Precision::exact},
                at.layers[0].matrix, absorbed_),
        product_(matrix_, op.depth(), op.rounds_floats && op.precision != Precision::exact),
        scratch_bytes_(prepared_bytes(request.type(at.x).shape, product_.preparer().chunk_bytes)) {}

  std::size_t scratch_bytes() const override { return scratch_bytes_; }
  bool absorbed(std::size_t input) const override { return absorbed_[input]; }

  void run(const KernelArgs& args) const override {
    const Tensor& x = args.inputs[at_.x];
    const Tensor& out = args.outputs.front();
    const std::int64_t depth = x.shape().columns();
    const std::int64_t strips = ceil_div(out.shape().columns(), kBrickDepth);
    const Preparer preparer = product_.preparer();
    const auto store = [&](const Task& task, Word* totals) {
      if (task.panel * kPanel >= out.shape().columns()) return;
      add_bias(task, tensor_at(args.inputs, at_.layers[0].bias), totals);
      store_totals(task, totals, tensor_at(args.inputs, at_.residual), out);
    };
    for (std::int64_t first = 0; first < x.shape().rows(); first += kPreparedRows) {
      const Slabs slabs{first, std::min(kPreparedRows, x.shape().rows() - first), 128};
      prepare_rows(slabs, depth, [&](std::int64_t row, std::int64_t chunk, std::int64_t stride) {
        preparer.prepare(x.raw() + row * depth * size_of(x.dtype()), x.dtype(), depth,
                         args.scratch + static_cast<std::size_t>(chunk) * preparer.chunk_bytes,
                         stride);
      });
      std::vector<Task> tasks;
      for (std::int64_t top = 0; top < slabs.rows; top += slabs.slab_rows) {
        tasks.push_back({.first_row = first + top,
                         .rows = std::min(slabs.slab_rows, slabs.rows - top),
                         .first_chunk = top * ceil_div(depth, kBrickDepth)});
      }
      // Each share of the slabs decodes a strip again, so there are several only for idle threads.
      const std::int64_t share =
          ceil_div(slabs.count(), ceil_div(get_num_threads(), std::max<std::int64_t>(strips, 1)));
      parallel_for(strips * ceil_div(slabs.count(), share), 1,
                   [&](std::int64_t begin, std::int64_t end) {
                     for (std::int64_t i = begin; i < end; ++i) {
                       const std::int64_t from = i / strips * share;
                       const std::span own(tasks.begin() + from,
                                           tasks.begin() + std::min(from + share, slabs.count()));
                       product_.multiply(args, 0, i % strips, own, store);
                     }
                   });
    }
  }

 private:
  Positions at_;
  Absorbed absorbed_;
  PlacedMatrix matrix_;
  BackwardProduct product_;
  std::size_t scratch_bytes_;
};

class ProductKernel final : public Kernel {
 public:
  /// The node has the inputs of `op` at these positions, and the first `count` of its layers.
  ProductKernel(const KernelRequest& request, Extensions extensions, const Fused& op,
                const Positions& at, std::size_t count)
      : op_(op), at_(at) {
    layers_.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      Layer& layer = layers_.emplace_back(
          Layer{{request, extensions, op.layers[i], at.layers[i].matrix, absorbed_}});
      layer.preparer = layer.matrix.preparer();
      place_chunks(layer, request.type(at.x).shape);
      layer.panels = ceil_div(op.layers[i].width(), kPanel);
      if (i == 0 || !op.gated) panels_ += layer.panels;
    }
  }

  std::size_t scratch_bytes() const override { return scratch_bytes_; }
  bool absorbed(std::size_t input) const override { return absorbed_[input]; }

  void run(const KernelArgs& args) const override {
    const Tensor& x = args.inputs[at_.x];
    // With a one-dimensional x, a graph's input of fewer rows can be the weights.
    if (x.shape().columns() != op_.layers.front().depth() ||
        args.outputs.front().shape().columns() != op_.layers.front().width())
      throw Unsupported("graph: the weights of a product must have the shape that was planned");
    share_out(
        x.shape(), panels_, [&](const Slabs& slabs) { prepare(args, slabs); },
        [&](const Task& task, Word* totals) { work(args, task, totals); });
  }

 private:
  struct Layer {
    PlacedMatrix matrix;
    Preparer preparer{};
    /// Where in the scratch memory its chunks are, and whether it is the first layer to use them.
    std::size_t chunks = 0;
    bool prepares = true;
    std::int64_t panels = 0;
  };

  void place_chunks(Layer& layer, const Shape& x) {
    const Layer& first = *std::find_if(layers_.begin(), layers_.end(), [&](const Layer& other) {
      return other.preparer == layer.preparer;
    });
    layer.prepares = &first == &layer;
    layer.chunks = layer.prepares ? scratch_bytes_ : first.chunks;
    if (layer.prepares) scratch_bytes_ += prepared_bytes(x, layer.preparer.chunk_bytes);
  }

  /// The first step: turns rows of x, after their norm, into each route's chunks.
  void prepare(const KernelArgs& args, const Slabs& slabs) const {
    const Tensor& x = args.inputs[at_.x];
    const std::int64_t depth = x.shape().columns();
    prepare_rows(slabs, depth, [&](std::int64_t row, std::int64_t first, std::int64_t stride) {
      const auto write = [&](const std::byte* elements, std::int64_t k, std::int64_t count) {
        const auto chunk = static_cast<std::size_t>(first + k / kBrickDepth * stride);
        for (const Layer& layer : layers_) {
          std::byte* to = args.scratch + layer.chunks + chunk * layer.preparer.chunk_bytes;
          if (layer.prepares) layer.preparer.prepare(elements, x.dtype(), count, to, stride);
        }
      };
      const std::byte* elements = x.raw() + row * depth * size_of(x.dtype());
      if (op_.norm == Norm::none) return write(elements, 0, depth);

      const auto* floats = reinterpret_cast<const float*>(elements);
      const float* weight = args.inputs[at_.norm_weight].data<float>();
      const Tensor& bias = args.inputs[at_.norm_bias];
      const RowNorm norm = RowNorm::of(floats, depth, op_.norm, op_.eps);
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init)
      std::array<float, 16 * kBrickDepth> normalized;
      for (std::int64_t k = 0; k < depth; k += std::ssize(normalized)) {
        const std::int64_t count = std::min(std::ssize(normalized), depth - k);
        norm.apply(floats + k, count, weight + k, bias.defined() ? bias.data<float>() + k : nullptr,
                   normalized.data());
        write(reinterpret_cast<const std::byte*>(normalized.data()), k, count);
      }
    });
  }

  /// totals = one panel of one layer, with its bias.
  void multiply(const KernelArgs& args, std::size_t index, const Task& task, Word* totals) const {
    const Layer& layer = layers_[index];
    layer.matrix.multiply(args, task, args.scratch + layer.chunks, totals);
    add_bias(task, tensor_at(args.inputs, at_.layers[index].bias), totals);
  }

  /// The layers' panels are numbered one after the other. A gated task takes one of each layer.
  void work(const KernelArgs& args, Task task, Word* totals) const {
    std::size_t index = 0;
    while (task.panel >= layers_[index].panels) task.panel -= layers_[index++].panels;
    multiply(args, index, task, totals);
    if (index > 0) return store_totals(task, totals, Tensor(), args.outputs[index]);

    visit_activation(op_.activation, [&](const auto& function) HWY_ATTR {
      for (Word* total = totals; total != totals + task.rows * kPanel; total += kLanes)
        hn::Store(function(hn::Load(df, total)), df, total);
    });
    if (op_.gated) multiply_by_second_layer(args, task, totals);
    store_totals(task, totals, tensor_at(args.inputs, at_.residual), args.outputs.front());
  }

  HWY_NOINLINE void multiply_by_second_layer(const KernelArgs& args, const Task& task,
                                             Word* totals) const {
    HWY_ALIGN Word second[kSlabRows * kPanel];
    multiply(args, 1, task, second);
    for (std::int64_t i = 0; i < task.rows * kPanel; i += kLanes)
      hn::Store(hn::Mul(hn::Load(df, totals + i), hn::Load(df, second + i)), df, totals + i);
  }

  Fused op_;
  Positions at_;
  std::vector<Layer> layers_;
  Absorbed absorbed_;
  std::int64_t panels_ = 0;
  std::size_t scratch_bytes_ = 0;
};

std::unique_ptr<Kernel> one_layer(const KernelRequest& request, Extensions extensions,
                                  const ops::QuantizedMatmul& op, const ops::ProductPositions& at) {
  const Positions positions{at.x, kNoInput, kNoInput, kNoInput, {{{at.bias, at.matrix}}}};
  if (BackwardKernel::applies(request, op, at.matrix.codes))
    return std::make_unique<BackwardKernel>(request, extensions, op, positions);
  return std::make_unique<ProductKernel>(request, extensions, Fused{.layers = {op}}, positions, 1);
}

/// Whether 16-bit integers hold this row at least as well as bf16 arithmetic would. They do unless
/// a chunk is ruled by outliers: a value within 2^-6 of its chunk's largest keeps all its 8 bits.
bool suits_integers(const BFloat16* x, std::int64_t depth) {
  for (const BFloat16* end = x + depth; x != end; x += kBrickDepth) {
    const float absmax = absmax_of(x, kBrickDepth);
    if (absmax != 0 && !(absmax > 0x1p-100F && std::isfinite(absmax))) return false;
    std::size_t kept = 0;
    for (std::int64_t i = 0; i < kBrickDepth; i += kLanes) {
      kept += hn::CountTrue(df, hn::Ge(hn::Abs(load_floats(x + i)), splat(absmax / 64)));
    }
    if (kept < kBrickDepth / 2) return false;
  }
  return true;
}

/// One bf16 row times NF4, `exact`. Decoding the weights is then most of the work, and integers
/// halve it. Their rounded codebook is closer than one in bf16; FP4's smallest entry would not be.
class SingleBf16Row final : public Kernel {
 public:
  static bool applies(const KernelRequest& request, const ops::QuantizedMatmul& op,
                      const ops::ProductPositions& at) {
    const TensorType& x = request.type(at.x);
#if ANYBIT_VNNI
    if (op.bf16_codebook && has_bf16_products()) return false;
#endif
    // Not for constant weights, which would be packed twice.
    return x.dtype == DType::bf16 && x.shape.rows() == 1 && op.precision == Precision::exact &&
           !op.backward && op.depth() % kBrickDepth == 0 && find_quant4(op.format) == Quant4::nf4 &&
           request.constant(at.matrix.codes) == nullptr;
  }

  SingleBf16Row(const KernelRequest& request, Extensions extensions, const ops::QuantizedMatmul& op,
                const ops::ProductPositions& at)
      : x_(at.x),
        integers_(one_layer(request, extensions, {op.format, op.shape, Precision::fast}, at)),
        floats_(one_layer(request, extensions, op, at)) {}

  std::size_t scratch_bytes() const override {
    return std::max(integers_->scratch_bytes(), floats_->scratch_bytes());
  }

  void run(const KernelArgs& args) const override {
    const Tensor& x = args.inputs[x_];
    (suits_integers(x.data<BFloat16>(), x.size()) ? integers_ : floats_)->run(args);
  }

 private:
  std::size_t x_;
  std::unique_ptr<Kernel> integers_;
  std::unique_ptr<Kernel> floats_;
};

/// Always in the same pieces, whose sums are added in order, whatever the number of threads.
class DotKernel final : public Kernel {
 public:
  void run(const KernelArgs& args) const override {
    const auto in = ops::named_inputs<ops::Matmul>(args.inputs);
    std::array<double, 64> sums{};
    const std::int64_t size = in.a.size();
    const std::int64_t piece = std::max(4 * kGrain, ceil_div(size, std::ssize(sums)));
    visit_floating(in.a.dtype(), [&]<class T>(T) {
      const T* a = in.a.data<T>();
      const T* b = in.b.data<T>();
      parallel_for(ceil_div(size, piece), 1, [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
        const auto term = [&](std::int64_t i, auto part)
                              HWY_ATTR { return hn::Mul(part.load(a + i), part.load(b + i)); };
        for (std::int64_t i = begin; i < end; ++i) {
          sums[static_cast<std::size_t>(i)] =
              sum_over(i * piece, std::min((i + 1) * piece, size), term);
        }
      });
      *args.outputs.front().data<T>() =
          static_cast<T>(static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0)));
    });
  }
};

std::unique_ptr<Kernel> product(const ops::QuantizedMatmul& op, const KernelRequest& request,
                                Extensions extensions) {
  constexpr auto kAt = ops::QuantizedMatmul::at;
  if (SingleBf16Row::applies(request, op, kAt))
    return std::make_unique<SingleBf16Row>(request, extensions, op, kAt);
  return one_layer(request, extensions, op, kAt);
}

std::unique_ptr<Kernel> fused_linear(const Fused& op, const KernelRequest& request,
                                     Extensions extensions) {
  if (BackwardKernel::applies(request, op.layers[0], Fused::at.layers[0].matrix.codes))
    return std::make_unique<BackwardKernel>(request, extensions, op.layers[0], Fused::at);
  const std::size_t count = Fused::count_layers(ops::named_types<Fused>(request.inputs));
  return std::make_unique<ProductKernel>(request, extensions, op, Fused::at, count);
}

/// a · b is the backward product with the weights b.
std::unique_ptr<Kernel> matmul(const ops::Matmul& /*op*/, const KernelRequest& request,
                               Extensions extensions) {
  constexpr auto kAt = ops::Matmul::at;
  const Shape& b = request.type(kAt.b).shape;
  if (b.rank() == 1) return std::make_unique<DotKernel>();
  return one_layer(request, extensions, {.shape = b, .backward = true},
                   {kAt.a, kNoInput, ops::only_codes(kAt.b)});
}

}  // namespace

void add_products(KernelTable& table) {
  table.add(product);
  // A backward product is fused only with the residual.
  table.add(fused_linear).supports = [](const ir::Node& node, InputTypes inputs) {
    const auto& op = std::get<Fused>(node.op);
    return std::ranges::none_of(op.layers, &ops::QuantizedMatmul::backward) ||
           (Fused::count_layers(ops::named_types<Fused>(inputs)) == 1 && op.norm == Norm::none &&
            op.activation == Activation::none);
  };
  table.add(EmbeddingKernel::make);
  table.add(matmul);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_products)
}
#endif
