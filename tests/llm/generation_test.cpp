#include <cmath>

#include "llm/answers.hpp"

namespace anybit::llm {
namespace {

/// How often each of five tokens is drawn when their probabilities are 0.1, 0.4, 0, 0.3 and 0.2.
/// They are `apart` in the vocabulary, with impossible ones between.
std::vector<double> frequencies(const SamplingOptions& options, std::size_t apart = 1) {
  const int draws = apart == 1 ? 40000 : 2000;
  std::vector<float> logits(5 * apart, -INFINITY);
  std::size_t token = 0;
  for (const float probability : {0.1F, 0.4F, 0.0F, 0.3F, 0.2F})
    logits[apart * token++] = std::log(probability);
  Sampler sampler(options);
  std::vector<double> counts(5);
  for (int i = 0; i < draws; ++i)
    counts.at(static_cast<std::size_t>(sampler.sample(logits)) / apart) += 1.0 / draws;
  return counts;
}

auto about(const std::vector<double>& expected) { return Pointwise(DoubleNear(0.01), expected); }

TEST(Sampler, DrawsFromTheRightDistribution) {
  EXPECT_THAT(frequencies({}), about({0, 1, 0, 0, 0}));
  EXPECT_THAT(frequencies({1}), about({0.1, 0.4, 0, 0.3, 0.2}));
  EXPECT_THAT(frequencies({0.5}), about({1. / 30, 16. / 30, 0, 9. / 30, 4. / 30}));
  EXPECT_THAT(frequencies({1, 2}), about({0, 4. / 7, 0, 3. / 7, 0}));
  EXPECT_THAT(frequencies({1, 0, 0.75}), about({0, 4. / 9, 0, 3. / 9, 2. / 9}));
  EXPECT_THAT(frequencies({1, 3, 0.75}), about({0, 4. / 7, 0, 3. / 7, 0}));
  EXPECT_THAT(frequencies({1, 0, 1e-9F}), about({0, 1, 0, 0, 0}));
}

TEST(Sampler, DoesSoAcrossThePartsThatThreadsTake) {
  const auto near = [](const std::vector<double>& expected) {
    return Pointwise(DoubleNear(0.04), expected);
  };
  EXPECT_THAT(frequencies({}, 1100), near({0, 1, 0, 0, 0}));
  EXPECT_THAT(frequencies({1}, 1100), near({0.1, 0.4, 0, 0.3, 0.2}));
  EXPECT_THAT(frequencies({1, 0, 0.75}, 1100), near({0, 4. / 9, 0, 3. / 9, 2. / 9}));
  EXPECT_THAT(frequencies({1, 3, 0.75}, 1100), near({0, 4. / 7, 0, 3. / 7, 0}));
}

TEST(Sampler, RefusesBadOptionsAndNan) {
  EXPECT_THAT([] { Sampler({-1}); }, fails_with<InvalidArgument>("temperature is -1"));
  EXPECT_THAT([] { Sampler({1, -1}); }, fails_with<InvalidArgument>("top_k is -1"));
  EXPECT_THAT([] { Sampler({1, 0, 0}); }, fails_with<InvalidArgument>("top_p is 0"));
  std::vector<float> logits(200);
  logits[150] = NAN;
  EXPECT_THAT([&] { Sampler({}).sample(logits); }, fails_with<Error>("nan"));
}

class GenerationTest : public testing::Test {
 protected:
  Tokens generate(std::size_t prompt_length, const GenerateOptions& options) {
    Session session(model_);
    Generation generation(session, TinyModel::prompt(prompt_length), options);
    Tokens tokens;
    while (const auto token = generation.next()) tokens.push_back(*token);
    reason_ = generation.stats().stop_reason;
    return tokens;
  }

  std::shared_ptr<const Model> model_ = TinyModel().load();
  StopReason reason_ = StopReason::running;
};

TEST_F(GenerationTest, ASeedRepeatsAndAnotherDiffers) {
  const auto with_seed = [&](std::uint64_t seed) {
    return generate(5, {30, {1, 0, 1, seed}, Tokens{}});
  };
  EXPECT_EQ(with_seed(1), with_seed(1));
  EXPECT_NE(with_seed(1), with_seed(2));
}

TEST_F(GenerationTest, GoesOnAfterAFilterHasThrown) {
  int calls = 0;
  const auto filter = [&](auto /*answer*/, auto /*allowed*/) {
    if (calls++ % 3 == 0) throw Error("not now");
  };
  const Request request{TinyModel::prompt(300), 20, {1}, Tokens{}};
  Session session(model_);
  Generation generation(session, request.prompt, {20, {1}, Tokens{}, {}, {}, filter});
  EXPECT_EQ(calls, 0);
  std::vector<ScoredToken> tokens;
  int errors = 0;
  while (generation.stats().stop_reason == StopReason::running) {
    try {
      if (const auto token = generation.next_scored()) tokens.push_back(*token);
    } catch (const Error&) {
      ++errors;
    }
  }
  EXPECT_EQ(errors, 10);
  EXPECT_TRUE(tokens == alone(model_, request));
}

TEST_F(GenerationTest, StopsAtAnyEndTokenTheLimitOrAFullContext) {
  EXPECT_THAT(model_->info().end_tokens, ElementsAre(2, 5));
  const Tokens all = generate(5, {10, {1}, Tokens{}});
  EXPECT_EQ(all.size(), 10);
  EXPECT_EQ(reason_, StopReason::max_tokens);
  EXPECT_EQ(generate(5, {10, {1}, Tokens{-1, all[4]}}),
            Tokens(all.begin(), std::find(all.begin(), all.end(), all[4])));
  EXPECT_EQ(reason_, StopReason::end_token);
  EXPECT_EQ(generate(TinyModel::kContext - 2, {10, {}, Tokens{}}).size(), 3);
  EXPECT_EQ(reason_, StopReason::context_full);
}

}  // namespace
}  // namespace anybit::llm
