#include "io/gguf/row_orders.hpp"

namespace anybit::io {
namespace {

std::int64_t size_in(const Json& config, const char* key) {
  return config[key].integer(1, 1 << 24);
}

}  // namespace

void undo_interleaving(const Json& config, GgufPlaces& tensors) {
  const std::int64_t size = config["head_dim"].integer(
      1, 1 << 24, size_in(config, "hidden_size") / size_in(config, "num_attention_heads"));
  for (const char* end : {"q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias"}) {
    for_each_tensor(tensors, end, [&](GgufPlace& place) {
      place.reorder([size](std::int64_t row) { return interleaved_row(row, size); });
    });
  }
}

void undo_order_of_value_heads(const Json& config, GgufPlaces& tensors) {
  const std::int64_t key_heads = size_in(config, "linear_num_key_heads");
  const std::int64_t heads = size_in(config, "linear_num_value_heads");
  const std::int64_t value_size = size_in(config, "linear_value_head_dim");
  if (heads == key_heads || heads % key_heads != 0) return;
  const auto order = [=](std::int64_t first, std::int64_t size) {
    return [=, sharing = heads / key_heads](std::int64_t row) {
      if (row < first) return row;
      const std::int64_t head = (row - first) / size;
      return first + (head % sharing * key_heads + head / sharing) * size + (row - first) % size;
    };
  };
  const auto reorder = [&](const char* end, std::int64_t first, std::int64_t size) {
    for_each_tensor(tensors, end, [&](GgufPlace& place) { place.reorder(order(first, size)); });
  };
  const std::int64_t first_value = 2 * key_heads * size_in(config, "linear_key_head_dim");
  reorder("in_proj_qkv.weight", first_value, value_size);
  reorder("linear_attn.conv1d.weight", first_value, value_size);
  reorder("in_proj_z.weight", 0, value_size);
  for (const char* end : {"in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"})
    reorder(end, 0, 1);
  const Tensor inputs = Tensor::empty(DType::i32, {heads * value_size});
  for (std::int32_t i = 0; i < inputs.size(); ++i)
    inputs.data<std::int32_t>()[order(0, value_size)(i)] = i;
  for_each_tensor(tensors, "out_proj.weight", [&](GgufPlace& place) { place.inputs = inputs; });
}

}  // namespace anybit::io
