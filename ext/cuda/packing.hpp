// Where the packed weights of a node lie, and how they get there.
#pragma once

#include "cuda/driver.hpp"
#include "cuda/kernels/parameters.hpp"
#include "gpu/linear.hpp"

namespace anybit::ext::cuda {

/// Neighbouring layers of one format, packed as one matrix, which one launch multiplies by.
struct Bundle {
  std::size_t first_layer, layers = 1;
  /// As in `Product`.
  bool paired = false;
  /// The start of its kernels' names.
  std::string decoder;
  /// Its addresses are set by `at`.
  PackedMatrix matrix{};
  /// Where each layer's tiles begin.
  std::array<std::int32_t, 3> first_tiles{};
  /// As in `HalfTiles`.
  float largest_code = 1, unit = 1;
  /// Within the node's packed memory.
  std::int64_t offset = 0, units_offset = 0, end = 0;

  PackedMatrix at(const Tensor& packed) const;
};

/// The layers that go to tensor cores. It depends on the node's types alone.
std::vector<Bundle> bundles_of(const gpu::Linear& linear, Node n);

/// Fills the node's packed memory.
void pack(Card& card, const gpu::Linear& linear, Node n);

}  // namespace anybit::ext::cuda
