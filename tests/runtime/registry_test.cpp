#include "runtime/partial_backend.hpp"

#include "testing.hpp"

namespace anybit {
namespace {

std::string chosen(const Registry& registry, const char* op, DType dtype) {
  const std::optional<TensorType> type = TensorType{dtype, {3}};
  return registry.select(ir::Node(op), {&type, 1})->name();
}

TEST(Registry, AsksByPriorityAndFallsBackNodeByNode) {
  Registry registry = platform_registry();
  registry.add(std::make_shared<PartialBackend>("relu"), 200);
  EXPECT_EQ(chosen(registry, "relu", DType::f32), "partial");
  EXPECT_EQ(chosen(registry, "relu", DType::f16), "cpu");
  EXPECT_EQ(chosen(registry, "silu", DType::f32), "cpu");
  EXPECT_EQ(chosen(registry.preferring("CPU"), "relu", DType::f32), "cpu");
  EXPECT_EQ(chosen(registry.preferring("reference"), "relu", DType::f32), "reference");
  EXPECT_EQ(platform_registry().entries().back().backend->name(), "reference");
}

TEST(Registry, UsesSomeBackendsOnlyWhenNamed) {
  Registry registry = registry_for("cpu");
  registry.add(std::make_shared<PartialBackend>("relu"), 200, Registry::Use::when_named);
  EXPECT_EQ(chosen(registry, "relu", DType::f32), "cpu");
  EXPECT_EQ(chosen(registry.preferring("partial"), "relu", DType::f32), "partial");
  EXPECT_EQ(chosen(registry.preferring("partial"), "silu", DType::f32), "cpu");
}

TEST(Registry, RefusesUnknownAndDoubledNames) {
  Registry registry = registry_for("cpu");
  EXPECT_THAT([&] { registry.preferring("tpu"); },
              fails_with<InvalidArgument>("one of: cpu, reference"));
  EXPECT_THAT([&] { registry.add(make_reference_backend(), 5); },
              fails_with<InvalidArgument>("already"));
  EXPECT_THAT([] { chosen(Registry(), "relu", DType::f32); }, fails_with<Unsupported>("relu"));
}

TEST(Registry, ReferenceTakesAHeadThatIsTooLargeForCpu) {
  const Tensor x = random_floats({1, 300}, 1);
  const Tensor out = attention(x, x, x, Tensor::zeros(DType::f32, {1, 1, 300, 32}),
                               Tensor::zeros(DType::f32, {1, 1, 32, 300}), 0);
  EXPECT_TRUE(same_bits(out, x));
}

TEST(Registry, WritesIntoGivenOutputs) {
  const Tensor x = floats({-1, 2});
  const Tensor out = floats({7, 7});
  const Tensor wrong = floats({7});
  default_registry().run(ops::Relu{}, {&x, 1}, {&out, 1});
  EXPECT_THAT(values_of(out), ElementsAre(0, 2));
  EXPECT_THAT([&] { default_registry().run(ops::Relu{}, {&x, 1}, {&wrong, 1}); },
              fails_with<InvalidArgument>("out is f32[1]"));
  EXPECT_THAT([&] { default_registry().run(ops::Relu{}, {&x, 1}, {&x, 1}); },
              fails_with<InvalidArgument>("overlaps"));
}

TEST(Backend, RunsATensorNodeWithoutState) {
  for (const Registry::Entry& entry : host_registry().entries()) {
    Backend& backend = *entry.backend;
    const BackendRunResult result =
        backend.run_with_cache(ir::Node("relu"), {floats({-1, 2})}, std::nullopt, 0);
    EXPECT_THAT(values_of(std::get<Tensor>(result.outputs.at(0))), ElementsAre(0, 2));
    EXPECT_FALSE(result.state || result.used_cached_state);
    EXPECT_THAT(backend.runtime(), testing::StartsWith(backend.name() + " ("));
    EXPECT_THAT([&] { backend.export_state({}); }, fails_with<Unsupported>("no portable state"));
    EXPECT_FALSE(backend.import_state({1}));
    EXPECT_THAT([&] { backend.run_with_cache(ir::Node("relu"), {Tokens{1}}, {}, 0); },
                fails_with<InvalidArgument>("token ids"));
  }
}

}  // namespace
}  // namespace anybit
