#include "quantize/gguf_layout.hpp"

#include <cmath>

#include "io/gguf/architectures.hpp"
#include "io/gguf/row_orders.hpp"
#include "llm/rope.hpp"

namespace anybit::quantizer {

GgufLayout::GgufLayout(Source& source) {
  const llm::Config& config = source.config();
  const std::string& kind = source.info().architecture;
  const auto refuse = [&](const auto&... what) {
    throw Unsupported(concat(source.checkpoint().path().string(), ": anybit cannot write ", what...,
                             " to GGUF; llama.cpp's converter can"));
  };
  constexpr std::array<std::string_view, 4> kWritten{"llama", "mistral", "qwen2", "qwen3"};
  if (std::ranges::count(kWritten, kind) == 0) refuse(kind, ", but only ", join(kWritten), ",");
  const std::string name = kind == "mistral" ? "llama" : kind;
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t heads = config.size("num_attention_heads");
  head_size_ = config.size("head_dim", width / heads);
  interleaves_ = name == "llama";

  io::JsonMembers keys;
  const auto set = [&](const char* key, auto value) {
    keys.set(concat(name, ".", key), std::showpoint, value);
  };
  keys.set("general.architecture", io::quoted(name))
      .set("general.type", R"("model")")
      .set("general.quantization_version", 2);
  set("block_count", source.info().layers);
  set("vocab_size", source.info().vocab_size);
  set("context_length", source.info().context_length);
  set("embedding_length", width);
  set("feed_forward_length", config.size("intermediate_size"));
  set("attention.head_count", heads);
  set("attention.head_count_kv", config.size("num_key_value_heads", heads));
  set("attention.layer_norm_rms_epsilon", config["rms_norm_eps"].number(1e-6));
  for (const char* key : {"attention.key_length", "attention.value_length", "rope.dimension_count"})
    set(key, head_size_);

  // What the file has no key for must be as llama.cpp assumes.
  if (const std::string activation = config["hidden_act"].string("silu");
      activation != "silu" && activation != "swish")
    refuse("the activation ", activation);
  std::set<std::int64_t> windows;
  for (const ir::Node& node : source.graph().nodes()) {
    if (const auto* attention = std::get_if<ops::PagedAttention>(&node.op))
      windows.insert(attention->window);
  }
  if (*windows.rbegin() != 0) {
    if (kind != "mistral" || windows.size() > 1) refuse("these sliding windows");
    set("attention.sliding_window", *windows.begin());
  }
  if (kind == "qwen3" && config["attention_bias"].boolean(false)) refuse("attention_bias");

  const llm::RopeSettings rope(config);
  const double base = rope.theta.number(10000);
  set("rope.freq_base", base);
  metadata = keys.text();
  if (rope.type == "default") return;
  if (name != "llama" || (rope.type != "linear" && rope.type != "llama3"))
    refuse("rope of the type ", rope.type);
  std::vector<float> factors = llm::read_rope(rope, head_size_).frequencies;
  for (std::size_t i = 0; i < factors.size(); ++i)
    factors[i] = static_cast<float>(
        std::pow(base, -static_cast<double>(i) / static_cast<double>(factors.size())) / factors[i]);
  rope_factors = Tensor::from(factors);
}

std::int64_t GgufLayout::place_of(const std::string& name, std::int64_t row) const {
  const bool is_rotated =
      name.find(".q_proj.") != std::string::npos || name.find(".k_proj.") != std::string::npos;
  return interleaves_ && is_rotated ? io::interleaved_row(row, head_size_) : row;
}

}  // namespace anybit::quantizer
