#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"

namespace anybit::llm {
namespace {

/// What BERT and XLM-RoBERTa differ in.
struct BertNames {
  std::string prefix, pooler, classifier;
};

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
  info.segments = config.size("type_vocab_size", 2);
  b.set_context_length(positions - info.first_position, positions);

  b.weights().allow_other_prefix(names.prefix, "", "embeddings.word_embeddings");
  // The heads that it was first trained with.
  for (const std::string& unused : {names.prefix + "pooler", std::string("cls")})
    b.weights().ignore(unused);
  const std::string tables = names.prefix + "embeddings.";
  const Embedding tokens{tables + "word_embeddings", {config.size("vocab_size"), width}};
  const auto sum = [&](ValueId x, ValueId y) { return b.add(ops::Add{}, {x, y}); };
  ValueId x = sum(b.token_rows(tokens),
                  b.embedding({tables + "token_type_embeddings", {info.segments, width}},
                              b.input(Input::segments)));
  x = sum(x, b.embedding({tables + "position_embeddings", {positions, width}},
                         b.input(Input::positions)));
  x = b.layer_norm(x, tables + "LayerNorm", eps);

  for (std::int64_t i = 0; i < info.layers; ++i) {
    const std::string layer = concat(names.prefix, "encoder.layer.", i, ".");
    const auto linear = [&](ValueId input, const char* name, std::int64_t outputs) {
      return b.linear(input, {layer + name, outputs, /*bias=*/true});
    };
    const ValueId q = linear(x, "attention.self.query", width);
    const ValueId k = linear(x, "attention.self.key", width);
    const ValueId v = linear(x, "attention.self.value", width);
    ValueId h = b.add(ops::SelfAttention{heads}, {q, k, v, b.input(Input::sequences)});
    if (i == info.layers - 1) {
      x = b.wanted_rows(x);
      h = b.wanted_rows(h);
    }
    x = b.layer_norm(sum(x, linear(h, "attention.output.dense", width)),
                     layer + "attention.output.LayerNorm", eps);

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

}  // namespace anybit::llm
