#include "llm/session_parts.hpp"
#include "llm/tiny_model.hpp"
#include "runtime/device_backend.hpp"

namespace anybit {
namespace {

using testing::Pair;
using Ops = std::set<std::string>;

TEST(Device, TensorsAreTaggedCountedAndCopiedOnlyWhenAsked) {
  Device* gpu = &add_device(std::make_unique<FakeDevice>("gpu"));
  const Tensor host = random_floats({4, 16}, 1);
  const std::size_t before = get_active_memory();
  Tensor there;
  EXPECT_THAT(bytes_copied_by([&] { there = host.to(gpu).to(gpu).clone(); }), Pair(256, 0));
  EXPECT_EQ(there.owner(), "gpu");
  EXPECT_EQ(get_active_memory() - before, 256);
  EXPECT_EQ(get_memory_by_device().back().figures.cached, 256);
  EXPECT_THAT([&] { there.data<float>(); }, fails_with<InvalidArgument>("are on gpu"));
  EXPECT_TRUE(same_bits(there.slice(1, 2).to(nullptr), host.slice(1, 2)));
  clear_cache();
  EXPECT_EQ(get_cache_memory(), 0);

  const TensorType huge{DType::u8, {1 << 29}};
  EXPECT_THAT([&] { Tensor::empty(huge, gpu); }, fails_with<OutOfMemory>("out of memory on gpu"));
  const ScopedLimit limit(set_memory_limit, 300);
  EXPECT_THAT([&] { there.clone(); }, fails_with<OutOfMemory>("limit of 300"));
}

TEST(Device, AnOpLeavesItsResultWhereItsFirstInputIs) {
  const auto gpu =
      std::make_shared<DeviceBackend>("gpu", Ops{"relu", "embedding", "paged_attention"});
  const Registry registry = before_reference({gpu});
  const Tensor x = floats({-1, 2}, {1, 2});
  const Tensor there = x.to(gpu->device());
  EXPECT_THAT(values_of(registry.run(ops::Relu{}, {&x, 1})[0]), ElementsAre(0, 2));
  EXPECT_THAT(bytes_copied_by([&] { registry.run(ops::Relu{}, {&there, 1}); }), Pair(0, 0));
  const Tensor sum = registry.run(ops::Add{}, std::array{there, x})[0];
  EXPECT_EQ(sum.owner(), "gpu");
  EXPECT_THAT(values_of(sum.to(nullptr)), ElementsAre(-2, 4));
  EXPECT_THAT(
      [&] { registry.run(ops::Embedding{}, std::array{there, ints({1}).to(gpu->device())}); },
      fails_with<InvalidArgument>("ids holds 1"));

  const Tensor values = Tensor::zeros(DType::f32, {1, 1, 32, 2});
  registry.run(ops::PagedAttention{},
               one_sequence(x, x, x, Tensor::zeros(DType::f32, {1, 1, 2, 32}), values, 0));
  EXPECT_EQ(values.data<float>()[1], 2);
}

TEST(Device, APlanCopiesAValueOnceAndOnlyWhereTheBackendChanges) {
  const Registry registry =
      before_reference({std::make_shared<DeviceBackend>("a", Ops{"add", "relu"}),
                        std::make_shared<DeviceBackend>("b", Ops{"mul"})});
  ir::Graph graph;
  const ir::ValueId x = graph.input("x", {DType::f32, {4, 2}});
  const ir::ValueId doubled = graph.add(ops::Relu{}, {graph.add(ops::Add{}, {x, x})});
  const ir::ValueId squared = graph.add(ops::Mul{}, {doubled, doubled});
  graph.output(graph.add(ops::QuantizedMatmul{.shape = {1, 2}},
                         {squared, {}, graph.constant(floats({1, 10}, {1, 2}))}));
  graph.output(graph.add(ops::Add{}, {doubled, x}));
  const auto plan = std::make_shared<const Plan>(std::move(graph), registry);
  EXPECT_THAT(plan->placements().back().declined,
              ElementsAre(HasSubstr("a: it has no kernel"), HasSubstr("b: ")));
  EXPECT_EQ(plan->placements().front().nodes, 2);

  Executor executor(plan);
  const Tensor input = floats({1, 2, -3, 4}, {2, 2});
  std::vector<Tensor> out;
  // To devices: x, and doubled from a to b. To the host: doubled, squared and the second output.
  EXPECT_THAT(bytes_copied_by([&] { out = executor.run({&input, 1}); }), Pair(2 * 16, 3 * 16));
  EXPECT_THAT(values_of(out[0]), ElementsAre(164, 640));
  EXPECT_THAT(values_of(out[1]), ElementsAre(3, 6, -3, 12));
}

TEST(Device, WeightsAndTheKvCacheStayThere) {
  const llm::TinyModel tiny;
  const Tokens prompt = llm::TinyModel::prompt(200);
  const auto session_on = [&](const Registry& registry) {
    llm::Session session(tiny.load({.registry = &registry}));
    session.feed(std::span(prompt).first(20));
    session.feed(std::span(prompt).subspan(20));  // The cache has to grow.
    return session;
  };
  const std::int32_t token = 3;
  const Tensor expected = session_on(registry_for("reference")).feed({&token, 1});

  llm::Session whole =
      session_on(before_reference({std::make_shared<DeviceBackend>("gpu", Ops{}, true)}));
  EXPECT_EQ(whole.parts().pool.pages.parts()[0].tensor.owner(), "gpu");
  Tensor logits;
  // The token, its position, its place, its sequence, the wanted row and the table of 22 pages go
  // in. The logits come out.
  EXPECT_THAT(bytes_copied_by([&] { logits = whole.feed({&token, 1}); }),
              Pair(4 * (5 + 22), 4 * 101));
  EXPECT_TRUE(same_bits(logits, expected));

  for (const bool except : {false, true}) {
    const auto part =
        std::make_shared<DeviceBackend>("gpu", Ops{"paged_attention", "silu"}, except);
    llm::Session session = session_on(before_reference({part}));
    EXPECT_EQ(session.parts().pool.pages.parts()[0].tensor.owner(), except ? "cpu" : "gpu");
    EXPECT_TRUE(same_bits(session.feed({&token, 1}), expected));
  }
}

TEST(Device, APlanKeepsOnTheHostWhatTheDeviceHasNoRoomFor) {
  const auto gpu = std::make_shared<DeviceBackend>("gpu", Ops{}, true);
  const Registry registry = before_reference({gpu});
  const auto plan_on = [](const Registry& backends, Plan::Overflow overflow) {
    ir::Graph graph;
    ir::ValueId x = graph.input("x", {DType::f32, {1, 64}});
    for (const std::int64_t width : {64, 512, 8, 64, 64, 8, 8}) {
      const Tensor weight = random_floats({width, graph.type(x).shape[1]}, 1);
      x = graph.add(product_of(weight), {x, {}, graph.constant(weight)});
    }
    graph.output(x);
    return std::make_shared<const Plan>(std::move(graph), backends, Progress(), overflow);
  };
  const Tensor input = random_floats({1, 64}, 2);
  const Tensor expected =
      Executor(plan_on(registry_for("reference"), Plan::Overflow::throws)).run({&input, 1})[0];
  const Tensor taken = Tensor::empty({DType::u8, {(1 << 28) - 49'152}}, gpu->device());
  dynamic_cast<FakeDevice&>(*gpu->device()).largest = 20'000;
  EXPECT_THROW(plan_on(registry, Plan::Overflow::throws), OutOfMemory);
  EXPECT_THAT([&] { Tensor::empty({DType::u8, {30'000}}, gpu->device()); },
              fails_with<OutOfMemory>("its largest buffer, of 20000"));

  // 49,152 bytes are left. The first, third and fourth weights take 34,816, and the fifth 16,384.
  const auto plan = plan_on(registry, Plan::Overflow::to_host);
  std::string places;
  for (const Plan::Step& step : plan->steps()) places += step.backend->name().front();
  EXPECT_EQ(places, "grggrrr");
  EXPECT_EQ(plan->overflow_bytes(), 4 * (512 * 64 + 64 * 64 + 8 * 64 + 8 * 8));
  EXPECT_TRUE(same_bits(Executor(plan).run({&input, 1})[0], expected));
}

TEST(Device, TheConformanceKitRunsOnIt) {
  const DeviceBackend gpu("gpu", {"paged_attention"});
  const auto reports =
      check_conformance(gpu, *make_reference_backend(), {.ops = {"paged_attention", "add"}});
  EXPECT_THAT(reports[0].failures, IsEmpty());
  EXPECT_GT(reports[0].passed, 30);
  EXPECT_EQ(reports[1].passed, 0);
}

TEST(Device, TheFreeFunctionsTakeItsTensors) {
  Device* gpu = &add_device(std::make_unique<FakeDevice>("gpu"));
  const Tensor x = floats({1, 9}, {1, 2}).to(gpu);
  EXPECT_THAT(int8_vectorwise_quant(x, 6).outlier_columns.to(nullptr).to_vector<std::int64_t>(),
              ElementsAre(1));
  const Tensor param = x.clone();
  optimizer_step({.optimizer = Optimizer::momentum, .lr = 1}, x, param,
                 make_optimizer_state(Optimizer::momentum, x.shape(), 32));
  EXPECT_THAT(values_of(param.to(nullptr)), Each(0));
}

TEST(Device, GetsTheWiredLimitThatWasSetBeforeIt) {
  const ScopedLimit limit(set_wired_limit, 12345);
  auto device = std::make_unique<FakeDevice>("gpu");
  const FakeDevice& gpu = *device;
  add_device(std::move(device));
  EXPECT_EQ(gpu.wired_limit, 12345);
}

}  // namespace
}  // namespace anybit
