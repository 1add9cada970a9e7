// The towers for pictures. Each cuts a picture into patches, sends those through an encoder, and
// makes one row for the text model of each square of neighbours:
//
//   pixels ─► patches ─► + positions ─► layers ─► squares, joined or averaged ─► projector ─► rows
//
// The patches go row by row. Tensors have the names that `io::tower_name` gives them.
#include "core/portable_math.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

/// Attention over more patches would take a CPU many minutes. llama.cpp has the same limit.
constexpr std::int64_t kMostPatches = 16384;

/// A patch or a square of them, in a picture that has so many.
struct Cell {
  std::int64_t y, x, rows, columns;
};

/// Makes a tower's inputs, and has the steps that towers share.
class Patches {
 public:
  /// `side` is that of every picture, or 0 if they have any size.
  Patches(ModelBuilder& b, const char* kind, std::int64_t patch, std::int64_t merge,
          std::int64_t side = 0)
      : b_(b), tower_(b.info().tower) {
    if (patch > 256 || merge > 64 || side % patch != 0 || side / patch % merge != 0 ||
        side / patch > 128)
      b.config()["patch_size"].reject(
          concat("up to 256, and make squares of ", merge, " patches that fill the picture"));
    tower_.kind = kind;
    tower_.patch = patch;
    tower_.merge = merge;
    tower_.side = side;
    tower_.most_patches = side != 0 ? side / patch * (side / patch) : kMostPatches;
    b.set_context_length(tower_.most_patches);
    b.info().batch_tokens = tower_.most_patches;
    b.input(Input::sequences);
    b.makers.push_back(maker<std::int32_t>(1, {}, [](const Cell&, std::int64_t) { return 0; }));
  }

  /// An input of f32 or i32 with a row for each square of `step` patches. `value(cell, j)` is its
  /// element j.
  template <class T>
  ValueId input(std::int64_t step, std::optional<std::int64_t> width, auto value) {
    const std::int64_t most = tower_.most_patches / (step * step);
    b_.makers.push_back(maker<T>(step, width, value));
    return b_.input("cells", {dtype_of<T>(), width ? Shape{most, *width} : Shape{most}});
  }
  ValueId numbers(auto value) {
    return input<std::int32_t>(1, {},
                               [value](const Cell& cell, std::int64_t) { return value(cell); });
  }

  /// A row for each patch: [3, frames, patch, patch], or with the channels last. A still picture is
  /// all of its frames.
  ValueId pixels(bool channels_last, std::int64_t frames = 1) {
    const std::int64_t patch = tower_.patch;
    const std::int64_t width = 3 * frames * patch * patch;
    b_.makers.emplace_back([=](const Tensor& picture) {
      const std::int64_t across = picture.shape()[1] / patch;
      const std::int64_t line = 3 * picture.shape()[1];
      std::vector<std::int64_t> offsets;
      for (std::int64_t j = 0; j < width; ++j) {
        const std::int64_t pixel = (channels_last ? j / 3 : j) % (patch * patch);
        offsets.push_back(pixel / patch * line + pixel % patch * 3 +
                          (channels_last ? j % 3 : 3 * j / width));
      }
      Tensor rows = Tensor::empty(DType::f32, {picture.shape()[0] / patch * across, width});
      float* to = rows.data<float>();
      for (std::int64_t i = 0; i < rows.shape()[0]; ++i) {
        const float* corner = picture.data<float>() + (i / across * line + i % across * 3) * patch;
        for (const std::int64_t offset : offsets) *to++ = corner[offset];
      }
      return rows;
    });
    return b_.input("pixels", {DType::f32, {tower_.most_patches, width}});
  }

  /// A convolution whose filters are a patch. MLX has their channels last.
  ValueId convolved(const std::string& filters, std::int64_t outputs, ValueId bias,
                    std::int64_t frames = 0) {
    const bool channels_last = tower_.patch != 3 && b_.weights().columns_of(filters) == 3;
    std::vector shape{outputs, tower_.patch, tower_.patch};
    if (frames != 0) shape.insert(shape.begin() + 1, frames);
    shape.insert(channels_last ? shape.end() : shape.begin() + 1, 3);
    const ValueId x = pixels(channels_last, std::max<std::int64_t>(frames, 1));
    const ValueId stored = b_.weights().floats(filters, Shape(shape));
    return b_.linear(x, b_.add(ops::Reshape{{b_.width_of(x)}}, {stored}), bias);
  }

