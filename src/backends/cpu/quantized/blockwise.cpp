// Blockwise 8-bit quantization. code_search.hpp says how the nearest code is found.
#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/quantized/blockwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/quantized/blockwise-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// A larger block is read in several pieces.
constexpr std::int64_t kPiece = 4096;

/// In order and in double, as the reference does it: the mean is stored, so its last bit matters.
float mean_of(const Tensor& x) {
  double sum = 0;
  visit_floating(x.dtype(), [&]<class T>(T) {
    for (const T value : x.span<T>()) sum += static_cast<float>(value);
  });
  return x.size() == 0 ? 0 : static_cast<float>(sum / static_cast<double>(x.size()));
}

void quantize_blockwise(const ops::QuantizeBlockwise& op, In<ops::QuantizeBlockwise> in,
                        Out<ops::QuantizeBlockwise> out) {
  const Tensor& x = in.x;
  const std::shared_ptr<const CodeSearch> search = CodeSearch::of(in.code);
  const float mean = op.centred ? mean_of(x) : 0;
  if (op.centred) *out.offset.data<float>() = mean;
  const std::int64_t piece = std::min(op.blocksize, kPiece);
  parallel_for(
      x.size(), std::max(op.blocksize, kPiece), [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
        HWY_ALIGN float buffer[kPiece];
        const auto read = [&](std::int64_t first, std::int64_t count) -> const float* {
          const float* values = as_floats(x, first, count, buffer);
          if (!op.centred) return values;
          for (std::int64_t i = 0; i < count; ++i) buffer[i] = values[i] - mean;
          return buffer;
        };
        for (std::int64_t first = begin; first < end; first += op.blocksize) {
          const std::int64_t last = std::min(first + op.blocksize, end);
          float absmax = 0;
          for (std::int64_t i = first; i < last && !std::isnan(absmax); i += piece) {
            const std::int64_t count = std::min(piece, last - i);
            absmax = std::max(absmax_of(read(i, count), count), absmax);
          }
          out.absmax.data<float>()[first / op.blocksize] = absmax;
          for (std::int64_t i = first; i < last; i += piece) {
            const std::int64_t count = std::min(piece, last - i);
            code_values(*search, read(i, count), count, absmax, out.codes.data<std::uint8_t>() + i);
          }
        }
      });
}

void dequantize_blockwise(const ops::DequantizeBlockwise& op, In<ops::DequantizeBlockwise> in,
                          const Tensor& out) {
  const float offset = in.offset.defined() ? *in.offset.data<float>() : -0.0F;
  parallel_for(in.codes.size(), std::max(op.blocksize, kGrain),
               [&](std::int64_t begin, std::int64_t end) {
                 visit_floating(op.dtype, [&]<class T>(T) {
                   for (std::int64_t first = begin; first < end; first += op.blocksize) {
                     dequantize_block(in.code.data<float>(), in.codes.data<std::uint8_t>() + first,
                                      std::min(op.blocksize, end - first),
                                      in.absmax.data<float>()[first / op.blocksize],
                                      out.data<T>() + first, offset);
                   }
                 });
               });
}

}  // namespace

void add_blockwise(KernelTable& table) {
  table.add(quantize_blockwise);
  table.add(dequantize_blockwise);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_blockwise)
}
#endif
