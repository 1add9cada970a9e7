// What a graph can take and give, beyond tokens and logits.
#include "llm/architectures/architectures.hpp"
#include "llm/session_parts.hpp"
#include "llm/tiny_model.hpp"

namespace anybit::llm {
namespace {

class Graphs : public testing::Test {
 protected:
  /// The outputs for all tokens of one piece, in a fresh sequence.
  static std::vector<Tensor> run(const std::shared_ptr<const Model>& model, Piece piece) {
    const Session session(model);
    piece.state = &session.parts().state;
    piece.wanted = piece.tokens.size();
    std::vector<Tensor> results;
    const ir::Graph& graph = model->plan()->graph();
    for (const ir::ValueId output : graph.outputs())
      results.push_back(
          Tensor::empty(DType::f32, graph.type(output).shape.with(0, std::ssize(piece.tokens))));
    session.parts().runner.run({&piece, 1}, results);
    return results;
  }

  TinyModel tiny;
  const ModelOptions exact{Quantization::none, Precision::exact};
  const Tokens prompt = TinyModel::prompt(40);
};

TEST_F(Graphs, HaveOnlyTheInputsThatTheyRead) {
  const auto model = tiny.load();
  std::set<std::string> names;
  const ir::Graph& graph = model->plan()->graph();
  for (const ir::ValueId input : graph.inputs()) names.insert(graph.info(input).name);
  EXPECT_THAT(names, ElementsAre("page_table", "pages", "places", "positions", "sequences",
                                 "tokens", "wanted_rows"));
}

// Rope depends only on the distances between positions.
TEST_F(Graphs, RotateByAPositionThatIsNotThePlaceInTheCache) {
  const auto model = tiny.load(exact);
  const std::vector<float> usual = values_of(run(model, {.tokens = prompt})[0]);
  Tokens positions(prompt.size());
  std::iota(positions.begin(), positions.end(), 300);
  const auto logits = [&] {
    return values_of(run(model, {.tokens = prompt, .positions = positions})[0]);
  };
  EXPECT_THAT(logits(), Pointwise(FloatNear(2e-3F), usual));
  positions[0] = 0;
  EXPECT_THAT(logits(), Not(Pointwise(FloatNear(2e-3F), usual)));
}

TEST_F(Graphs, MayBeSeveralInOneModel) {
  const Tensor weight = random_floats({64, 48}, 5);
  const TinyModel with_tower(
      [&](nlohmann::json&, NamedTensors& weights) { weights["tower.weight"] = weight; });
  const auto build = [](ModelBuilder& b) {
    ModelBuilder& tower = b.add_plan("tower");
    tower.output("rows",
                 tower.linear(tower.input("patches", {DType::f32, {9, 48}}), {"tower", 64}));
    build_architecture(b);
  };
  ModelOptions options = exact;
  options.note = [](const std::string& note) { ADD_FAILURE() << note; };
  const auto model = load_with(build, with_tower.path(), options);
  const Tensor patches = random_floats({4, 48}, 6);
  EXPECT_TRUE(
      same_bits(Executor(model->plan("tower")).run({&patches, 1})[0], linear(patches, weight)));
  EXPECT_TRUE(same_bits(Session(model).feed(prompt), Session(tiny.load(exact)).feed(prompt)));
  EXPECT_THAT([&] { model->plan("head"); }, fails_with<InvalidArgument>("no plan named head"));
}

TEST_F(Graphs, HaveTheSameBitsAndKeyInBatchesOfAnySize) {
  const TinyModel hybrid(as_hybrid);
  const Tokens text = TinyModel::prompt(600);
  for (const auto& [rows, batches] : {std::pair{128, 5}, {2048, 1}}) {
    const auto model = hybrid.load({.batch_tokens = rows});
    int calls = 0;
    EXPECT_TRUE(same_bits(Session(model).feed(text, [&](auto, auto) { ++calls; }),
                          Session(hybrid.load()).feed(text)));
    EXPECT_EQ(calls, batches);
    EXPECT_EQ(model->info().cache_key.digest, hybrid.load()->info().cache_key.digest);
  }
  EXPECT_THAT([&] { tiny.load({.batch_tokens = 5}); }, fails_with<InvalidArgument>("batch_tokens"));
}

}  // namespace
}  // namespace anybit::llm
