// The encoders: every token sees the whole text.
#include <bit>

#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

/// What BERT, XLM-RoBERTa and MPNet differ in.
struct BertNames {
  std::string prefix, pooler, classifier;
  /// After "attention.": Q, K, V, the output and its norm.
  std::array<const char*, 5> attention{"self.query", "self.key", "self.value", "output.dense",
                                       "output.LayerNorm"};
  /// It has a bias by distance, and no segments.
  bool is_mpnet = false;
};

/// MPNet's table has 16 rows for each direction. From 8 on, each is for √2 times the distance.
ValueId bias_by_distance(ModelBuilder& b, const std::string& module, std::int64_t heads) {
  constexpr std::int64_t kReach = 128;
  const Tensor rows = indices({2 * kReach + 1}, [](std::int64_t i) {
    const std::int64_t distance = std::abs(i - kReach);
    const auto doublings = static_cast<std::int64_t>(
        std::bit_width(static_cast<std::uint64_t>(distance * distance / 64)));
    return (i > kReach ? 16 : 0) +
           (distance < 8 ? distance : std::min<std::int64_t>(7 + doublings, 15));
  });
  const ValueId table = b.weights().floats(module + ".weight", {32, heads});
  return b.add(ops::Transpose{}, {b.add(ops::Embedding{}, {table, b.constant(rows)})});
}

ValueId with_segments(ModelBuilder& b, ValueId x, const std::string& module) {
  b.info().segments = b.config().size("type_vocab_size", 2);
  return b.add(ops::Add{}, {x, b.embedding({module, {b.info().segments, b.width_of(x)}},
                                           b.input(Input::segments))});
}

void build_encoder(ModelBuilder& b, const BertNames& names) {
  const Config& config = b.config();
  config.refuse_if_set("is_decoder");
  if (const io::Json kind = config["position_embedding_type"];
      kind.string("absolute") != "absolute")
    throw Unsupported(concat(kind.describe(), ", but only absolute is supported"));
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t heads = config.size("num_attention_heads");
  const std::int64_t positions = config.size("max_position_embeddings", 512);
  const auto eps = static_cast<float>(config["layer_norm_eps"].number(1e-12));
  if (width % heads != 0)
    config["num_attention_heads"].reject(concat("a divisor of the width, ", width));
  ModelInfo& info = b.info();
  if (positions <= info.first_position)
    config["max_position_embeddings"].reject("past the padding's");
  info.is_encoder = true;
  info.layers = config.layer_count("num_hidden_layers");
  b.set_context_length(positions - info.first_position, positions);

  b.weights().allow_other_prefix(names.prefix, "", "embeddings.word_embeddings");
  // The heads that it was first trained with.
  for (const std::string& unused : {names.prefix + "pooler", std::string("cls")})
    b.weights().ignore(unused);
  const std::string tables = names.prefix + "embeddings.";
  const Embedding tokens{tables + "word_embeddings", {config.size("vocab_size"), width}};
  const auto sum = [&](ValueId x, ValueId y) { return b.add(ops::Add{}, {x, y}); };
  ValueId x = b.token_rows(tokens);
  if (!names.is_mpnet) x = with_segments(b, x, tables + "token_type_embeddings");
  x = sum(x, b.embedding({tables + "position_embeddings", {positions, width}},
                         b.input(Input::positions)));
  x = b.layer_norm(x, tables + "LayerNorm", eps);
  const ValueId by_distance =
      names.is_mpnet ? bias_by_distance(b, names.prefix + "encoder.relative_attention_bias", heads)
                     : ValueId{};

  for (std::int64_t i = 0; i < info.layers; ++i) {
    const std::string layer = concat(names.prefix, "encoder.layer.", i, ".");
    const auto linear = [&](ValueId input, const std::string& name, std::int64_t outputs) {
      return b.linear(input, {layer + name, outputs, /*bias=*/true});
    };
    const auto of_attention = [&](std::size_t part) {
      return concat("attention.", names.attention.at(part));
    };
    const ValueId q = linear(x, of_attention(0), width);
    const ValueId k = linear(x, of_attention(1), width);
    const ValueId v = linear(x, of_attention(2), width);
    ValueId h = b.add(ops::SelfAttention{heads}, {q, k, v, b.input(Input::sequences), by_distance});
    if (i == info.layers - 1) {
      x = b.wanted_rows(x);
      h = b.wanted_rows(h);
    }
    x = b.layer_norm(sum(x, linear(h, of_attention(3), width)), layer + of_attention(4), eps);

    h = linear(x, "intermediate.dense", config.size("intermediate_size"));
    h = b.activation(h, config["hidden_act"], "gelu");
    x = b.layer_norm(sum(x, linear(h, "output.dense", width)), layer + "output.LayerNorm", eps);
  }

  if (info.task == Task::classification) {
    x = b.linear(x,
                 {.name = names.pooler, .outputs = width, .bias = true, .stays_as_stored = true});
    x = b.add(ops::SoftCap{.cap = 1}, {x});  // tanh
    x = b.linear(x, {.name = names.classifier,
                     .outputs = config.label_count(),
                     .bias = true,
                     .stays_as_stored = true});
  }
  b.head(x, tokens);
}

}  // namespace

void build_bert(ModelBuilder& b) { build_encoder(b, {"bert.", "bert.pooler.dense", "classifier"}); }

void build_xlm_roberta(ModelBuilder& b) {
  b.info().first_position = 1 + b.config()["pad_token_id"].integer(0, 1 << 24, 1);
  build_encoder(b, {"roberta.", "classifier.dense", "classifier.out_proj"});
}

