// Every mix of the kinds of state, wherever a sequence is kept.
#include "llm/answers.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

/// No family has all of this: a short convolution, a window with narrow values, and latent
/// attention, which keeps no values.
void build_patchwork(ModelBuilder& b) {
  Decoder d(b);
  ValueId x = b.token_rows(d.tokens);
  const auto project = [&](std::int64_t layer, const char* name, std::int64_t outputs) {
    return b.linear(d.norm(x, ""), {d.name_of(layer) + "self_attn." + name, outputs});
  };
  const ValueId filters = b.constant(random_floats({3, 64}, 1, 0.5));
  x = d.sum(x, b.recurrent(ops::CausalConv{}, {x, filters}, {1, 2, 64}));

  const ValueId narrow = b.add(ops::Slice{0, 16}, {project(0, "v_proj", 32)});
  const ValueId near = b.attention({.window = 40}, project(0, "q_proj", 64),
                                   b.cached(project(0, "k_proj", 32), narrow, 16, 40));
  x = d.sum(x, b.add(ops::GatherColumns{}, {near, b.constant(ints(Tokens(64, 3)))}));

  ModelBuilder::KeysAndValues latent = b.cached(project(1, "k_proj", 32), {}, 32);
  latent.value_size = 32;
  x = d.sum(x, b.attention({}, project(1, "q_proj", 64), latent));
  b.head(d.norm(b.wanted_rows(x), "model.norm"), d.tokens);
}

std::shared_ptr<const Model> model_of(const std::string& kind, const ModelOptions& options = {}) {
  if (kind == "patchwork") return load_with(build_patchwork, TinyModel().path(), options);
  return TinyModel(kind == "hybrid"     ? as_hybrid
                   : kind == "windowed" ? as_windowed
                                        : as_mistral)
      .load(options);
}

TEST(AnArchitecture, IsToldOfASlipWhileItIsBuilt) {
  const auto build = [](std::int64_t head_size, std::int64_t window, bool ends_early) {
    const auto graph = [&](ModelBuilder& b) {
      const Decoder d(b);
      ValueId x = b.token_rows(d.tokens);
      if (ends_early) x = b.wanted_rows(x);
      b.head(b.attention({.window = window}, x, b.cached(x, x, head_size, 40)), d.tokens);
    };
    load_with(graph, TinyModel().path(), {});
  };
  EXPECT_THAT([&] { build(0, 40, false); }, fails_with<InvalidArgument>("whole heads"));
  EXPECT_THAT([&] { build(16, 0, false); }, fails_with<InvalidArgument>("beyond the window"));
  EXPECT_THAT([&] { build(16, 41, false); }, fails_with<InvalidArgument>("beyond the window"));
  EXPECT_THAT([&] { build(16, 40, true); }, fails_with<InvalidArgument>("wanted_rows after"));
  EXPECT_THAT([&] { build(16, 40, false); },
              fails_with<InvalidArgument>("wanted_rows before head"));
}

class StateOf : public testing::TestWithParam<std::string> {
 protected:
  Tensor cold(const Tokens& tokens) const { return Session(model).feed(tokens); }

  std::shared_ptr<const Model> model = model_of(GetParam());
};
INSTANTIATE_TEST_SUITE_P(Each, StateOf,
                         testing::Values("hybrid", "windowed", "mistral", "patchwork"),
                         [](const auto& test) { return test.param; });

Request parting_at(std::size_t fork, std::int32_t branch) {
  Request request{.prompt = TinyModel::prompt(fork), .max_tokens = 6, .end_tokens = Tokens{}};
  request.prompt.insert(request.prompt.end(), 20, branch);
  request.logprobs = 1;
  return request;
}

TEST_P(StateOf, IsSharedByRequestsThatRunTogether) {
  const auto most_held = [&](std::int32_t requests) {
    Engine engine(model, {.speculation = {}});
    for (std::int32_t id = 1; id <= requests; ++id) engine.submit(parting_at(620, id));
    std::size_t most = 0;
    const auto answers =
        drain(engine, [&](const auto&) { most = std::max(most, engine.stats().held_bytes); });
    for (const auto& [id, answer] : answers) {
      EXPECT_EQ(answer.stats.reused_prefix_len, id == 1 ? 0 : 608);
      EXPECT_TRUE(answer.tokens == alone(model, parting_at(620, static_cast<std::int32_t>(id))));
    }
    EXPECT_EQ(engine.stats().held_bytes, 0);
    return most;
  };
  EXPECT_LT(most_held(2), most_held(1) * 3 / 2);
}

TEST_P(StateOf, IsFoundByTheNextTurnWithNoCache) {
  Engine engine(model);
  Request request = parting_at(290, 1);
  request.max_tokens = 50;
  engine.submit(request);
  const Answer first = drain(engine).at(1);
  engine.submit(request);
  EXPECT_EQ(drain(engine).at(2).stats.reused_prefix_len, 288);
  for (const ScoredToken& token : first.tokens) request.prompt.push_back(token.token);
  engine.submit(request);
  const Answer next = drain(engine).at(3);
  EXPECT_EQ(next.stats.reused_prefix_len, 352);
  EXPECT_TRUE(next.tokens == alone(model, request));
}

