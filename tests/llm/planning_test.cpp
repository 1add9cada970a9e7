// What the planner makes of a model: fusion, lowering, and weights that plans share.
#include "llm/tiny_model.hpp"
#include "runtime/device_backend.hpp"

namespace anybit::llm {
namespace {

using testing::Contains;

/// Another backend, without some of its ops.
class Without final : public Backend {
 public:
  Without(std::shared_ptr<Backend> inner, std::vector<std::string> ops)
      : inner_(std::move(inner)), ops_(std::move(ops)) {}

  std::string name() const override { return "without"; }
  std::string runtime() const override { return inner_->runtime(); }
  BackendCapabilities capabilities() const override { return inner_->capabilities(); }
  bool supports(const ir::Node& node, InputTypes inputs) const override {
    return std::ranges::count(ops_, node.name()) == 0 && inner_->supports(node, inputs);
  }
  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    return inner_->prepare(request);
  }

 private:
  std::shared_ptr<Backend> inner_;
  std::vector<std::string> ops_;
};

/// It comes first, and the whole cpu backend second.
Registry cpu_without(const std::vector<std::string>& ops, const std::string& target = "") {
  Registry registry = only_cpu(target);
  registry.add(std::make_shared<Without>(make_cpu_backend(target), ops), 1);
  return registry;
}

/// Each as "backend: op".
std::vector<std::string> steps_of(const Plan& plan) {
  std::vector<std::string> steps;
  for (const Plan::Step& step : plan.steps())
    steps.push_back(step.backend->name() + ": " + std::string(step.node.name()));
  return steps;
}

TEST(Fusion, ChangesNoBit) {
  const TinyModel llama;
  const TinyModel gpt2(as_gpt2);
  const Tokens prompt = TinyModel::prompt(40);
  for (const std::string& target : cpu_targets()) {
    const Registry all = only_cpu(target);
    const Registry apart = cpu_without({"fused_linear"}, target);
    for (const TinyModel* tiny : {&llama, &gpt2}) {
      for (const char* name : {"none", "nf4", "int8"}) {
        const auto fused = tiny->load({parse_quantization(name), Precision::fast, &all});
        const auto unfused = tiny->load({parse_quantization(name), Precision::fast, &apart});
        EXPECT_THAT(steps_of(*fused->plan()), Contains("cpu: fused_linear"));
        EXPECT_THAT(steps_of(*unfused->plan()), Each(Not(HasSubstr("fused_linear"))));
        EXPECT_TRUE(same_bits(Session(fused).feed_all(prompt), Session(unfused).feed_all(prompt)))
            << target << ", " << name;
      }
    }
  }
}

TEST(Fusion, ALayerIsFiveForkJoinsForAToken) {
  const auto fork_joins_of = [](std::int64_t layers) {
    Session session(TinyModel({}, {layers, 256, 512}).load());
    session.feed(TinyModel::prompt(has_simd() ? 600 : 1));
    const ForkJoins fork_joins(4);
    session.feed(Tokens{1});
    return fork_joins.count;
  };
  const int per_layer = fork_joins_of(2) - fork_joins_of(1);
  EXPECT_TRUE(per_layer == 5 || !has_simd()) << per_layer;
}

TEST(Fusion, LeavesAloneWhatAnotherNodeReads) {
  const Tensor x = random_floats({3, 64}, 1);
  const Tensor w = random_floats({64, 64}, 2);
  ir::Graph graph;
  const ir::ValueId y =
      graph.add(product_of(w), {graph.input("x", x.type()), {}, graph.constant(w)});
  graph.output(graph.add(ops::Add{}, {graph.add(ops::Relu{}, {y}), y}));
  const auto plan = std::make_shared<const Plan>(std::move(graph), platform_registry());
  EXPECT_TRUE(same_bits(Executor(plan).run({&x, 1})[0], add(relu(linear(x, w)), linear(x, w))));
}

TEST(Lowering, ABackendThatLacksAFusedOpGetsItsParts) {
  const Tensor x = random_floats({3, 64}, 1);
  const Tensor w = random_floats({8, 64}, 2);
  ir::Graph graph;
  std::vector<ir::ValueId> inputs(ops::FusedLinear::inputs.size());
  inputs[ops::FusedLinear::at.x] = graph.input("x", x.type());
  inputs[ops::FusedLinear::at.layers[0].matrix.codes] = graph.constant(w);
  graph.output(graph.add(
      ops::FusedLinear{.layers = {product_of(w)}, .activation = Activation::relu}, inputs));
  const auto plan = std::make_shared<const Plan>(std::move(graph), cpu_without({"fused_linear"}));
  EXPECT_THAT(steps_of(*plan), ElementsAre("without: quantized_matmul", "without: relu"));
  EXPECT_TRUE(same_bits(Executor(plan).run({&x, 1})[0], relu(linear(x, w))));
}

TEST(WeightStore, ASecondPlanOfAModelHoldsNoSecondCopy) {
  const TinyModel tiny({}, {2, 256, 512});
  const Tokens prompt = TinyModel::prompt(5);
  const std::size_t before = get_active_memory();
  auto first = tiny.load();
  const std::size_t one = get_active_memory() - before;
  auto second = tiny.load();
  EXPECT_LT(get_active_memory() - before, one + one / 100);

  const std::vector<float> expected = values_of(Session(first).feed(prompt));
  first.reset();
  EXPECT_EQ(values_of(Session(second).feed(prompt)), expected);
  second.reset();
  EXPECT_EQ(get_active_memory(), before);
}

TEST(WeightStore, ModelsThatDifferInOneWeightDoNotShareIt) {
  const TinyModel other([](nlohmann::json&, NamedTensors& weights) {
    weights["model.layers.1.mlp.down_proj.weight"].data<float>()[5] = 3;
  });
  const std::vector<float> alone = exact_logits(other.path(), Quantization::nf4);
  const auto held = TinyModel().load({.precision = Precision::exact});
  EXPECT_EQ(exact_logits(other.path(), Quantization::nf4), alone);
  EXPECT_NE(values_of(Session(held).feed(TinyModel::prompt(20))), alone);
}

TEST(WeightStore, NeverLendsOutACallersTensor) {
  const auto gpu = std::make_shared<DeviceBackend>("gpu", std::set<std::string>{"add"});
  for (const Registry& registry : {before_reference({gpu}), platform_registry()}) {
    const Tensor zeros = floats({0, 0});
    Device* const device = registry.entries().front().backend->device();
    const auto plan_with = [&](const Tensor& constant) {
      ir::Graph graph;
      const ir::ValueId ones = graph.constant(constant);
      graph.set_fingerprint(ones, Digest::of("ones"));
      graph.output(graph.add(ops::Add{}, {graph.input("x", zeros.type()), ones}));
      return std::make_shared<const Plan>(std::move(graph), registry);
    };
    const Tensor reused = floats({1, 1}).to(device);
    auto first = plan_with(reused);
    const auto second = plan_with(floats({1, 1}).to(device));
    first.reset();
    copy(floats({7, 7}), reused);
    EXPECT_THAT(values_of(Executor(second).run({&zeros, 1})[0]), Each(1));
  }
}

TEST(WeightStore, KeepsNothingOfAFileThatChangesWhileItLoads) {
  const TinyModel tiny;
  const std::size_t before = get_active_memory();
  const Progress overwrite = [&](std::size_t, std::size_t) {
    std::ofstream(tiny.path() / "model.safetensors", std::ios::app) << ' ';
  };
  EXPECT_THAT([&] { tiny.load({.progress = overwrite}); }, fails_with<FileError>("overwritten"));
  EXPECT_EQ(get_active_memory(), before);
}

}  // namespace
}  // namespace anybit::llm