  /// [squares, merge², width]
  ValueId squares(ValueId x) {
    const std::int64_t merge = tower_.merge;
    if (!members_) {
      members_ =
          input<std::int32_t>(merge, merge * merge, [merge](const Cell& cell, std::int64_t j) {
            return ((cell.y * merge + j / merge) * cell.columns + cell.x) * merge + j % merge;
          });
    }
    return b_.add(ops::Embedding{}, {x, members_});
  }
  ValueId joined(ValueId x) {
    return b_.add(ops::Reshape{{tower_.merge * tower_.merge * b_.width_of(x)}}, {squares(x)});
  }
  ValueId averaged(ValueId x) {
    const std::int64_t count = tower_.merge * tower_.merge;
    const ValueId all = squares(x);
    const auto share = [count](const Cell&, std::int64_t) {
      return 1 / static_cast<double>(count);
    };
    return b_.add(ops::MixExperts{}, {all, input<float>(tower_.merge, count, share)});
  }

  /// A rope whose first pairs turn by one coordinate of the patch, and the others by the other.
  /// `exponent(pair)` says which power of theta a pair's wave is long, as a share of the head.
  Rotation rotation(Decoder& d, std::int64_t size, double usual_theta, bool rows_first,
                    FunctionRef<std::int64_t(std::int64_t)> exponent) {
    if (size % 4 != 0)
      d.config["num_attention_heads"].reject("such that the head size is a multiple of 4");
    const float theta = positive(RopeSettings(d.config).theta, usual_theta);
    std::vector<float> frequencies;
    for (std::int64_t pair = 0; pair < size / 2; ++pair) {
      const float share = static_cast<float>(exponent(pair)) / static_cast<float>(size);
      frequencies.push_back(1 / static_cast<float>(portable::pow(theta, share)));
    }
    const ValueId y = numbers([](const Cell& cell) { return cell.y; });
    const std::array both{y, numbers([](const Cell& cell) { return cell.x; })};
    const auto axis_of = [&](std::int64_t pair) -> std::size_t {
      return (pair < size / 4) == rows_first ? 0 : 1;
    };
    return {d.table_by_axes(both, frequencies, axis_of), size};
  }

  void finish(ValueId rows) {
    tower_.width = b_.width_of(rows);
    b_.output("rows", rows);
  }

 private:
  template <class T>
  std::function<Tensor(const Tensor&)> maker(std::int64_t step, std::optional<std::int64_t> width,
                                             auto value) const {
    return [side = step * tower_.patch, width, value](const Tensor& picture) {
      Cell cell{0, 0, picture.shape()[0] / side, picture.shape()[1] / side};
      const std::int64_t count = cell.rows * cell.columns;
      Tensor all = Tensor::empty(dtype_of<T>(), width ? Shape{count, *width} : Shape{count});
      T* to = all.data<T>();
      for (cell.y = 0; cell.y < cell.rows; ++cell.y) {
        for (cell.x = 0; cell.x < cell.columns; ++cell.x) {
          for (std::int64_t j = 0; j < width.value_or(1); ++j)
            *to++ = static_cast<T>(value(cell, j));
        }
      }
      return all;
    };
  }

  ModelBuilder& b_;
  TowerInfo& tower_;
  ValueId members_;
};

Config& take_vision_config(ModelBuilder& b, std::string_view defaults) {
  b.take_config("vision_config");
  b.config().set_defaults(
      concat(R"({"max_position_embeddings": 1, "patch_size": 16, )", defaults, "}"));
  if (b.config().size("num_channels", b.config().size("in_channels", 3)) != 3)
    b.config()[b.config().has("num_channels") ? "num_channels" : "in_channels"].reject("3");
  b.set_prefix("vision_tower.");
  return b.config();
}

/// Only Gemma's configs leave it out.
std::int64_t text_width(const ModelBuilder& b) {
  return Config(b.whole_config()["text_config"]).size("hidden_size", 2304);
}

/// The layers, in which each patch sees all.
ValueId encoded(Decoder& d, ValueId x, const AttentionStyle& style,
                const Decoder::Block& feed_forward = {}) {
  d.last_mixer = -1;
  return d.stack(
      x, [&](ValueId h, std::int64_t i) { return d.attention(h, i, style); }, feed_forward);
}