void build_mpnet(ModelBuilder& b) {
  b.info().first_position = 2;
  build_encoder(b, {"mpnet.",
                    "classifier.dense",
                    "classifier.out_proj",
                    {"attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"},
                    true});
}

void build_modern_bert(ModelBuilder& b) {
  Config& config = b.config();
  config.refuse_if_set("rope_scaling");
  config.set_defaults(
      concat(R"({"max_position_embeddings": 8192, "norm_eps": 1e-5, "hidden_activation": "gelu",
      "sliding_window": 1, "rope_theta": )",
             config["global_rope_theta"] ? config["global_rope_theta"].text() : "160000",
             R"(, "rope_local_base_freq": )",
             config["local_rope_theta"] ? config["local_rope_theta"].text() : "10000", "}"));
  b.info().is_encoder = true;
  Decoder d(b, RopeSettings(config, false),
            {.embedding = "embeddings.tok_embeddings",
             .attention = "attn",
             .qkv = "Wqkv",
             .output = "Wo",
             .eps_key = "norm_eps",
             .activation_key = "hidden_activation"});
  const bool has_bias = config["norm_bias"].boolean(false);
  const auto norm = [&](ValueId x, const std::string& name) {
    return b.layer_norm(x, name, d.eps, has_bias);
  };
  AttentionStyle full = d.usual_attention();
  full.qkv_bias = full.output_bias = config["attention_bias"].boolean(false);
  AttentionStyle sliding = full;
  sliding.rotation = d.rotation(RopeSettings(config, true), full.head_size);
  sliding.window = config.size("local_attention", 128) / 2 + 1;

  ValueId x = norm(b.token_rows(d.tokens), b.prefix() + "embeddings.norm");
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    const bool slides = d.slides(i, i % config.size("global_attn_every_n_layers", 3) != 0);
    const ValueId h =
        d.attention(i == 0 ? x : norm(x, layer + "attn_norm"), i, slides ? sliding : full);
    x = d.sum(d.narrowed_if_last(x, i), h);
    x = d.sum(x, d.fused_mlp(norm(x, layer + "mlp_norm"), layer + "mlp.Wi", layer + "mlp.Wo",
                             config.size("intermediate_size"), config["mlp_bias"].boolean(false)));
  }
  b.head(norm(x, b.prefix() + "final_norm"), d.tokens);
  for (const char* unused : {"head", "decoder"}) b.weights().ignore(unused);
  if (b.info().task != Task::classification) return;

  if (config["classifier_pooling"])
    config["classifier_pooling"].refuse_unless_one_of({"cls", "mean"});
  b.info().classifies_mean =
      equal_ignoring_case(config["classifier_pooling"].string("cls"), "mean");
  b.after_pooling([&](ModelBuilder& own, ValueId h) {
    h = own.linear(h, {.name = "head.dense",
                       .outputs = d.width,
                       .bias = config["classifier_bias"].boolean(false),
                       .stays_as_stored = true});
    h = own.layer_norm(own.activation(h, config["classifier_activation"], "gelu"), "head.norm",
                       d.eps, has_bias);
    return own.linear(h, {.name = "classifier",
                          .outputs = config.label_count(),
                          .bias = true,
                          .stays_as_stored = true});
  });
}

/// BERT's layers, with a rope and a gate.
void build_nomic_bert(ModelBuilder& b) {
  Config& config = b.config();
  for (const char* key : {"prenorm", "causal", "moe_every_n_layers", "rotary_emb_interleaved",
                          "rotary_scaling_factor", "use_rms_norm"})
    config.refuse_if_set(key);
  // Its first configs have GPT-2's keys.
  std::string defaults = R"({"vocab_size": 30528)";
  for (const auto& [key, older, usual] : std::initializer_list<std::array<const char*, 3>>{
           {"hidden_size", "n_embd", "768"},
           {"num_hidden_layers", "n_layer", "12"},
           {"num_attention_heads", "n_head", "12"},
           {"intermediate_size", "n_inner", "3072"},
           {"max_position_embeddings", "max_trained_positions", "2048"},
           {"layer_norm_eps", "layer_norm_epsilon", "1e-12"},
           {"rope_theta", "rotary_emb_base", "1000"},
           {"partial_rotary_factor", "rotary_emb_fraction", "1"}})
    defaults += concat(", \"", key, "\": ", config[older] ? config[older].text() : usual);
  config.set_defaults(defaults + "}");
  b.info().is_encoder = true;
  b.weights().allow_other_prefix(b.prefix(), "nomic_bert.", "embeddings.word_embeddings");
  Decoder d(b, {.embedding = "embeddings.word_embeddings",
                .layers = "encoder.layers",
                .attention = "attn",
                .qkv = "Wqkv",
                .output = "out_proj",
                .gate = "fc12",
                .up = "fc11",
                .down = "fc2",
                .eps_key = "layer_norm_eps"});
  const AttentionStyle style = d.usual_attention();
  ValueId x =
      with_segments(b, b.token_rows(d.tokens), b.prefix() + "embeddings.token_type_embeddings");
  x = b.layer_norm(x, b.prefix() + "emb_ln", d.eps);
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    const ValueId h = d.attention(x, i, style);
    x = b.layer_norm(d.sum(d.narrowed_if_last(x, i), h), layer + "norm1", d.eps);
    x = b.layer_norm(d.sum(x, d.mlp(x, layer + "mlp", config.size("intermediate_size"))),
                     layer + "norm2", d.eps);
  }
  b.head(x, d.tokens);
}

}  // namespace anybit::llm
