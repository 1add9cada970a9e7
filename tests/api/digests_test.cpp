// The same bits on every CPU. Other machines and the emulators run these against the same record.
#include "api/digests.hpp"

#include "llm/architectures/architectures.hpp"
#include "llm/tiny_model.hpp"

namespace anybit {
namespace {

TEST(Digests, EveryInstructionSetWithAvx2OrNeonGivesTheRecordedOnes) {
  for (const std::string& target : cpu_targets()) {
    const Registry registry = only_cpu(target);
    const bool is_promised = target.starts_with("AVX") || target.starts_with("NEON");
    ASSERT_EQ(has_recorded_digests(registry.first()), is_promised) << target;
    if (!is_promised) continue;
    const std::vector<DigestRow> rows = digest_results(registry);
    EXPECT_THAT(compare_with_record(rows).failures, IsEmpty()) << target;
    for (const llm::Architecture& architecture : llm::kArchitectures) {
      EXPECT_TRUE(architecture.multimodal || architecture.build_tower != nullptr ||
                  std::ranges::count(rows, architecture.model_type, &DigestRow::name) == 1)
          << architecture.model_type << " has no seeded model";
    }
  }
}

TEST(Digests, AnotherResultFailsByItsName) {
  const OpConformance report = compare_with_record({{"llama", "0"}, {"unheard of", "0"}});
  EXPECT_EQ(report.passed, 0);
  EXPECT_THAT(report.failures, ElementsAre(HasSubstr("llama: the digests are 0, but must be"),
                                           HasSubstr("unheard of")));
}

TEST(Digests, TheCheckHoldsThisMachineToThemOrSaysWhyNot) {
  const CheckReport report = check_backend("cpu", {.ops = {"digests"}});
  const bool is_promised = has_recorded_digests(*make_cpu_backend());
  EXPECT_EQ(report.ok(), is_promised) << to_string(report);
  EXPECT_THAT(report.verdict, HasSubstr(is_promised ? "the same bits" : "bits of its own"));
}

TEST(Digests, ASessionMovesBetweenInstructionSetsWithNothingComputedAgain) {
  const llm::TinyModel tiny(llm::as_hybrid);
  const TemporaryFolder folder;
  const Tokens next{3};
  for (const std::string& saver : cpu_targets()) {
    const Registry first = only_cpu(saver);
    llm::Session session(tiny.load({.precision = Precision::fastest, .registry = &first}));
    session.feed(llm::TinyModel::prompt(70));
    session.save(folder.path() / "session");
    const Tensor& logits = session.feed(next);
    for (const std::string& resumer : cpu_targets()) {
      const Registry second = only_cpu(resumer);
      const bool are_alike = first.first().arithmetic() == second.first().arithmetic();
      bool has_computed = false;
      llm::Session resumed = llm::Session::resume(
          tiny.load({.precision = Precision::fastest, .registry = &second}),
          folder.path() / "session", [&](std::size_t, std::size_t) { has_computed = true; });
      EXPECT_NE(has_computed, are_alike) << saver << " to " << resumer;
      EXPECT_TRUE(same_bits(resumed.feed(next), logits) || !are_alike)
          << saver << " to " << resumer;
    }
  }
}

}  // namespace
}  // namespace anybit