TEST_P(StateOf, SurvivesACrowdWithDraftsAndTooLittleMemory) {
  const auto request_of = [](RequestId id) {
    Request request = parting_at(id * 37 % 200, static_cast<std::int32_t>(id % 3));
    request.max_tokens = 100;
    return request;
  };
  const std::size_t page =
      model->info().slot_bytes(StateKind::pages) + model->info().slot_bytes(StateKind::window);
  Engine engine(model, {.memory = 22 * page,
                        .cache = std::make_shared<PrefixCache>(),
                        .speculation = {true, model_of(GetParam(), {Quantization::fp4}), false}});
  for (RequestId id = 1; id <= 10; ++id) engine.submit(request_of(id));
  for (const auto& [id, answer] : drain(engine))
    EXPECT_TRUE(answer.tokens == alone(model, request_of(id))) << id;
  EXPECT_GT(engine.stats().set_aside, 0);
  EXPECT_EQ(engine.stats().held_bytes, 0);
}

TEST_P(StateOf, WaitsWhereTheMemoryLimitHoldsOnlyAFewRequests) {
  if (cpu_targets()[0] == "none") GTEST_SKIP() << "the reference kernels allocate";
  const auto request_of = [](RequestId id) {
    Request request = parting_at(180, 1);
    request.prompt[0] = static_cast<std::int32_t>(id);
    return request;
  };
  Engine engine(model, {.memory = 1 << 26, .speculation = {}});
  engine.submit(request_of(1));
  std::size_t held = 0;
  drain(engine, [&](const auto&) { held = std::max(held, engine.stats().held_bytes); });
  for (RequestId id = 2; id <= 24; ++id) engine.submit(request_of(id));
  const auto answers = [&] {
    const ScopedLimit limit(set_memory_limit, get_active_memory() + held);
    return drain(engine);
  }();
  for (const auto& [id, answer] : answers) {
    ASSERT_EQ(answer.stats.stop_reason, StopReason::max_tokens) << id;
    EXPECT_TRUE(answer.tokens == alone(model, request_of(id))) << id;
  }
}

TEST_P(StateOf, HasTheBitsOfAColdRunWhereverASessionGoes) {
  const TemporaryFolder folder;
  PrefixCache cache;
  Session session(model);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&](const std::vector<std::size_t>& all) { return all[random() % all.size()]; };
  for (int round = 0; round < 40; ++round) {
    Tokens text = session.tokens();
    text.resize(std::min<std::size_t>(
        text.size() - std::min(text.size(), pick({0, 0, 1, 9, 70, 300})), 400));
    for (std::size_t i = pick({1, 2, 17, 33, 290}); i > 0; --i)
      text.push_back(static_cast<std::int32_t>(random() % 101));
    if (round % 5 == 2) {
      session.save(folder.path() / "saved");
      session = Session::resume(model, folder.path() / "saved");
    } else if (round % 3 == 1) {
      session.store(cache);
      if (round % 2 == 0) session = Session(model);
      session.restore(cache, text);
    }
    ASSERT_TRUE(same_bits(session.prefill(text), cold(text))) << round;
  }
}

TEST_P(StateOf, IsKeptByASavedSessionAndByTheCache) {
  const TemporaryFolder folder;
  PrefixCache cache;
  Session session(model);
  session.feed(TinyModel::prompt(300));
  session.save(folder.path() / "saved");
  session.store(cache);
  const Tokens longer = TinyModel::prompt(310);
  EXPECT_GE(Session::resume(model, folder.path() / "saved").reusable_prefix(longer), 288);
  Session other(model);
  other.restore(cache, longer);
  EXPECT_GE(other.reusable_prefix(longer), 288);
}

TEST_P(StateOf, GoesOnInTheTokenBackendAndStaysAsItWas) {
  const auto backend = make_token_backend(model);
  const auto step = [&](const Tokens& prompt, const BackendState& state) {
    const BackendRunResult result =
        backend->run_with_cache(ir::Node("next_token"), {prompt}, state, 1);
    EXPECT_TRUE(same_bits(std::get<Tensor>(result.outputs[0]), cold(prompt)));
    EXPECT_EQ(result.compute_steps, 1);
    return result.state.value_or(BackendState());
  };
  const BackendState trunk =
      backend->run_with_cache(ir::Node("next_token"), {TinyModel::prompt(250)}, {}, 250)
          .state.value_or(BackendState());
  BackendState state = trunk;
  for (std::size_t length = 251; length < 260; ++length)
    state = step(TinyModel::prompt(length), state);
  Tokens branch = TinyModel::prompt(251);
  branch.back() = 0;
  step(branch, trunk);
  step(TinyModel::prompt(260), state);
}

TEST(State, OfAMistralDoesNotGrowPastItsWindow) {
  const auto model = model_of("mistral");
  Session session(model);
  session.feed(Tokens(100));
  for (int i = 0; i < 200; ++i) session.feed(Tokens{1});
  const std::size_t before = get_active_memory();
  for (int i = 0; i < 390; ++i) session.feed(Tokens{1});
  EXPECT_EQ(get_active_memory(), before);
}

}  // namespace
}  // namespace anybit::llm