AttentionStyle with_biases(const Decoder& d) {
  if (d.width % d.heads != 0)
    d.config["num_attention_heads"].reject(concat("a divisor of the width, ", d.width));
  return {
      .kv_heads = d.heads, .head_size = d.width / d.heads, .qkv_bias = true, .output_bias = true};
}

constexpr const char* kSiglipDefaults = R"("hidden_act": "gelu_pytorch_tanh", "mlp_bias": true,
    "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224)";

ValueId siglip(ModelBuilder& b, Patches& patches) {
  Decoder d(b, {.embedding = nullptr,
                .layers = "encoder.layers",
                .before_mixer = "layer_norm1",
                .before_feed_forward = "layer_norm2",
                .output = "out_proj",
                .gate = nullptr,
                .up = "fc1",
                .down = "fc2",
                .eps_key = "layer_norm_eps"});
  d.centres = true;
  const std::string name = b.prefix() + "embeddings.";
  ValueId x = patches.convolved(name + "patch_embedding.weight", d.width,
                                b.weights().vector(name + "patch_embedding.bias", d.width));
  const ValueId places =
      patches.numbers([](const Cell& cell) { return cell.y * cell.columns + cell.x; });
  x = d.sum(x, b.embedding({name + "position_embedding", {b.info().tower.most_patches, d.width}},
                           places));
  return d.norm(encoded(d, x, with_biases(d)), b.prefix() + "post_layernorm");
}

/// A learned square of positions, stretched over the picture. Each patch blends its four nearest.
ValueId stretched_positions(Decoder& d, Patches& patches) {
  const std::int64_t count = d.config.size("num_position_embeddings", 2304);
  const auto side = static_cast<std::int64_t>(std::sqrt(count));
  // The neighbour `tap` along one axis, and its weight.
  const auto along = [side](std::int64_t i, std::int64_t size, std::int64_t tap) {
    const float place = static_cast<float>(i * (side - 1)) /
                        static_cast<float>(std::max<std::int64_t>(size - 1, 1));
    const float past = place - std::floor(place);
    return std::pair(std::min(static_cast<std::int64_t>(place) + tap, side - 1),
                     tap == 0 ? 1 - past : past);
  };
  const ValueId rows = patches.input<std::int32_t>(1, 4, [=](const Cell& c, std::int64_t j) {
    return along(c.y, c.rows, j / 2).first * side + along(c.x, c.columns, j % 2).first;
  });
  const ValueId weights = patches.input<float>(1, 4, [=](const Cell& c, std::int64_t j) {
    return along(c.y, c.rows, j / 2).second * along(c.x, c.columns, j % 2).second;
  });
  return d.b.add(ops::MixExperts{},
                 {d.b.embedding({d.b.prefix() + "pos_embed", {count, d.width}}, rows), weights});
}

/// One table has a part for a patch's column and one for its row: apart, or taking turns.
ValueId positions_by_axes(ModelBuilder& b, Patches& patches, const std::string& name,
                          std::int64_t count, std::int64_t width, bool take_turns) {
  const Shape shape = take_turns ? Shape{count, 2, width} : Shape{2, count, width};
  b.weights().ignore(name);
  const ValueId table = b.constant(b.checkpoint().weights(name, shape).reshape({2 * count, width}));
  const auto rows_for = [&](std::int64_t axis) {
    const ValueId rows = patches.numbers([=](const Cell& cell) {
      const std::int64_t place = axis == 0 ? cell.x : cell.y;
      if (place >= count)
        throw InvalidArgument(concat("a picture has over ", count, " patches to a side"));
      return take_turns ? 2 * place + axis : axis * count + place;
    });
    return b.add(ops::Embedding{}, {table, rows});
  };
  const ValueId by_column = rows_for(0);
  return b.add(ops::Add{}, {by_column, rows_for(1)});
}

/// A linear layer that may bound what it reads and what it gives.
ValueId clipped_linear(ModelBuilder& b, ValueId x, LinearLayer layer) {
  const auto clipped = [&](ValueId y, const std::string& name) {
    if (!b.weights().has(name + "_min")) return y;
    const auto bound = [&](const char* which) {
      const Shape& stored = b.checkpoint().entry(name + which).shape;
      const ValueId value =
          b.weights().floats(name + which, stored.rank() == 0 ? Shape{} : Shape{1});
      return b.weights().evaluate(value).data<float>()[0];
    };
    return b.add(ops::Clamp{.least = bound("_min"), .most = bound("_max")}, {y});
  };
  const std::string name = layer.name;
  if (b.checkpoint().gguf() == nullptr) layer.name += ".linear";
  return clipped(b.linear(clipped(x, name + ".input"), layer), name + ".output");
}

