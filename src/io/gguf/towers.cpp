// llama.cpp keeps a tower for pictures in a file of its own, with keys that begin with `clip.`.
#include <algorithm>

#include "io/gguf/architectures.hpp"
#include "io/gguf/model.hpp"
#include "io/gguf/row_orders.hpp"

namespace anybit::io {
namespace {

constexpr auto kSiglipNames = std::to_array<Renamed>(
    {{"v", "vision_tower"},
     {"blk", "encoder.layers"},
     {"patch_embd", "embeddings.patch_embedding"},
     {"position_embd", "embeddings.position_embedding"},
     {"ln1", "layer_norm1"},
     {"ln2", "layer_norm2"},
     {"attn_out", "self_attn.out_proj"},
     {"ffn_up", "mlp.fc1"},
     {"ffn_down", "mlp.fc2"},
     {"post_ln", "post_layernorm"},
     {"mm.model.fc.weight", "connector.modality_projection.proj.weight"},
     {"mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight"},
     {"mm.soft_emb_norm.weight", "multi_modal_projector.mm_soft_emb_norm.weight"}});

constexpr auto kQwenTowerNames =
    std::to_array<Renamed>({{"v", "vision_tower"},
                            {"blk", "blocks"},
                            {"patch_embd", "patch_embed.proj"},
                            {"position_embd", "pos_embed"},
                            {"ln1", "norm1"},
                            {"ln2", "norm2"},
                            {"attn_qkv", "attn.qkv"},
                            {"attn_out", "attn.proj"},
                            {"ffn_up", "mlp.linear_fc1"},
                            {"ffn_down", "mlp.linear_fc2"},
                            {"post_ln", "merger.norm"},
                            {"fc1", "linear_fc1"},
                            {"fc2", "linear_fc2"},
                            {"mm.0.weight", "vision_tower.merger.linear_fc1.weight"},
                            {"mm.0.bias", "vision_tower.merger.linear_fc1.bias"},
                            {"mm.2.weight", "vision_tower.merger.linear_fc2.weight"},
                            {"mm.2.bias", "vision_tower.merger.linear_fc2.bias"}});

constexpr auto kGemma4TowerNames = std::to_array<Renamed>(
    {{"v", "vision_tower"},
     {"blk", "encoder.layers"},
     {"patch_embd", "patch_embedder.input_proj"},
     {"position_embd.weight", "patch_embedder.position_embedding_table"},
     {"ln1", "input_layernorm"},
     {"ln2", "pre_feedforward_layernorm"},
     {"attn_out", "self_attn.o_proj"},
     {"attn_post_norm", "post_attention_layernorm"},
     {"ffn_post_norm", "post_feedforward_layernorm"},
     {"mm.input_projection.weight", "embed_vision.embedding_projection.weight"}});

constexpr auto kUnifiedTowerNames = std::to_array<Renamed>(
    {{"v", "vision_tower"},
     {"patch_embd", "patch_dense"},
     {"position_embd.weight", "pos_embedding"},
     {"patch_norm.1.weight", "patch_ln1.weight"},
     {"patch_norm.1.bias", "patch_ln1.bias"},
     {"patch_norm.2.weight", "patch_ln2.weight"},
     {"patch_norm.2.bias", "patch_ln2.bias"},
     {"patch_norm.3.weight", "pos_norm.weight"},
     {"patch_norm.3.bias", "pos_norm.bias"},
     {"mm.input_projection.weight", "embed_vision.embedding_projection.weight"}});

constexpr auto kPixtralNames =
    std::to_array<Renamed>({{"v", "vision_tower"},
                            {"blk", "transformer.layers"},
                            {"patch_embd", "patch_conv"},
                            {"pre_ln", "ln_pre"},
                            {"ln1", "attention_norm"},
                            {"ln2", "ffn_norm"},
                            {"attn_q", "attention.q_proj"},
                            {"attn_k", "attention.k_proj"},
                            {"attn_v", "attention.v_proj"},
                            {"attn_out", "attention.o_proj"},
                            {"ffn_gate", "feed_forward.gate_proj"},
                            {"ffn_up", "feed_forward.up_proj"},
                            {"ffn_down", "feed_forward.down_proj"},
                            {"mm", "multi_modal_projector"},
                            {"input_norm", "norm"},
                            {"patch_merger", "patch_merger.merging_layer"},
                            {"1.weight", "linear_1.weight"},
                            {"1.bias", "linear_1.bias"},
                            {"2.weight", "linear_2.weight"},
                            {"2.bias", "linear_2.bias"}});

/// The config of a multimodal model in the making.
struct TowerConfig {
  const Json& metadata;
  const Json& text_metadata;
  GgufPlaces& tensors;
  JsonMembers whole = {}, vision = {}, text = {};

