// A sampler that gets a shortlist picks the token that it picks from the whole row.
#include "anybit/llm/sampler.hpp"
#include "testing.hpp"

namespace anybit::llm {
namespace {

constexpr std::int64_t kVocabulary = 20000;

/// As a model's are: a few likely tokens, and a long tail. `lift` says how far apart those are.
Tensor random_logits(std::mt19937& random, float lift, bool with_ties) {
  std::normal_distribution<float> normal;
  std::vector<float> logits(kVocabulary);
  for (float& logit : logits) logit = 2 * normal(random);
  for (int rank = 1; rank <= 30; ++rank)
    logits[random() % kVocabulary] = lift - 3 * std::log(static_cast<float>(rank));
  for (float& logit : logits) logit = with_ties ? std::round(logit) : logit;
  return Tensor::from(logits, {1, kVocabulary});
}

/// The share of the tokens for which the shortlist was enough.
double compare_samplers(SamplingOptions options, std::initializer_list<float> lifts,
                        bool masked = false) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  options.seed = 3;
  Sampler whole(options), listed(options);
  Tokens answer;
  std::vector<std::uint32_t> allowed(masked ? kVocabulary / 32 : 0);
  int fetched = 0;
  for (int turn = 0; turn < 40; ++turn) {
    for (const float lift : lifts) {
      const Tensor logits = random_logits(random, lift, turn % 3 == 0);
      for (std::uint32_t& word : allowed)
        word = turn % 2 == 0 ? static_cast<std::uint32_t>(random()) : random() % 64 == 0;
      const std::vector<Tensor> lists = host_registry().run(ops::Shortlist{}, {&logits, 1});
      const Shortlist list{lists[0].span<float>(), lists[1].span<std::int32_t>(),
                           lists[2].span<float>(), kVocabulary};
      // The likeliest tokens have been said before, so that the penalties matter.
      Tokens said = answer;
      for (std::size_t i = 0; i < list.tokens.size(); i += 16) said.push_back(list.tokens[i]);
      const SamplingContext context{{}, said, allowed};
      const auto fetch = [&]() -> std::span<const float> {
        return ++fetched, logits.span<float>();
      };
      answer.push_back(whole.sample(logits.span<float>(), context));
      EXPECT_EQ(listed.sample(list, fetch, context), answer.back()) << "token " << answer.size();
    }
  }
  return 1 - fetched / static_cast<double>(answer.size());
}

const std::vector<SamplingOptions> kUsual{{},
                                          {.temperature = 0.7F},
                                          {.temperature = 1},
                                          {.temperature = 0.6F, .top_p = 0.9F},
                                          {.temperature = 1, .top_p = 0.95F},
                                          {.temperature = 1.5F, .top_k = 40},
                                          {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
                                          {.temperature = 1, .min_p = 0.05F},
                                          {.temperature = 0.8F, .top_p = 0.99F, .min_p = 0.01F},
                                          {.repetition_penalty = 1.1F, .presence_penalty = 1.5F}};

TEST(Shortlist, SettlesMostTokensOfAModelThatIsFairlySure) {
  for (const SamplingOptions& options : kUsual)
    EXPECT_GT(compare_samplers(options, {20}), 0.9) << &options - kUsual.data();
}

TEST(Shortlist, NeverChangesAToken) {
  std::vector<SamplingOptions> all = kUsual;
  all.insert(all.end(), {{.temperature = 3},
                         {.temperature = 0.01F, .top_k = 5},
                         {.temperature = 1, .top_k = 300},
                         {.temperature = 1, .top_k = 5000},
                         {.temperature = 2, .top_p = 0.3F},
                         {.temperature = 1, .min_p = 1e-5F},
                         {.temperature = 1, .top_k = 10, .frequency_penalty = 20},
                         {.presence_penalty = -30},
                         {.temperature = 1, .logit_bias = {{5, 30}}}});
  for (const SamplingOptions& options : all) {
    SCOPED_TRACE(&options - all.data());
    compare_samplers(options, {0, 10, 13, 16});
    compare_samplers(options, {13}, /*masked=*/true);
  }
}

TEST(Shortlist, LeavesALogitThatIsNoNumberToTheUsualError) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const Tensor logits = random_logits(random, 20, false);
  logits.data<float>()[777] = NAN;
  const std::vector<Tensor> lists = host_registry().run(ops::Shortlist{}, {&logits, 1});
  const Shortlist list{lists[0].span<float>(), lists[1].span<std::int32_t>(),
                       lists[2].span<float>(), kVocabulary};
  EXPECT_THAT([&] { Sampler({}).sample(list, [&] { return logits.span<float>(); }); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("a logit of nan")));
}

}  // namespace
}  // namespace anybit::llm
