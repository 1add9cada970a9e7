#include "llm/tiny_model.hpp"
#include "runtime/device_backend.hpp"

namespace anybit::llm {
namespace {

/// `length` tokens, which leave the usual prompt at `fork`.
Tokens forking(std::size_t fork, std::size_t length, std::int32_t branch) {
  Tokens tokens = TinyModel::prompt(length);
  for (std::size_t i = fork; i < length; ++i) tokens[i] = (tokens[i] + branch) % 101;
  return tokens;
}

class PrefixCacheIn : public testing::TestWithParam<std::string> {
 protected:
  void open(std::size_t budget) {
    cache = std::make_shared<PrefixCache>(GetParam() == "memory"
                                              ? PrefixCacheOptions{budget}
                                              : PrefixCacheOptions{0, folder.path(), budget});
  }

  /// How many tokens a run reuses. Its logits must be those of a cold one.
  std::int32_t reused(const Tokens& prompt) {
    const BackendRunResult result =
        make_token_backend(model, cache)->run_with_cache(ir::Node("next_token"), {prompt}, {}, 0);
    EXPECT_TRUE(same_bits(std::get<Tensor>(result.outputs[0]), Session(model).feed(prompt)));
    EXPECT_THAT(cache->take_notes(), IsEmpty());
    return result.reused_prefix_len;
  }