  Json key(std::string_view name) const { return metadata[concat("clip.vision.", name)]; }
  std::int64_t size(std::string_view name, std::optional<std::int64_t> fallback = {}) const {
    return key(name).integer(1, 1 << 24, fallback);
  }
  Json text_key(std::string_view name) const {
    return text_metadata[concat(text_metadata["general.architecture"].string(), ".", name)];
  }
  /// One of a tensor's dimensions, from the last.
  std::int64_t dimension(const std::string& tensor, std::size_t from_last) const {
    const auto found = tensors.find("vision_tower." + tensor);
    const Shape shape = found != tensors.end() ? found->second.shape : Shape();
    return shape.rank() > from_last ? shape[shape.rank() - 1 - from_last] : 1;
  }
  void rename(const std::string& part, const std::string& other) const {
    GgufPlaces renamed;
    for (auto& [name, place] : tensors) {
      const std::size_t at = name.find(part);
      renamed[at == std::string::npos ? name : std::string(name).replace(at, part.size(), other)] =
          place;
    }
    tensors = std::move(renamed);
  }

  void read_layers(const char* gelu) {
    vision.set("hidden_size", size("embedding_length"))
        .set("intermediate_size", size("feed_forward_length"));
    vision.set("num_hidden_layers", size("block_count"))
        .set("num_attention_heads", size("attention.head_count"));
    const bool is_gelu = metadata["clip.use_gelu"].boolean(false);
    vision.set("hidden_act", quoted(is_gelu                                    ? gelu
                                    : metadata["clip.use_silu"].boolean(false) ? "silu"
                                                                               : "quick_gelu"));
  }
};

void configure_siglip(TowerConfig& c) {
  c.read_layers("gelu_pytorch_tanh");
  c.vision.set("image_size", c.size("image_size"))
      .copy("layer_norm_eps", c.key("attention.layer_norm_epsilon"));
  // The first files have the names of the feed-forward's two layers the other way round.
  if (c.dimension("encoder.layers.0.mlp.fc1.weight", 0) == c.size("embedding_length")) return;
  c.rename(".fc1.", ".second.");
  c.rename(".fc2.", ".fc1.");
  c.rename(".second.", ".fc2.");
}

void configure_idefics3_tower(TowerConfig& c) {
  configure_siglip(c);
  c.whole.set("scale_factor", c.size("projector.scale_factor", 1));
}

void configure_gemma3_tower(TowerConfig& c) {
  configure_siglip(c);
  const std::int64_t side =
      c.size("image_size") / c.size("patch_size") / c.size("projector.scale_factor", 4);
  c.whole.set("mm_tokens_per_image", side * side);
}

void configure_qwen_tower(TowerConfig& c) {
  c.read_layers("gelu_pytorch_tanh");
  c.vision.set("spatial_merge_size", c.size("spatial_merge_size", 2))
      .set("num_position_embeddings", c.dimension("pos_embed.weight", 1));
  // Such a merger is named after the layer that it reads.
  std::vector<std::int64_t> layers;
  for (std::int64_t i = 0; i < std::min<std::int64_t>(c.size("block_count"), 4096); ++i) {
    if (!c.tensors.contains(concat("vision_tower.deepstack.", i, ".norm.weight"))) continue;
    c.rename(concat(".deepstack.", i, "."), concat(".deepstack_merger_list.", layers.size(), "."));
    layers.push_back(i);
  }
  c.vision.set("deepstack_visual_indexes", "[", join(layers), "]");
  c.text.set("rope_parameters",
             JsonMembers().copy("mrope_section", c.text_key("rope.dimension_sections")).text());
  c.whole.copy("image_token_id", c.text_key("ple.image_token_id"));
}

void configure_gemma4_tower(TowerConfig& c) {
  c.read_layers("gelu_pytorch_tanh");
  const std::int64_t size = c.dimension("encoder.layers.0.self_attn.q_norm.weight", 0);
  c.vision.set("head_dim", size)
      .set("num_key_value_heads", c.dimension("encoder.layers.0.self_attn.k_proj.weight", 1) /
                                      std::max<std::int64_t>(size, 1));
  c.vision.set("pooling_kernel_size", c.size("projector.scale_factor", 3))
      .set("position_embedding_size", c.dimension("patch_embedder.position_embedding_table", 1));
  c.vision.set("standardize", c.tensors.contains("vision_tower.std_bias"))
      .copy("rms_norm_eps", c.key("attention.layer_norm_epsilon"));
  // No file says this. Like llama.cpp, we know E2B and E4B, which are causal, by their widths.
  if (const std::int64_t width = c.size("projection_dim"); width != 1536 && width != 2560)
    c.text.set("use_bidirectional_attention", R"("vision")");
}

void configure_unified_tower(TowerConfig& c) {
  c.vision.set("mm_embed_dim", c.size("embedding_length"))
      .set("mm_posemb_size", c.dimension("pos_embedding", 1));
  c.vision.set("pooling_kernel_size", c.size("projector.scale_factor", 3));
}

void configure_pixtral(TowerConfig& c) {
  c.read_layers("gelu");
  c.tensors.erase(
      "vision_tower.model.embed_tokens.img_break");  // The text model has that token too.
  c.whole.set("spatial_merge_size", c.size("spatial_merge_size", 1));
  c.whole.set("multimodal_projector_bias",
              c.tensors.contains("multi_modal_projector.linear_1.bias"));
  c.text.copy("rms_norm_eps", c.text_key("attention.layer_norm_rms_epsilon"));
  const std::string vision = c.vision.text();
  undo_interleaving(Json::parse(std::as_bytes(std::span(vision)), "the tower"), c.tensors);
}

struct GgufTower {
  /// `clip.projector_type`
  std::string_view name;
  std::string_view model_type;
  /// What the `general.architecture` of its text model begins with: either of these.
  std::array<std::string_view, 2> text;
  std::span<const Renamed> names;
  void (*configure)(TowerConfig&);
};

constexpr auto kGgufTowers = std::to_array<GgufTower>({
    {"idefics3", "idefics3", {"llama", "llama"}, kSiglipNames, configure_idefics3_tower},
    {"qwen3vl_merger", "qwen3_vl", {"qwen3", "qwen4"}, kQwenTowerNames, configure_qwen_tower},
    {"gemma3", "gemma3", {"gemma3", "gemma3"}, kSiglipNames, configure_gemma3_tower},
    {"gemma4v", "gemma4", {"gemma4", "gemma4"}, kGemma4TowerNames, configure_gemma4_tower},
    {"gemma4uv",
     "gemma4_unified",
     {"gemma4", "gemma4"},
     kUnifiedTowerNames,
     configure_unified_tower},
    {"pixtral", "mistral3", {"llama", "mistral3"}, kPixtralNames, configure_pixtral},
});

const GgufTower& find_gguf_tower(const Json& metadata) {
  const Json own = metadata["clip.vision.projector_type"];
  const Json type = own ? own : metadata["clip.projector_type"];
  std::vector<std::string_view> supported;
  for (const GgufTower& tower : kGgufTowers) {
    if (tower.name == type.string()) return tower;
    supported.push_back(tower.name);
  }
  throw Unsupported(concat(type.describe(), ", but the supported towers are: ", join(supported)));
}

}  // namespace

GgufModel::GgufModel(const std::filesystem::path& path, const GgufModel& text)
    : first_(std::make_shared<const GgufFile>(path)) {
  TowerConfig c{first_->metadata(), text.first_->metadata(), tensors_};
  const GgufTower& tower = find_gguf_tower(c.metadata);
  const std::string family = c.text_metadata["general.architecture"].string();
  const std::int64_t width = text.config_["hidden_size"].integer(1, 1 << 24, 1);
  if (std::ranges::none_of(tower.text,
                           [&](std::string_view own) { return family.starts_with(own); }) ||
      c.size("projection_dim", width) != width) {
    throw FormatError(concat(first_->source(), " is for another model: it has a tower of ",
                             tower.model_type, " for a width of ", c.size("projection_dim", width),
                             ", and the model is a ", family, " of ", width));
  }
  const GgufArchitecture naming{.names = tower.names};
  for (const auto& [name, entry] : first_->entries()) {
    // The file may also have a tower for sound.
    if (name.starts_with("v.") || (name.starts_with("mm.") && !name.starts_with("mm.a.")))
      tensors_[naming.renamed(name)] = {first_, name, entry.shape};
  }
  c.vision.set("patch_size", c.size("patch_size"));
  c.text.set("hidden_size", width);
  tower.configure(c);
  c.whole.set("model_type", '"', tower.model_type, '"')
      .set("vision_config", c.vision.text())
      .set("text_config", c.text.text());
  config_ = Json::parse(bytes_of(c.whole.text()), first_->source());
}

}  // namespace anybit::io
