// Quantizing to and from 4 bits. A block is read twice, for its absmax and for its codes, while it
// is in the first-level cache.
#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/quantized/four_bit.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/nibbles-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// The largest block. Threads take whole spans, so no two of them share a block or a byte.
constexpr std::int64_t kSpan = 4096;

/// For each lane, how many midpoints lie below it.
HWY_INLINE Ints rank_among(const std::array<float, 15>& midpoints, Floats scaled) {
  Ints rank = hn::Zero(di32);
  ANYBIT_UNROLL(15)
  for (const float midpoint : midpoints) {
    rank = hn::Sub(rank, bits_of(hn::VecFromMask(df, hn::Gt(scaled, splat(midpoint)))));
  }
  return rank;
}

template <class T>
void quantize_span(const ops::Quantize4Bit& op, const T* x, std::int64_t count,
                   std::uint8_t* packed, float* absmax) {
  const Codebook4 book = codebook(op.type);
  const Narrow<std::uint8_t> d8;
  HWY_ALIGN std::uint8_t ranks[kSpan + 4 * kLanes];
  for (std::int64_t first = 0; first < count; first += op.blocksize, ++absmax) {
    const std::int64_t last = std::min(first + op.blocksize, count);
    *absmax = absmax_of(x + first, last - first);
    const Floats inverse = splat(inverse_absmax(*absmax));
    // A tail's other lanes are zero, which is also the padding of an odd count.
    for_each_vector(first, last, [&](std::int64_t i, auto part) HWY_ATTR {
      const Ints rank = rank_among(book.midpoints, hn::Mul(part.load(x + i), inverse));
      hn::StoreU(hn::DemoteTo(d8, rank), d8, ranks + i);
    });
  }
  hn::StoreU(hn::Zero(du8), du8, ranks + ceil_div(count, kLanes) * kLanes);

  const hn::Rebind<std::uint8_t, hn::ScalableTag<std::int16_t>> half;
  HWY_ALIGN std::uint8_t bytes[kSpan / 2];
  for (std::int64_t i = 0; i < count; i += 4 * kLanes) {
    const Bytes codes =
        hn::TableLookupBytes(hn::LoadDup128(du8, book.ascending.data()), hn::Load(du8, ranks + i));
    const Shorts pairs = hn::BitCast(di16, codes);
    const Shorts joined =
        hn::And(hn::Or(hn::ShiftLeft<4>(pairs), hn::ShiftRight<8>(pairs)), hn::Set(di16, 0xFF));
    hn::StoreU(hn::DemoteTo(half, joined), half, bytes + i / 2);
  }
  std::copy_n(bytes, ceil_div(count, 2), packed);
}

void quantize_4bit(const ops::Quantize4Bit& op, In<ops::Quantize4Bit> in,
                   Out<ops::Quantize4Bit> out) {
  const Tensor& x = in.x;
  parallel_for(x.size(), kSpan, [&](std::int64_t begin, std::int64_t end) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      for (std::int64_t first = begin; first < end; first += kSpan) {
        quantize_span(op, x.data<T>() + first, std::min(kSpan, end - first),
                      out.packed.data<std::uint8_t>() + first / 2,
                      out.absmax.data<float>() + first / op.blocksize);
      }
    });
  });
}

void dequantize_4bit(const ops::Dequantize4Bit& op, In<ops::Dequantize4Bit> in, const Tensor& out) {
  const NibbleReader reader(
      format_of(op.type, op.blocksize),
      {in.packed, in.absmax, in.nested_absmax, in.nested_code, in.nested_offset, Tensor()});
  parallel_for(out.size(), 2 * kGrain, [&](std::int64_t begin, std::int64_t end) {
    visit_floating(op.dtype,
                   [&]<class T>(T) { reader.read(begin, end - begin, out.data<T>() + begin); });
  });
}

}  // namespace

void add_four_bit(KernelTable& table) {
  table.add(quantize_4bit);
  table.add(dequantize_4bit);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_four_bit)
}
#endif
