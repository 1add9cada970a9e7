// The words that ext/gpu/kernels are written in, for SYCL, and then those kernels: KERNELS names
// their file. Only oneAPI's compiler builds this.
#include <cstring>

#include "embedded.hpp"
#include "sycl/atomics.hpp"
#include "sycl/kernels.hpp"

std::string_view anybit::ext::embedded() { return {}; }

namespace kernels {
namespace gpu = anybit::ext::gpu;

template <class T>
T value_of(gpu::Argument argument) {
  if (argument.size != sizeof(T)) throw std::logic_error("a kernel's argument has another type");
  T value;
  std::memcpy(static_cast<void*>(&value), argument.data, sizeof(T));
  return value;
}

template <auto kKernel, class... Parameters>
gpu::SyclKernel launcher(void (* /*signature*/)(Parameters...)) {
  return [](sycl::queue& queue, sycl::nd_range<1> range, std::span<const gpu::Argument> arguments) {
    if (arguments.size() != sizeof...(Parameters))
      throw std::logic_error("a kernel has another number of parameters");
    const auto launch = [&](Parameters... values) {
      queue.parallel_for(range,
                         [=](sycl::nd_item<1> /*item*/)
                             [[sycl::reqd_work_group_size(gpu::kWorkGroup),
                               sycl::reqd_sub_group_size(gpu::kTeam)]] { kKernel(values...); });
    };
    auto next = arguments.begin();
    std::apply(launch, std::tuple{value_of<Parameters>(*next++)...});  // Braces keep the order.
  };
}

using i8 = std::int8_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using i32 = std::int32_t;
using u32 = std::uint32_t;
using i64 = std::int64_t;
using u64 = std::uint64_t;
using f32 = float;
using f64 = double;

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};
using uint2 = Two<u32>;
using uint4 = Four<u32>;
using float4 = Four<float>;

#define KERNEL(name, parameters)                                                      \
  static void name parameters;                                                        \
  const auto name##_entry = gpu::sycl_kernels().emplace(#name, launcher<name>(name)); \
  static void name parameters
#define DEVICE [[maybe_unused, gnu::always_inline]] static inline
#define GLOBAL
#define LOCAL
// NOLINTBEGIN(bugprone-macro-parentheses): it is a declaration.
#define SHARED(type, name, count) \
  auto& name = *sycl::ext::oneapi::group_local_memory_for_overwrite<type[count]>(own_group())
// NOLINTEND(bugprone-macro-parentheses)

#define ATOMIC_SPACE anybit::sycl_atomics
#include "gpu/atomic_words.hpp"

using sycl::cos, sycl::erfc, sycl::exp, sycl::fabs, sycl::fma, sycl::fmax, sycl::fmin,
    sycl::isfinite, sycl::isinf, sycl::isnan, sycl::log1p, sycl::rint, sycl::signbit, sycl::sin,
    sycl::sqrt, sycl::tanh;

DEVICE sycl::group<1> own_group() { return sycl::ext::oneapi::this_work_item::get_work_group<1>(); }
DEVICE int local_id() { return static_cast<int>(own_group().get_local_linear_id()); }
DEVICE i64 group_id() { return static_cast<i64>(own_group().get_group_linear_id()); }
DEVICE void group_barrier() { sycl::group_barrier(own_group()); }

// The value of the thread whose id differs in `bit`. A team is a sub-group.
DEVICE float swap_in_team(float* /*room*/, float value, int bit) {
  return sycl::permute_group_by_xor(sycl::ext::oneapi::this_work_item::get_sub_group(), value,
                                    static_cast<u32>(bit));
}

DEVICE float float_from_bits(u32 bits) { return sycl::bit_cast<float>(bits); }
DEVICE u32 bits_from_float(float value) { return sycl::bit_cast<u32>(value); }
DEVICE float half_to_float(u16 bits) { return sycl::bit_cast<sycl::half>(bits); }
DEVICE u16 float_to_half(float value) { return sycl::bit_cast<u16>(sycl::half(value)); }

#ifdef KERNELS
#include KERNELS
#endif

}  // namespace kernels
