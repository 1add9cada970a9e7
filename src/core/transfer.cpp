// Copies between tensors, wherever they are.
#include <algorithm>
#include <atomic>

#include "anybit/core/memory.hpp"
#include "anybit/core/tensor.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

std::atomic<std::size_t> bytes_to_device{0};
std::atomic<std::size_t> bytes_to_host{0};

}  // namespace

void copy(const Tensor& from, const Tensor& to) {
  if (!from.defined() || !to.defined()) throw InvalidArgument("copy: a tensor is missing");
  if (from.type() != to.type())
    throw InvalidArgument(concat("copy: to is ", to.type(), ", but must be ", from.type()));
  if (!to.writable()) throw InvalidArgument("copy: to is read-only");
  const std::size_t bytes = from.bytes();
  if (bytes == 0) return;

  if (from.device() == nullptr && to.device() == nullptr) {
    std::copy_n(from.raw(), bytes, to.raw());
  } else if (from.device() == nullptr) {
    to.device()->upload({from.raw(), bytes}, to.address());
    bytes_to_device += bytes;
  } else if (to.device() == nullptr) {
    from.device()->download(from.address(), {to.raw(), bytes});
    bytes_to_host += bytes;
  } else if (from.device() == to.device()) {
    to.device()->copy(from.address(), to.address(), bytes);
  } else {
    copy(from.to(nullptr), to);
  }
}

CopiedBytes get_copied_bytes() { return {bytes_to_device, bytes_to_host}; }

}  // namespace anybit
