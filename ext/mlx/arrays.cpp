#include "arrays.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

namespace anybit::ext::mlx {
namespace {

/// A result that is not in its buffer yet.
struct Held {
  void* buffer;
  std::size_t offset;
  mx::array value;

  std::size_t end() const { return offset + value.nbytes(); }
  bool overlaps(const Held& other) const {
    return buffer == other.buffer && offset < other.end() && other.offset < end();
  }
  bool lies_in(const Held& other) const {
    return buffer == other.buffer && offset >= other.offset && end() <= other.end();
  }
};

/// The oldest first.
thread_local std::vector<Held> held;

}  // namespace

void flush() {
  const std::vector<Held> results = std::exchange(held, {});
  std::vector<mx::array> values;
  values.reserve(results.size());
  for (const Held& result : results) values.push_back(result.value);
  mx::eval(values);
  // A value may be a view of where another belongs, so all are read before any is written.
  std::vector<std::string> bytes;
  bytes.reserve(values.size());
  for (const mx::array& value : values) bytes.emplace_back(value.data<char>(), value.nbytes());
  for (std::size_t i = 0; i < results.size(); ++i)
    std::ranges::copy(bytes[i], bytes_of(results[i].buffer, results[i].offset));
}

void discard() { held.clear(); }

mx::Dtype dtype_of(const Tensor& tensor) {
  constexpr std::array kDtypes{mx::float32, mx::float16, mx::bfloat16, mx::int8,
                               mx::uint8,   mx::int32,   mx::int64};
  return kDtypes.at(static_cast<std::size_t>(tensor.dtype));
}

mx::Shape shape_of(const Tensor& tensor) {
  mx::Shape shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.push_back(narrow(tensor.shape[axis]));
  return shape;
}

Tensor part(const Tensor& tensor, std::int64_t first, std::int64_t last) {
  Tensor result = tensor;
  result.offset +=
      static_cast<std::size_t>(first * product(tensor, 1, tensor.rank)) * dtype_of(tensor).size();
  result.shape[0] = last - first;
  return result;
}

mx::array view(const Tensor& tensor) {
  const mx::Shape shape = shape_of(tensor);
  if (size(tensor) == 0) return mx::zeros(shape, dtype_of(tensor));
  mx::array whole(shape, dtype_of(tensor), nullptr, {});
  const bool is_line = std::ranges::count_if(shape, [](int extent) { return extent > 1; }) <= 1;
  whole.copy_shared_buffer(*static_cast<const mx::array*>(tensor.buffer), whole.strides(),
                           {.contiguous = true, .row_contiguous = true, .col_contiguous = is_line},
                           whole.size(),
                           static_cast<std::int64_t>(tensor.offset / whole.itemsize()));
  whole.set_status(mx::array::Status::available);
  const Held wanted{tensor.buffer, tensor.offset, whole};
  for (const Held& result : std::views::reverse(held)) {
    if (!result.overlaps(wanted)) continue;
    if (result.lies_in(wanted) && wanted.lies_in(result) && result.value.dtype() == whole.dtype())
      return mx::reshape(result.value, shape);
    flush();
    break;
  }
  return whole;
}

std::vector<int> integers(const Tensor& tensor) {
  mx::array all = view(tensor);
  all.eval();
  return {all.data<int>(), all.data<int>() + all.size()};
}

mx::array range(const mx::array& x, std::size_t axis, std::int64_t first, std::int64_t last) {
  mx::Shape begin(x.ndim(), 0);
  mx::Shape end = x.shape();
  begin[axis] = narrow(first);
  end[axis] = narrow(last);
  return mx::slice(x, begin, end);
}

mx::array in_runs(const mx::array& x, int length) {
  const int runs = narrow(ceil_div(x.shape(-1), length));
  mx::Shape rest = x.shape();
  rest.back() = runs * length - x.shape(-1);
  const mx::array padded =
      rest.back() == 0 ? x : mx::concatenate({x, mx::zeros(rest, x.dtype())}, -1);
  return mx::unflatten(padded, -1, {runs, length});
}

void write(const Tensor& tensor, const mx::array& value, std::int64_t first) {
  const mx::array dense = mx::contiguous(mx::astype(value, dtype_of(tensor)));
  const std::size_t skipped = static_cast<std::size_t>(first) * dense.itemsize();
  const Held result{tensor.buffer, tensor.offset + skipped, dense};
  std::erase_if(held, [&](const Held& older) { return older.lies_in(result); });
  held.push_back(result);
  if (std::cmp_less(dense.size(), size(tensor))) flush();  // Ops work in parts to bound memory.
}

}  // namespace anybit::ext::mlx
