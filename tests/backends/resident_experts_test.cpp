// A stack of experts of which only some are in memory.
#include <atomic>

#include "testing.hpp"

namespace anybit {
namespace {

class ResidentExperts : public testing::Test {
 protected:
  static constexpr std::int64_t kCount = 12, kWidth = 40, kDepth = 70, kSlots = 2;

  std::shared_ptr<const Plan> plan_with(std::int64_t resident, const Registry& registry) {
    ir::Graph graph;
    std::vector inputs{graph.input("x", {DType::f32, {100, kDepth}}),
                       graph.input("experts", {DType::i32, {100, kSlots}}),
                       graph.constant(random_floats({kCount * kWidth}, 2))};
    if (resident == 0) inputs.push_back(graph.constant(stack));
    ops::RoutedMatmul op{.shape = stack.shape(), .first = 1, .count = kCount, .resident = resident};
    op.read_expert = [this](std::int64_t expert) {
      ++reads;
      return MatrixInputs<Tensor>{stack.slice(expert * kWidth, kWidth)};
    };
    graph.output(graph.add(op, inputs));
    return std::make_shared<const Plan>(std::move(graph), registry);
  }

  static Tensor run(const std::shared_ptr<const Plan>& plan,
                    const std::vector<std::int32_t>& experts) {
    const std::int64_t rows = std::ssize(experts) / kSlots;
    return Executor(plan).run(
        std::array{random_floats({rows, kDepth}, 3), Tensor::from(experts, {rows, kSlots})})[0];
  }

  Tensor stack = random_floats({kCount * kWidth, kDepth}, 1);
  std::atomic<int> reads = 0;
};

TEST_F(ResidentExperts, GiveTheBitsOfTheWholeStack) {
  std::vector<std::int32_t> experts(200);
  for (std::size_t i = 0; i < experts.size(); ++i)
    experts[i] = static_cast<std::int32_t>(i * i % 17);
  for (const Registry& registry : {host_registry(), registry_for("reference")}) {
    const auto some = plan_with(3, registry);
    for (int turn = 0; turn < 2; ++turn)
      EXPECT_TRUE(same_bits(run(some, experts), run(plan_with(0, registry), experts)));
  }
}

TEST_F(ResidentExperts, AreThoseThatAreUsedMost) {
  if (cpu_targets()[0] == "none") GTEST_SKIP() << "the reference keeps none";
  const auto plan = plan_with(3, host_registry());
  const auto reads_for = [&](std::int32_t first, std::int32_t second, int tokens) {
    reads = 0;
    for (int i = 0; i < tokens; ++i) run(plan, {first, second});
    return reads.load();
  };
  EXPECT_EQ(reads_for(8, 9, 50), 2);
  for (std::int32_t rare = 1; rare < 7; ++rare) reads_for(rare, rare + 1, 1);
  EXPECT_EQ(reads_for(8, 9, 2000), 0);
  // What was used long ago gives way.
  reads_for(11, 12, 1000);
  EXPECT_EQ(reads_for(11, 12, 10), 0);
}

}  // namespace
}  // namespace anybit
