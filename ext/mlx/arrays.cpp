#include "arrays.hpp"

#include <array>
#include <cstring>

namespace anybit::ext::mlx {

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

mx::array view(const Tensor& tensor) {
  if (size(tensor) == 0) return mx::zeros(shape_of(tensor), dtype_of(tensor));
  mx::array flat({narrow(size(tensor))}, dtype_of(tensor), nullptr, {});
  flat.copy_shared_buffer(*static_cast<const mx::array*>(tensor.buffer), {1}, {true, true, true},
                          flat.size(), static_cast<std::int64_t>(tensor.offset / flat.itemsize()));
  flat.set_status(mx::array::Status::available);
  return mx::reshape(flat, shape_of(tensor));
}

mx::array range(const mx::array& x, std::size_t axis, std::int64_t first, std::int64_t last) {
  mx::Shape begin(x.ndim(), 0);
  mx::Shape end = x.shape();
  begin[axis] = narrow(first);
  end[axis] = narrow(last);
  return mx::slice(x, begin, end);
}

void write(const Tensor& tensor, const mx::array& value, std::int64_t first) {
  mx::array dense = mx::contiguous(mx::astype(value, dtype_of(tensor)));
  dense.eval();
  const std::size_t skipped = static_cast<std::size_t>(first) * dense.itemsize();
  std::memmove(bytes_of(tensor.buffer, tensor.offset + skipped), dense.data<char>(),
               dense.nbytes());
}

void write_product(const Tensor& out, const mx::array& product, const Tensor& bias) {
  write(out, given(bias) ? product + floats(bias) : product);
}

}  // namespace anybit::ext::mlx