/// The end of both kinds of Gemma 4, whose larger models let a picture's rows see each other.
void finish_gemma4(ModelBuilder& b, Patches& patches, ValueId x, TowerInfo::Sight sight,
                   const char* usual) {
  const io::Json text = b.whole_config()["text_config"];
  TowerInfo& tower = b.info().tower;
  tower.token = static_cast<std::int32_t>(text["pad_token_id"].integer(0, INT32_MAX, 0));
  constexpr const char* kKey = "use_bidirectional_attention";
  if ((text.has(kKey) ? (text[kKey].is_string() ? text[kKey].string() : "") : usual) ==
      std::string("vision")) {
    tower.sight = sight;
    tower.usual_rows = b.whole_config()["vision_soft_tokens_per_image"].integer(1, 4096, 280);
  }
  x = b.rms_norm(x, "", positive(b.config()["rms_norm_eps"], 1e-6));
  patches.finish(b.linear(x, {"embed_vision.embedding_projection", text_width(b)}));
}

}  // namespace

void build_idefics3_tower(ModelBuilder& b) {
  const Config& config = take_vision_config(
      b, concat(kSiglipDefaults, R"(, "hidden_size": 1152, "num_attention_heads": 16)"));
  Patches patches(b, "idefics3", config.size("patch_size"),
                  Config(b.whole_config()).size("scale_factor", 2), config.size("image_size"));
  patches.finish(b.linear(patches.joined(siglip(b, patches)),
                          {"connector.modality_projection.proj", text_width(b)}));
}

void build_gemma3_tower(ModelBuilder& b) {
  const Config& config = take_vision_config(
      b, concat(kSiglipDefaults, R"(, "hidden_size": 768, "num_attention_heads": 12)"));
  const std::int64_t patch = config.size("patch_size");
  const std::int64_t side = config.size("image_size");
  const std::int64_t rows = Config(b.whole_config()).size("mm_tokens_per_image", 256);
  const std::int64_t merge = side / patch / static_cast<std::int64_t>(std::sqrt(rows));
  Patches patches(b, "gemma3", patch, std::max<std::int64_t>(merge, 1), side);
  b.info().tower.sight = TowerInfo::Sight::all;
  b.info().tower.usual_rows = rows;
  ValueId x = patches.averaged(siglip(b, patches));
  const std::string name = "multi_modal_projector.mm_";
  // GGUF has added 1 to the norm's weights.
  x = b.rms_norm(x, name + "soft_emb_norm", positive(config["layer_norm_eps"], 1e-6),
                 b.checkpoint().gguf() != nullptr ? 0 : 1);
  const ValueId stored =
      b.weights().floats(name + "input_projection_weight", {b.width_of(x), text_width(b)});
  patches.finish(b.linear(x, b.add(ops::Transpose{}, {stored}), {}));
}

