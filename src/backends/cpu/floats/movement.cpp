// Kernels that memory bandwidth bounds whatever the instruction set, so they are compiled once.
#include <algorithm>
#include <cstring>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/reference/kernels.hpp"
#include "core/elements.hpp"

namespace anybit::cpu {
namespace {

void identity(const ops::Identity& /*op*/, In<ops::Identity> in, const Tensor& out) {
  const Tensor& x = in.x;
  parallel_for(static_cast<std::int64_t>(x.bytes()), 16 * kGrain,
               [&](std::int64_t begin, std::int64_t end) {
                 std::copy(x.raw() + begin, x.raw() + end, out.raw() + begin);
               });
}

void reshape(const ops::Reshape& /*op*/, In<ops::Reshape> in, const Tensor& out) {
  identity({}, {in.x}, out);
}

/// In square tiles, so that every cache line is used up while it is in the first-level cache.
void transpose(const ops::Transpose& /*op*/, In<ops::Transpose> in, const Tensor& out) {
  constexpr std::int64_t kTile = 16;
  const std::int64_t rows = in.x.shape()[0];
  const std::int64_t columns = in.x.shape()[1];
  visit_dtype(in.x.dtype(), [&]<class T>(T /*type*/) {
    const T* x = in.x.data<T>();
    T* to = out.data<T>();
    parallel_for(rows, kTile * grain_for(kTile * columns),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t top = begin; top < end; top += kTile) {
                     const std::int64_t bottom = std::min(top + kTile, end);
                     for (std::int64_t j = 0; j < columns; ++j) {
                       for (std::int64_t i = top; i < bottom; ++i)
                         to[j * rows + i] = x[i * columns + j];
                     }
                   }
                 });
  });
}

void slice(const ops::Slice& op, In<ops::Slice> in, const Tensor& out) {
  const Tensor& x = in.x;
  const std::int64_t element = size_of(x.dtype());
  const std::int64_t stride = x.shape().columns() * element;
  const std::int64_t bytes = op.count * element;
  parallel_for(x.shape().rows(), grain_for(bytes / 16), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      std::copy_n(x.raw() + row * stride + op.first * element, bytes, out.raw() + row * bytes);
    }
  });
}

/// Joining and repeating give long runs of neighbouring columns, and those are copied at once.
template <class T>
void gather_rows(const T* x, std::int64_t width, std::int64_t rows,
                 std::span<const std::int32_t> columns, T* out) {
  constexpr std::int64_t kRun = 16;
  const std::int64_t count = std::ssize(columns);
  for (std::int64_t first = 0; first < count; first += kRun) {
    const std::int32_t* from = columns.data() + first;
    const std::int64_t length = std::min(kRun, count - first);
    const auto is_there = [&](std::int64_t i) { return from[i] >= 0 && from[i] < width; };
    bool is_run = length == kRun && rows > 1;
    for (std::int64_t i = 1; is_run && i < kRun; ++i)
      is_run = is_there(0) ? is_there(i) && from[i] - from[0] == i : !is_there(i);
    for (std::int64_t row = 0; row < rows; ++row) {
      T* to = out + row * count + first;
      if (!is_run) {
        for (std::int64_t i = 0; i < length; ++i)
          to[i] = is_there(i) ? x[row * width + from[i]] : T{};
      } else if (is_there(0)) {
        std::memcpy(to, x + row * width + from[0], kRun * sizeof(T));
      } else {
        std::fill_n(to, kRun, T{});
      }
    }
  }
}

void gather_columns(const ops::GatherColumns& /*op*/, In<ops::GatherColumns> in,
                    const Tensor& out) {
  constexpr std::int64_t kRowsTogether = 8;
  const std::int64_t width = in.x.shape().columns();
  visit_dtype(in.x.dtype(), [&]<class T>(T /*type*/) {
    parallel_for(in.x.shape().rows(), grain_for(in.columns.size()),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t row = begin; row < end; row += kRowsTogether) {
                     gather_rows(
                         in.x.data<T>() + row * width, width, std::min(kRowsTogether, end - row),
                         in.columns.span<std::int32_t>(), out.data<T>() + row * in.columns.size());
                   }
                 });
  });
}

/// Atomics have no vector form, so this is the reference's loop, on all threads.
void scatter_reduce(const ops::ScatterReduce& op, In<ops::ScatterReduce> in, const Tensor& out) {
  identity({}, {in.x}, out);
  const Shape& values = in.values.shape();
  parallel_for(values[0], grain_for(values.product(1, values.rank())),
               [&](std::int64_t begin, std::int64_t end) {
                 reference::scatter(op.reduction, in, out, begin, end);
               });
}

}  // namespace

void cast_integers(const Tensor& x, const Tensor& out) {
  parallel_for(x.size(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    visit_dtype(x.dtype(), [&]<class From>(From /*type*/) {
      visit_dtype(out.dtype(), [&]<class To>(To /*type*/) {
        std::transform(x.data<From>() + begin, x.data<From>() + end, out.data<To>() + begin,
                       [](From value) { return convert<To>(value); });
      });
    });
  });
}

void add_movement(KernelTable& table) {
  table.add(identity);
  table.add(reshape);
  table.add(transpose);
  table.add(slice);
  table.add(gather_columns);
  table.add(scatter_reduce);
}

}  // namespace anybit::cpu
