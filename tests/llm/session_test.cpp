#include <atomic>
#include <cmath>
#include <thread>

#include "llm/tiny_model.hpp"

#include "testing.hpp"

namespace anybit::llm {
namespace {

class SessionOnTarget : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(All, SessionOnTarget, testing::ValuesIn(cpu_targets()),
                         [](const auto& test) { return test.param; });

TEST_P(SessionOnTarget, LogitsHaveTheSameBitsHoweverTheWorkIsCut) {
  const TinyModel tiny;
  const Registry registry = only_cpu(GetParam());
  const Tokens prompt = TinyModel::prompt(530);
  for (const ModelOptions& options :
       {ModelOptions{Quantization::nf4, Precision::fast, &registry},
        ModelOptions{.precision = Precision::fastest, .registry = &registry, .kv_bits = 8},
        ModelOptions{Quantization::nf4, Precision::exact, &registry},
        ModelOptions{Quantization::none, Precision::exact, &registry}}) {
    const auto model = tiny.load(options);
    const Tensor whole = Session(model).feed_all(prompt);
    for (const auto& [threads, piece] : {std::pair{1, 530}, {5, 530}, {2, 1}, {5, 7}, {1, 259}}) {
      const ScopedThreads scope(threads);
      Session session(model);
      for (std::int64_t done = 0; done < 530; done += piece) {
        const std::int64_t end = std::min<std::int64_t>(done + piece, 530);
        const Tensor& logits = session.feed(Tokens(prompt.begin() + done, prompt.begin() + end));
        ASSERT_TRUE(same_bits(logits, whole.slice(end - 1, 1)))
            << threads << " threads, at " << end;
      }
    }
  }
}

TEST(Session, RunsOnTheReferenceAlone) {
  const TinyModel tiny;
  const Registry reference = platform_registry().preferring("reference");
  const auto model = tiny.load({.precision = Precision::exact, .registry = &reference});
  for (const Plan::Step& step : model->plan()->steps())
    EXPECT_EQ(step.backend->name(), "reference");
  const Tokens prompt = TinyModel::prompt(20);
  EXPECT_THAT(
      values_of(Session(model).feed_all(prompt)),
      Pointwise(FloatNear(1e-4F),
                values_of(Session(tiny.load({.precision = Precision::exact})).feed_all(prompt))));
}

TEST(Session, ScoresAreTheLogSoftmaxOfTheLogits) {
  const auto model = TinyModel().load();
  const Tokens prompt = TinyModel::prompt(129);
  const Tensor probabilities = softmax(Session(model).feed_all(prompt));
  std::vector<double> expected(128);
  for (std::size_t i = 0; i < 128; ++i) {
    expected[i] =
        std::log(probabilities.slice(static_cast<std::int64_t>(i), 1).data<float>()[prompt[i + 1]]);
  }
  EXPECT_THAT(Session(model).score(prompt), Pointwise(DoubleNear(1e-5), expected));
}

TEST(Session, PrefillReusesWhatItHolds) {
  const auto model = TinyModel().load();
  Tokens prompt = TinyModel::prompt(100);
  Session session(model);
  session.feed(prompt);
  EXPECT_EQ(session.reusable_prefix(prompt), 99);
  prompt[40] = 0;
  prompt.resize(60);
  EXPECT_EQ(session.reusable_prefix(prompt), 40);
  EXPECT_TRUE(same_bits(session.prefill(prompt), Session(model).feed(prompt)));
  EXPECT_EQ(session.tokens(), prompt);
}

TEST(Session, AFailedCallLosesNothing) {
  const auto model = TinyModel().load();
  Session session(model);
  session.feed(Tokens{1, 2});
  EXPECT_THAT([&] { session.feed({}); }, fails_with<InvalidArgument>("empty"));
  EXPECT_THAT([&] { session.feed(Tokens{1, 101}); }, fails_with<InvalidArgument>("token 101"));
  EXPECT_THAT([&] { session.feed(Tokens(699)); },
              fails_with<InvalidArgument>("701 tokens, but the model's context length is 700"));
  {
    const ScopedLimit limit(set_memory_limit, get_active_memory() + 100'000);
    EXPECT_THAT([&] { session.feed(Tokens(698)); }, fails_with<OutOfMemory>("memory limit"));
  }
  EXPECT_TRUE(same_bits(session.feed(Tokens{3}), Session(model).feed(Tokens{1, 2, 3})));
}

TEST(Session, ThreadsShareOneModel) {
  const auto model = TinyModel().load();
  const Tokens prompt = TinyModel::prompt(300);
  const Tensor expected = Session(model).feed(prompt);
  std::atomic<int> agreed = 0;
  std::vector<std::thread> threads(3);
  for (std::thread& thread : threads) {
    thread =
        std::thread([&] { agreed += same_bits(Session(model).feed(prompt), expected) ? 1 : 0; });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(agreed, 3);
}

TEST(Model, ALoadThatFailsOrIsCancelledLeavesNothingBehind) {
  const TinyModel tiny;
  const std::size_t before = get_active_memory();
  const Progress cancel = [](std::size_t done, std::size_t total) {
    if (done > total / 2) throw Error("cancelled");
  };
  EXPECT_THAT([&] { tiny.load({.progress = cancel}); }, fails_with<Error>("cancelled"));
  for (std::size_t room = 0; room < 60'000; room += 3'000) {
    const ScopedLimit limit(set_memory_limit, before + room);
    EXPECT_THROW(tiny.load(), OutOfMemory);
  }
  EXPECT_EQ(get_active_memory(), before);
  EXPECT_EQ(get_mapped_memory(), 0);
}

TEST(TokenBackend, ContinuesFromAPrefixState) {
  const TinyModel tiny;
  const auto backend = make_token_backend(tiny.load());
  Registry registry = platform_registry();
  registry.add(backend, 0);
  const ir::Node node("next_token");
  EXPECT_EQ(registry.select(node, {}), backend);

  const Tokens prompt = TinyModel::prompt(50);
  const BackendRunResult cold = backend->run_with_cache(node, {prompt}, std::nullopt, 50);
  const auto state = backend->run_with_cache(node, {TinyModel::prompt(40)}, std::nullopt, 40).state;
  for (const std::int32_t remaining : {10, 25, 10}) {
    const BackendRunResult warm = backend->run_with_cache(node, {prompt}, state, remaining);
    EXPECT_TRUE(same_bits(std::get<Tensor>(warm.outputs[0]), std::get<Tensor>(cold.outputs[0])));
    EXPECT_TRUE(warm.used_cached_state && !cold.used_cached_state);
    EXPECT_EQ(warm.reused_prefix_len, 50 - remaining);
    EXPECT_EQ(warm.compute_steps, remaining);
  }
  EXPECT_THAT([&] { backend->run_with_cache(node, {prompt}, state, 5); },
              fails_with<InvalidArgument>("does not cover"));
  const auto other = make_token_backend(tiny.load({.precision = Precision::exact}));
  EXPECT_THAT([&] { other->run_with_cache(node, {prompt}, state, 10); },
              fails_with<InvalidArgument>("another model"));
}

TEST(TokenBackend, GoesOnWithoutCopyingTheCacheAndStatesStayAsTheyWere) {
  const auto model = TinyModel({}, {.layers = 8}).load();
  const auto backend = make_token_backend(model);
  const auto run = [&](const Tokens& prompt, const std::optional<BackendState>& state) {
    const std::int32_t remaining = state ? 1 : static_cast<std::int32_t>(prompt.size());
    BackendRunResult result =
        backend->run_with_cache(ir::Node("next_token"), {prompt}, state, remaining);
    EXPECT_TRUE(same_bits(std::get<Tensor>(result.outputs[0]), Session(model).feed(prompt)));
    return result.state;
  };
  const std::size_t before = get_active_memory();
  const auto trunk = run(TinyModel::prompt(200), std::nullopt);
  const std::size_t one_cache = get_active_memory() - before;
  const auto longer = run(TinyModel::prompt(201), trunk);
  EXPECT_EQ(get_active_memory() - before, one_cache);

  Tokens other = TinyModel::prompt(201);
  other.back() = 0;
  run(other, trunk);
  run(TinyModel::prompt(202), longer);
}

}  // namespace
}  // namespace anybit::llm