  std::shared_ptr<const Model> model = TinyModel().load();
  TemporaryFolder folder;
  std::shared_ptr<PrefixCache> cache;
};
INSTANTIATE_TEST_SUITE_P(Each, PrefixCacheIn, testing::Values("memory", "disk"),
                         [](const auto& test) { return test.param; });

TEST_P(PrefixCacheIn, IsClearedWhateverItsBudget) {
  open(SIZE_MAX);
  EXPECT_EQ(reused(TinyModel::prompt(9)), 0);
  EXPECT_EQ(reused(TinyModel::prompt(9)), 8);
  cache->clear();
  EXPECT_EQ(reused(TinyModel::prompt(9)), 0);
}

TEST_P(PrefixCacheIn, FindsTheLongestPrefixAndStoresItOnce) {
  open(1 << 30);
  EXPECT_EQ(reused(TinyModel::prompt(600)), 0);
  EXPECT_EQ(reused(TinyModel::prompt(600)), 599);
  EXPECT_EQ(reused(TinyModel::prompt(257)), 256);
  EXPECT_EQ(reused(forking(301, 400, 1)), 301);
  EXPECT_EQ(reused(forking(301, 410, 1)), 400);
  EXPECT_EQ(reused(forking(301, 310, 2)), 301);
  EXPECT_EQ(reused(forking(0, 5, 1)), 0);
  EXPECT_EQ(cache->list().at(0).tokens, 600 + 109 + 9 + 5);
  cache->clear();
  EXPECT_THAT(cache->list(), IsEmpty());
  EXPECT_EQ(reused(TinyModel::prompt(600)), 0);
}

TEST_P(PrefixCacheIn, KeepsWithinItsBudgetAndDropsEndsBeforeBeginnings) {
  const std::size_t budget = 420 * model->info().cache_key.bytes_per_token;
  open(budget);
  reused(forking(200, 280, 1));
  EXPECT_EQ(reused(forking(200, 300, 2)), 200);
  EXPECT_EQ(reused(forking(200, 280, 1)), 279);
  EXPECT_EQ(reused(forking(200, 300, 3)), 200);  // Branch 2 has to go.
  EXPECT_EQ(reused(forking(200, 280, 1)), 279);
  EXPECT_EQ(reused(forking(200, 300, 2)), 200);
  reused(forking(0, 700, 9));
  EXPECT_THAT(reused(forking(0, 700, 9)), testing::AllOf(testing::Gt(400), testing::Lt(420)));
  EXPECT_LE(cache->list().at(0).bytes, budget);
}

TEST_P(PrefixCacheIn, AddsToWhatASessionHoldsAlsoOnADevice) {
  const Registry registry = before_reference(
      {std::make_shared<DeviceBackend>("gpu", std::set<std::string>{"paged_attention"})});
  model = TinyModel().load({.registry = &registry});
  open(1 << 30);
  const Tokens prompt = TinyModel::prompt(90);
  reused(TinyModel::prompt(70));
  Session session(model);
  session.feed(forking(37, 50, 1));
  session.restore(*cache, prompt);
  EXPECT_EQ(session.tokens(), TinyModel::prompt(70));
  EXPECT_TRUE(same_bits(session.prefill(prompt), Session(model).feed(prompt)));
}

TEST_P(PrefixCacheIn, ALackOfMemoryCostsOnlyTheCache) {
  open(1 << 30);
  Session session(model);
  session.feed(TinyModel::prompt(100));
  const ScopedLimit limit(set_memory_limit, get_active_memory());
  session.store(*cache);
  EXPECT_THAT(cache->take_notes(), ElementsAre(HasSubstr("out of memory")));
}

TEST(TokenBackend, PassesTheConformanceKit) {
  for (const Precision precision : {Precision::fast, Precision::exact}) {
    const OpConformance report =
        check_token_conformance(*make_token_backend(TinyModel().load({.precision = precision})));
    EXPECT_THAT(report.failures, IsEmpty());
    EXPECT_EQ(report.unsupported, 0);
  }
}

TEST(TokenBackend, AnotherProcessImportsItsStateWithTheSameBits) {
  const TinyModel tiny;
  const TemporaryFolder folder;
  const ir::Node node("next_token");
  const auto export_and_exit = [&] {
    set_num_threads(1);  // qemu 7.2 crashes when a forked child starts a thread.
    const auto backend = make_token_backend(tiny.load());
    const auto bytes =
        backend->export_state(backend->run_with_cache(node, {TinyModel::prompt(70)}, {}, 70)
                                  .state.value_or(BackendState()));
    folder.write("state", {bytes.begin(), bytes.end()});
    _exit(0);
  };
  ASSERT_EXIT(export_and_exit(), testing::ExitedWithCode(0), "");
  std::ifstream file(folder.path() / "state", std::ios::binary);
  const std::vector<std::uint8_t> bytes{std::istreambuf_iterator(file), {}};

  const auto model = tiny.load();
  const auto backend = make_token_backend(model);
  const BackendState state = backend->import_state(bytes).value_or(BackendState());
  EXPECT_EQ(backend->export_state(state), bytes);
  const BackendRunResult warm = backend->run_with_cache(node, {TinyModel::prompt(80)}, state, 10);
  EXPECT_EQ(warm.compute_steps, 10);
  EXPECT_TRUE(
      same_bits(std::get<Tensor>(warm.outputs[0]), Session(model).feed(TinyModel::prompt(80))));
  EXPECT_FALSE(make_token_backend(tiny.load({Quantization::fp4}))->import_state(bytes));
}

TEST(Session, IsSavedAndResumed) {
  const TinyModel tiny;
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path() / "session";
  const auto model = tiny.load();
  Session session(model);
  session.save(file);
  EXPECT_THAT(Session::resume(model, file).tokens(), IsEmpty());
  session.feed(TinyModel::prompt(45));
  session.save(file);

  Tokens longer = session.tokens();
  longer.push_back(9);
  for (const auto& other : {model, tiny.load({.precision = Precision::exact})})
    EXPECT_TRUE(
        same_bits(Session::resume(other, file).feed(Tokens{9}), Session(other).feed(longer)));

  std::fstream(tiny.path() / "model.safetensors").seekp(-3, std::ios::end).put(1);
  EXPECT_THAT([&] { Session::resume(tiny.load(), file); },
              fails_with<InvalidArgument>("other weights"));
  std::filesystem::resize_file(file, 1000);
  EXPECT_THAT([&] { Session::resume(model, file); }, fails_with<FormatError>("cut off"));
  EXPECT_THAT([&] { session.save(file / "below"); }, fails_with<FileError>("cannot write"));
}

}  // namespace
}  // namespace anybit::llm
