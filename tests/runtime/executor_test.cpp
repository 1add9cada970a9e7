#include "runtime/partial_backend.hpp"

#include "testing.hpp"

namespace anybit {
namespace {

std::shared_ptr<const Plan> plan(ir::Graph graph, const Registry& registry = default_registry()) {
  return std::make_shared<const Plan>(std::move(graph), registry);
}

TEST(Executor, PlansOnceAndRunsAnyNumberOfRowsAcrossBackends) {
  const auto partial = std::make_shared<PartialBackend>("relu");
  Registry registry = platform_registry();
  registry.add(partial, 200);
  ir::Graph graph;
  const ir::ValueId x = graph.input("x", {DType::f32, {3, 2}});
  const ir::ValueId y =
      graph.add(ops::QuantizedMatmul{.shape = {1, 2}},
                {graph.add(ops::Relu{}, {x}), {}, graph.constant(floats({1, 10}, {1, 2}))});
  graph.output(y);
  graph.output(y);
  graph.output(x);
  Executor executor(plan(std::move(graph), registry));

  const Tensor input = floats({1, 2, -3, 4, 5, -6}, {3, 2});
  for (const std::int64_t rows : {3, 1, 0, 2}) {
    const std::vector<Tensor> outputs = executor.run(std::array{input.slice(0, rows)});
    EXPECT_TRUE(same_bits(outputs[0], floats({21, 40, 5}).slice(0, rows)));
    EXPECT_TRUE(same_bits(outputs[1], outputs[0]));
    EXPECT_TRUE(same_bits(outputs[2], input.slice(0, rows)));
  }
  EXPECT_EQ(partial->prepared, 1);
}

TEST(Executor, FoldsConstantsAndKeepsOnlyThePackedWeights) {
  const Tensor x = random_floats({1, 512}, 2);
  const Tensor expected = matmul_4bit(x, quantize_4bit(random_floats({512, 512}, 1)));
  const std::size_t before = get_active_memory();
  ir::Graph graph;
  const auto stored =
      graph.add_node(ops::Quantize4Bit{}, {graph.constant(random_floats({512, 512}, 1))});
  graph.output(graph.add(ops::QuantizedMatmul{format_of(Quant4::nf4, 64), {512, 512}},
                         {graph.input("x", x.type()), {}, stored[0], stored[1]}));
  clear_cache();
  const auto planned = plan(std::move(graph), platform_registry());
  EXPECT_EQ(planned->steps().size(), 1);
  EXPECT_EQ(get_active_memory() - before, 512 * 512 / 2 + 512 * 512 / 64 * 4);
  EXPECT_TRUE(same_bits(Executor(planned).run({&x, 1})[0], expected));
}

TEST(Executor, ReusesTheMemoryOfValuesThatAreDone) {
  const Tensor ones = floats(std::vector<float>(1024, 1));
  ir::Graph graph;
  ir::ValueId x = graph.input("x", ones.type());
  const ir::ValueId two = graph.add(ops::Add{}, {x, x});
  for (int i = 0; i < 50; ++i) x = graph.add(ops::Add{}, {x, two});
  graph.output(x);
  const auto planned = plan(std::move(graph));
  EXPECT_EQ(planned->arena_bytes(), 3 * ones.bytes());
  EXPECT_THAT(values_of(Executor(planned).run({&ones, 1})[0]), Each(101));
}

TEST(Executor, RefusesWhatWasNotPlannedAndStaysUsable) {
  ir::Graph graph;
  const ir::ValueId a = graph.input("a", {DType::f32, {2}});
  EXPECT_THAT([&] { graph.add(ops::Add{}, {a, graph.constant(floats({1}))}); },
              fails_with<InvalidArgument>("add: b"));
  EXPECT_THAT([&] { graph.add(ops::Relu{}, {ir::ValueId{99}}); },
              fails_with<InvalidArgument>("not of this graph"));
  graph.output(graph.add(ops::Add{}, {a, graph.input("b", {DType::f32, {2}})}));
  Executor executor(plan(std::move(graph)));
  const Tensor two = floats({1, 2});
  EXPECT_THAT([&] { executor.run({&two, 1}); },
              fails_with<InvalidArgument>("got 1 inputs, but has 2"));
  EXPECT_THAT([&] { executor.run(std::array{floats({1, 2, 3}), two}); },
              fails_with<InvalidArgument>("a is f32[3]"));
  EXPECT_THAT([&] { executor.run(std::array{floats({1}), two}); },
              fails_with<InvalidArgument>("add: b is f32[2]"));
  EXPECT_THAT(values_of(executor.run(std::array{two, two})[0]), ElementsAre(2, 4));
}

TEST(Executor, RefusesWeightsWithFewerRows) {
  ir::Graph graph;
  graph.output(graph.add(
      ops::QuantizedMatmul{.shape = {40, 2}},
      {graph.input("x", {DType::f32, {2}}), {}, graph.input("w", {DType::f32, {40, 2}})}));
  Executor executor(std::make_shared<Plan>(std::move(graph), registry_for("cpu")));
  const std::array inputs{floats({1, 2}), floats({3, 4}, {1, 2})};
  EXPECT_THAT([&] { executor.run(inputs); }, fails_with<InvalidArgument>("codes is f32[1, 2]"));
}

}  // namespace
}  // namespace anybit