/// Qwen3-VL's and its successors'. The former also gives rows from some of its layers, which are
/// added to the text model's first.
void build_qwen_tower(ModelBuilder& b) {
  const bool is_first = b.whole_config()["model_type"].string("").starts_with("qwen3_vl");
  Config& config = take_vision_config(b, R"("hidden_size": 1152, "num_attention_heads": 16,
      "num_hidden_layers": 27, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh",
      "mlp_bias": true, "deepstack_visual_indexes": [8, 16, 24])");
  config.spell("num_hidden_layers", "depth");
  config.spell("num_attention_heads", "num_heads");
  Patches patches(b, "qwen3_vl", config.size("patch_size"), config.size("spatial_merge_size", 2));
  Decoder d(b, {.embedding = nullptr,
                .layers = "blocks",
                .before_mixer = "norm1",
                .before_feed_forward = "norm2",
                .attention = "attn",
                .qkv = "qkv",
                .output = "proj",
                .gate = nullptr,
                .up = "linear_fc1",
                .down = "linear_fc2"});
  d.centres = true;

  TowerInfo& tower = b.info().tower;
  tower.token = static_cast<std::int32_t>(
      b.whole_config()["image_token_id"].integer(0, INT32_MAX, is_first ? 151655 : 248056));
  tower.rope_sections =
      is_first ? std::vector<std::int64_t>{24, 20, 20} : std::vector<std::int64_t>{11, 11, 10};
  const io::Json text = b.whole_config()["text_config"];
  const io::Json stated =
      text[text["rope_scaling"].is_set() ? "rope_scaling" : "rope_parameters"]["mrope_section"];
  if (stated && stated.items().size() < 3) stated.reject("three numbers");
  for (std::size_t i = 0; stated && i < 3; ++i)
    tower.rope_sections[i] = stated.items()[i].integer(0, 1 << 16);

  // GGUF has the filters of the two frames apart.
  const std::string filters = b.prefix() + "patch_embed.proj.";
  const bool are_apart = b.weights().has(filters + "weight.1");
  ValueId x =
      patches.convolved(filters + "weight", d.width, b.weights().vector(filters + "bias", d.width),
                        are_apart ? 0 : config["temporal_patch_size"].integer(1, 8, 2));
  if (are_apart) x = d.sum(x, patches.convolved(filters + "weight.1", d.width, {}));
  x = d.sum(x, stretched_positions(d, patches));
  AttentionStyle style = with_biases(d);
  const std::int64_t size = style.head_size;
  style.rotation = patches.rotation(d, size, 10000, true,
                                    [&](std::int64_t pair) { return 4 * (pair % (size / 4)); });
  x = encoded(d, x, style);

  const auto merger = [&](ValueId joined, const std::string& name) {
    const ValueId h = b.linear(joined, {name + "linear_fc1", b.width_of(joined), true});
    return b.linear(b.add(ops::Gelu{}, {h}), {name + "linear_fc2", text_width(b), true});
  };
  ValueId rows =
      merger(patches.joined(d.norm(x, b.prefix() + "merger.norm")), b.prefix() + "merger.");
  b.exposed.layer_inputs.push_back(x);
  for (int i = 0; const io::Json& layer :
                  is_first ? config["deepstack_visual_indexes"].items() : std::vector<io::Json>()) {
    const std::string name = concat(b.prefix(), "deepstack_merger_list.", i++, ".");
    x = b.exposed.layer_inputs[static_cast<std::size_t>(layer.integer(0, d.layers - 1) + 1)];
    rows = b.joined(rows, merger(d.norm(patches.joined(x), name + "norm"), name));
  }
  patches.finish(rows);
}

void build_gemma4_tower(ModelBuilder& b) {
  const Config& config = take_vision_config(b, R"("hidden_size": 768, "num_attention_heads": 12,
      "num_hidden_layers": 16, "intermediate_size": 3072, "hidden_activation": "gelu_pytorch_tanh")");
  Patches patches(b, "gemma4", config.size("patch_size"), config.size("pooling_kernel_size", 3));
  Decoder d(b, {.embedding = nullptr,
                .layers = "encoder.layers",
                .after_mixer = "post_attention_layernorm",
                .before_feed_forward = "pre_feedforward_layernorm",
                .after_feed_forward = "post_feedforward_layernorm",
                .activation_key = "hidden_activation"});
  d.linear = [&](ValueId x, const LinearLayer& layer) { return clipped_linear(b, x, layer); };

  // GGUF has made a convolution of the first layer.
  const std::string name = b.prefix() + "patch_embedder.";
  const bool is_gguf = b.checkpoint().gguf() != nullptr;
  ValueId x = patches.pixels(!is_gguf);
  const std::int64_t patch = b.info().tower.patch;
  x = b.add(ops::ScaleColumns{}, {x, b.filled(b.width_of(x), 2), b.filled(b.width_of(x), -1)});
  x = is_gguf
          ? b.linear(
                x,
                b.add(ops::Reshape{{b.width_of(x)}},
                      {b.weights().floats(name + "input_proj.weight", {d.width, 3, patch, patch})}),
                {})
          : b.linear(x, {.name = name + "input_proj", .outputs = d.width, .stays_as_stored = true});
  x = d.sum(x, positions_by_axes(b, patches, name + "position_embedding_table",
                                 config.size("position_embedding_size", 10240), d.width, false));

  const std::int64_t size = config.size("head_dim", 64);
  AttentionStyle style{.kv_heads = config.size("num_key_value_heads", 12),
                       .head_size = size,
                       .scale = 1,
                       .qk_norm = true,
                       .v_norm = true};
  style.rotation = patches.rotation(d, size, 100, false,
                                    [&](std::int64_t pair) { return 4 * (pair % (size / 4)); });
  style.rotation.by_halves = true;
  x = b.scaled(patches.averaged(encoded(d, x, style)), std::sqrt(d.width));
  if (config["standardize"].boolean(false)) {
    x = b.shifted(x, b.scaled(b.weights().vector(b.prefix() + "std_bias", d.width), -1));
    x = b.add(ops::ScaleColumns{}, {x, b.weights().vector(b.prefix() + "std_scale", d.width)});
  }
  finish_gemma4(b, patches, x, TowerInfo::Sight::windows, "");
}

