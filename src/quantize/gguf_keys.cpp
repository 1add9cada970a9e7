// Most keys are read off the graph and the tensors' shapes, so a config's spellings and defaults
// stay with its architecture.
#include "quantize/gguf_keys.hpp"

#include <cmath>

#include "core/portable_math.hpp"
#include "llm/rope.hpp"

namespace anybit::quantizer {
namespace {

class KeyWriter {
 public:
  KeyWriter(Source& source, const io::GgufArchitecture& architecture,
            const std::map<std::string, Shape>& shapes)
      : source_(source), name_(architecture.name), shapes_(shapes) {}

  GgufKeys write() {
    keys_.set("general.architecture", io::quoted(name_))
        .set("general.type", R"("model")")
        .set("general.quantization_version", 2);
    set("block_count", source_.info().layers);
    set("vocab_size", source_.info().vocab_size);
    set("context_length",
        std::max(source_.info().context_length, source_.info().long_context_length));
    set("embedding_length", shapes_.at("token_embd.weight").columns());
    if (const auto* norm = first<ops::RmsNorm>())
      set("attention.layer_norm_rms_epsilon", norm->eps);
    if (const auto* norm = first<ops::LayerNorm>()) set("attention.layer_norm_epsilon", norm->eps);
    if (const auto* capped = first<ops::SoftCap>(); name_.starts_with("gemma"))
      set("final_logit_softcapping", capped != nullptr ? capped->cap : 0);
    write_feed_forward();
    write_attention();
    if (first<ops::DeltaRule>() != nullptr) write_recurrent_layers();
    return {keys_.text(), tensors_};
  }

 private:
  template <class T>
  void set(std::string_view key, const T& value) {
    keys_.set(concat(name_, ".", key), std::showpoint, value);
  }
  /// One number if they are all the same.
  void set_by_layer(std::string_view key, const std::vector<std::int64_t>& sizes) {
    const bool same = std::ranges::count(sizes, sizes.front()) == std::ssize(sizes);
    set(key, same ? concat(sizes.front()) : concat("[", join(sizes), "]"));
  }
  template <class Op>
  const Op* first() const {
    for (const ir::Node& node : source_.graph().nodes()) {
      if (const auto* op = std::get_if<Op>(&node.op)) return op;
    }
    return nullptr;
  }
  /// In each layer that has this tensor.
  std::vector<std::int64_t> columns_of(std::string_view tensor) const {
    std::vector<std::int64_t> columns;
    for (std::int64_t i = 0; i < source_.info().layers; ++i) {
      if (const auto found = shapes_.find(concat("blk.", i, ".", tensor)); found != shapes_.end())
        columns.push_back(found->second.columns());
    }
    return columns;
  }

  void write_feed_forward() {
    if (const auto widths = columns_of("ffn_down.weight"); !widths.empty())
      set_by_layer("feed_forward_length", widths);
    if (const auto* choice = first<ops::ChooseExperts>()) {
      set("expert_count", first<ops::RoutedMatmul>()->count);
      set("expert_used_count", choice->slots);
      set("expert_feed_forward_length", first<ops::RoutedMatmul>()->width());
    }
    if (const auto widths = columns_of("ffn_down_shexp.weight"); !widths.empty())
      set("expert_shared_feed_forward_length", widths.front());
  }

  void write_attention() {
    const ir::Graph& graph = source_.graph();
    std::vector<std::int64_t> kv_heads;
    std::vector<std::string_view> slides;
    std::set<std::size_t> caches;
    std::int64_t head_size = 0;  // That of the last layer, which in Gemma 4 does not slide.
    for (const ir::Node& node : graph.nodes()) {
      const auto* op = std::get_if<ops::PagedAttention>(&node.op);
      if (op == nullptr) continue;
      const ir::ValueId cache = node.inputs[ops::PagedAttention::at.key_cache];
      const auto sizes = op->extents(graph.type(node.inputs[0]).shape, graph.type(cache));
      head_size = sizes.head_size;
      kv_heads.push_back(sizes.kv_heads);
      slides.emplace_back(op->window != 0 ? "true" : "false");
      caches.insert(cache.index);
      set("attention.head_count", sizes.heads);
      if (op->window != 0) set("attention.sliding_window", op->window);
      if (op->window == 0 || name_ != "gemma4") continue;
      for (const char* key :
           {"attention.key_length", "attention.value_length", "rope.dimension_count"})
        set(concat(key, "_swa"), head_size);
    }
    if (name_ == "gpt2") return;
    set_by_layer("attention.head_count_kv", kv_heads);
    set("attention.key_length", head_size);
    set("attention.value_length", head_size);
    write_rope(head_size);
    if (name_ != "gemma4") return;
    set("attention.sliding_window_pattern", concat("[", join(slides), "]"));
    if (const std::size_t own = caches.size();
        own < slides.size() && (own < 2 || slides[own - 2] != "true" || slides[own - 1] != "false"))
      throw Unsupported(
          "num_kv_shared_layers cannot be written to GGUF: llama.cpp shares only the keys of a "
          "sliding layer and of a full one right after it");
    set("attention.shared_kv_layers", slides.size() - caches.size());
    const std::vector<std::int64_t> widths = columns_of("proj.weight");
    set("embedding_length_per_layer_input", widths.empty() ? 0 : widths.front());
  }

