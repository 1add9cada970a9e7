// Going through the bytes of GGUF's blocks.
#pragma once

#include <utility>

#include "io/quantized/layer.hpp"

namespace anybit::io {

using Cursor = const std::uint8_t*;

/// The next `count` bytes, which it moves past.
template <class Byte>
Byte* take(Byte*& cursor, std::ptrdiff_t count) {
  return std::exchange(cursor, cursor + count);
}

template <std::ptrdiff_t kCount>
void copy_bytes(Cursor& in, std::uint8_t*& out) {
  std::memcpy(take(out, kCount), take(in, kCount), kCount);
}

/// A `GgufType::read`, from a function that reads one block.
template <auto kReadBlock>
[[gnu::flatten]] void read_blocks(Cursor begin, Cursor end, RowOut out) {
  while (begin < end) kReadBlock(begin, out);
}

}  // namespace anybit::io