/// It has no layers: the text model reads the patches.
void build_gemma4_unified_tower(ModelBuilder& b) {
  const Config& config = take_vision_config(b, R"("mm_embed_dim": 3840, "mm_posemb_size": 1120)");
  Patches patches(b, "gemma4_unified",
                  config.size("patch_size") * config.size("pooling_kernel_size", 3), 1);
  const bool is_gguf = b.checkpoint().gguf() != nullptr;
  const std::int64_t width = config.size("mm_embed_dim");
  const auto norm = [&](ValueId x, const char* name) {
    return b.layer_norm(x, b.prefix() + name, 1e-5F);
  };
  ValueId x = b.linear(norm(patches.pixels(!is_gguf), "patch_ln1"),
                       {b.prefix() + "patch_dense", width, true});
  x = norm(x, "patch_ln2");
  x = b.add(ops::Add{}, {x, positions_by_axes(b, patches, b.prefix() + "pos_embedding",
                                              config.size("mm_posemb_size"), width, !is_gguf)});
  finish_gemma4(b, patches, norm(x, "pos_norm"), TowerInfo::Sight::all, "vision");
}

/// Pixtral's.
void build_mistral3_tower(ModelBuilder& b) {
  const Config whole(b.whole_config());
  const Config& config = take_vision_config(b, R"("hidden_size": 1024, "num_attention_heads": 16,
      "num_hidden_layers": 24, "intermediate_size": 4096, "hidden_act": "gelu", "rms_norm_eps": 1e-5)");
  if (const io::Json read = whole["vision_feature_layer"]; read && read.text() != "-1")
    throw Unsupported(concat(read.describe(), ", but only -1 is supported"));
  const std::int64_t merge = whole.size("spatial_merge_size", 2);
  Patches patches(b, "mistral3", config.size("patch_size"), merge);
  Decoder d(b, {.embedding = nullptr,
                .layers = "transformer.layers",
                .before_mixer = "attention_norm",
                .before_feed_forward = "ffn_norm",
                .attention = "attention"});
  ValueId x = d.norm(patches.convolved(b.prefix() + "patch_conv.weight", d.width, {}),
                     b.prefix() + "ln_pre");
  const std::int64_t size = with_biases(d).head_size;
  // Rows and columns take the waves of a whole head in turns.
  const Rotation rotation = patches.rotation(d, size, 10000, true, [&](std::int64_t pair) {
    return 4 * (pair % (size / 4)) + 2 * (pair / (size / 4));
  });
  x = encoded(d, x, {d.heads, size, rotation}, [&](ValueId h, std::int64_t layer) {
    return d.mlp(h, d.name_of(layer) + "feed_forward", config.size("intermediate_size"));
  });

  const std::string name = "multi_modal_projector.";
  const io::Json text = whole["text_config"];
  const double usual_eps = text["model_type"].string("mistral") == "mistral" ? 1e-6 : 1e-5;
  if (b.weights().has(name + "norm.weight") || merge > 1) {  // The first Pixtral has no merger.
    x = patches.joined(b.rms_norm(x, name + "norm", positive(text["rms_norm_eps"], usual_eps)));
    x = b.gathered(x, b.width_of(x), [&](std::int64_t i) {
      return i % (merge * merge) * d.width + i / (merge * merge);
    });
    x = b.linear(x, {name + "patch_merger.merging_layer", d.width});
  }
  const bool bias = whole["multimodal_projector_bias"].boolean(false);
  x = b.activation(b.linear(x, {name + "linear_1", text_width(b), bias}),
                   whole["projector_hidden_act"], "gelu");
  patches.finish(b.linear(x, {name + "linear_2", text_width(b), bias}));
}

}  // namespace anybit::llm