  void write_rope(std::int64_t head_size) {
    const llm::Config& config = source_.config();
    const bool is_gemma = name_.starts_with("gemma");
    llm::RopeSettings rope =
        is_gemma ? llm::RopeSettings(config, false) : llm::RopeSettings(config);
    if (is_gemma) set("rope.freq_base_swa", llm::RopeSettings(config, true).theta.number(10000));
    if (rope.own["long_factor"]) rope.type = "longrope";
    rope.may_be_partial = true;
    const llm::Rope waves = llm::read_rope(rope, head_size);
    const auto divisors = [&](const std::string& tensor, bool long_context) {
      llm::RopeSettings own = rope;
      own.long_context = long_context;
      std::vector<float> all = llm::read_rope(own, head_size).frequencies;
      for (std::size_t i = 0; i < all.size(); ++i) {
        const double unscaled = portable::pow(
            rope.theta.number(10000), -static_cast<double>(i) / static_cast<double>(all.size()));
        all[i] = all[i] == 0 ? 1e30F : static_cast<float>(unscaled / all[i]);
      }
      tensors_[tensor + ".weight"] = Tensor::from(all);
    };
    set("rope.freq_base", rope.theta.number(10000));
    set("rope.dimension_count", 2 * waves.frequencies.size());
    const std::int64_t trained = rope.trained_context.integer(1, INT32_MAX, rope.context);
    if (rope.type == "yarn" || rope.type == "longrope")
      set("rope.scaling.original_context_length", trained);
    if (name_ == "gemma4" || (name_ == "llama" && rope.type == "llama3")) {
      divisors("rope_freqs", false);
    } else if (name_ == "phi3" && rope.type == "longrope") {
      divisors("rope_factors_short", false);
      divisors("rope_factors_long", true);
      set("rope.scaling.attn_factor", waves.gain);
    } else if (rope.type == "linear" || rope.type == "yarn") {
      set("rope.scaling.type", io::quoted(rope.type));
      set("rope.scaling.factor", rope.own["factor"].number(static_cast<double>(rope.context) /
                                                           static_cast<double>(trained)));
      if (rope.type == "yarn")
        set("rope.scaling.yarn_truncate", rope.own["truncate"].boolean(true));
    }
  }

  void write_recurrent_layers() {
    const std::int64_t heads = columns_of("ssm_a").front();
    const std::int64_t key_heads = first<ops::DeltaRule>()->key_heads;
    set("ssm.conv_kernel", columns_of("ssm_conv1d.weight").front());
    set("ssm.state_size", source_.config().size("linear_key_head_dim", 128));
    set("ssm.group_count", key_heads);
    set("ssm.time_step_rank", heads);
    set("ssm.inner_size", columns_of("ssm_out.weight").front());
    std::vector<std::string_view> recurs;
    recurs.reserve(static_cast<std::size_t>(source_.info().layers));
    for (std::int64_t i = 0; i < source_.info().layers; ++i)
      recurs.emplace_back(shapes_.contains(concat("blk.", i, ".ssm_a")) ? "true" : "false");
    set("attention.recurrent_layers", concat("[", join(recurs), "]"));
    set("full_attention_interval", std::ranges::find(recurs, "false") - recurs.begin() + 1);
    std::vector<std::int64_t> sections;
    for (const io::Json& share : llm::RopeSettings(source_.config()).own["mrope_section"].items())
      sections.push_back(share.integer(0, 1 << 16));
    if (sections.empty()) sections = {11, 11, 10};
    sections.resize(4);
    set("rope.dimension_sections", concat("[", join(sections), "]"));
  }

  Source& source_;
  std::string name_;
  const std::map<std::string, Shape>& shapes_;
  io::JsonMembers keys_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace

GgufKeys gguf_keys(Source& source, const io::GgufArchitecture& architecture,
                   const std::map<std::string, Shape>& shapes) {
  return KeyWriter(source, architecture, shapes).write();
}

}  // namespace anybit::quantizer
