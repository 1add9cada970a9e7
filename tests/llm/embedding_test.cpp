#include "anybit/llm/embedding.hpp"

#include "llm/formula.hpp"

namespace anybit::llm::formula {
namespace {

/// The states of a text's tokens after an encoder of one layer.
std::vector<Vector> encoded(Weights& w, const std::string& prefix, const Text& text,
                            std::int64_t first_position) {
  const auto norm = [&](const Vector& x, const std::string& name) {
    const Vector scaled =
        normalized(x - x.sum() / 32, 32, 1e-12) * w.get(name + "LayerNorm.weight", {32});
    return Vector(scaled + w.get(name + "LayerNorm.bias", {32}));
  };
  const std::string tables = prefix + "embeddings.";
  const std::string layer = prefix + "encoder.layer.0.";
  std::vector<Vector> states;
  KeysAndValues kv;
  for (const std::int32_t token : text.tokens) {
    Vector x = w.row(tables + "word_embeddings", 101, token);
    x += w.row(tables + "token_type_embeddings", 2, states.size() >= text.second ? 1 : 0);
    x += w.row(tables + "position_embeddings", 40, first_position + std::ssize(states));
    states.push_back(norm(x, tables));
    const Vector key = w.biased(states.back(), layer + "attention.self.key", 32);
    kv.add(key, w.biased(states.back(), layer + "attention.self.value", 32));
  }
  for (Vector& x : states) {
    Vector h = kv.read(w.biased(x, layer + "attention.self.query", 32));
    x = norm(x + w.biased(h, layer + "attention.output.dense", 32), layer + "attention.output.");
    h = w.biased(x, layer + "intermediate.dense", 64);
    for (double& z : h) z *= (1 + std::erf(z / std::numbers::sqrt2)) / 2;
    x = norm(x + w.biased(h, layer + "output.dense", 32), layer + "output.");
  }
  return states;
}

std::shared_ptr<const Model> load_encoder(const Weights& w, const std::string& type,
                                          const std::string& class_name) {
  const nlohmann::json config{{"model_type", type},
                              {"architectures", {class_name}},
                              {"num_hidden_layers", 1},
                              {"max_position_embeddings", 40}};
  return w.checkpoint(config.dump()).load({.precision = Precision::exact});
}

TEST(Embedding, EachPoolingOfBertGivesItsFormula) {
  Weights w;
  const std::array texts{Text{TinyModel::prompt(30)}, Text{{5, 9, 70}}};
  const std::vector<Vector> s = encoded(w, "bert.", texts[1], 0);
  const auto bert = load_encoder(w, "bert", "BertModel");
  const auto embedded = [&](const EmbedOptions& options) {
    return values_of(embed(*bert, texts, options).slice(1, 1));
  };
  Vector largest(32);
  for (std::size_t i = 0; i < 32; ++i) largest[i] = std::max({s[0][i], s[1][i], s[2][i]});
  const std::map<std::string, Vector> poolings{
      {"cls", s[0]},
      {"mean", (s[0] + s[1] + s[2]) / 3.0},
      {"mean_sqrt_len_tokens", (s[0] + s[1] + s[2]) / std::numbers::sqrt3},
      {"weightedmean", (s[0] + 2.0 * s[1] + 3.0 * s[2]) / 6.0},
      {"max", largest},
      {"lasttoken", s[2]}};
  for (const auto& [name, expected] : poolings)
    EXPECT_THAT(embedded({parse_pooling(name)}), is_close_to(expected)) << name;

  const Vector kept = piece(s[1] + s[2], 0, 8);
  EXPECT_THAT(embedded({.normalize = true, .skip = 1, .dimensions = 8}),
              is_close_to(kept / std::sqrt(dot(kept, kept))));
  EXPECT_THAT([&] { embedded({.dimensions = 33}); }, fails_with<InvalidArgument>("have 32"));
  EXPECT_THAT([&] { embedded({.skip = 3}); }, fails_with<InvalidArgument>("beyond its prompt"));
  EXPECT_THAT([] { parse_pooling("median"); }, fails_with<Unsupported>("lasttoken"));
}

TEST(Embedding, ARobertaClassifierScoresAPairByItsFormula) {
  Weights w;
  const Text pair{TinyModel::prompt(12), 5};
  const Vector first = encoded(w, "roberta.", pair, 2).front();
  const Vector logits =
      w.biased(tanh(w.biased(first, "classifier.dense", 32)), "classifier.out_proj", 2);
  const auto roberta = load_encoder(w, "xlm-roberta", "XLMRobertaForSequenceClassification");
  EXPECT_THAT(values_of(embed(*roberta, {&pair, 1})), is_close_to(logits));
}

TEST(Embedding, ADecodersLastStateGivesItsLogitsEvenIfTheTextIsLongerThanABatch) {
  Tensor table;
  const TinyModel embedder([&](nlohmann::json& config, NamedTensors& weights) {
    config["pooling_type"] = 3;
    table = weights.at("model.embed_tokens.weight");
  });
  const std::array texts{Text{TinyModel::prompt(9)}, Text{TinyModel::prompt(300)},
                         Text{TinyModel::prompt(20)}};
  const ModelOptions options{Quantization::none, Precision::exact};
  const Tensor states = embed(*embedder.load(options), texts, {Pooling::lasttoken});
  const auto generator = TinyModel().load(options);
  for (std::int64_t i = 0; const Text& text : texts) {
    EXPECT_THAT(values_of(linear(states.slice(i++, 1), table)),
                Pointwise(FloatNear(1e-4F), values_of(Session(generator).feed(text.tokens))));
  }
  EXPECT_THAT([&] { embed(*generator, texts); }, fails_with<InvalidArgument>("generates text"));
}

}  // namespace
}  // namespace anybit::llm::formula
