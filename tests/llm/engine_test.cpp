// The oracle is a plain loop in a session of its own, with the adapter loaded as the only one.
#include <random>
#include <thread>

#include "llm/answers.hpp"

namespace anybit::llm {
namespace {

class Engines : public testing::Test {
 protected:
  Engines() {
    for (const std::string name : {"a", "b"}) {
      NamedTensors tensors;
      const std::int64_t rank = name == "a" ? 4 : 3;
      const auto add = [&](const std::string& module, std::int64_t in, std::int64_t out) {
        tensors.add("base_model.model." + module + ".lora_A.weight", {rank, in});
        tensors.add("base_model.model." + module + ".lora_B.weight", {out, rank});
      };
      add("model.layers.0.self_attn.v_proj", 64, 32);
      add(name == "a" ? "model.layers.1.mlp.down_proj" : "model.layers.0.mlp.down_proj", 192, 64);
      const nlohmann::json config{{"peft_type", "LORA"}, {"r", rank}, {"lora_alpha", 8}};
      folders[name].write("adapter_config.json", config.dump());
      folders[name].write("adapter_model.safetensors", tensors.file());
    }
  }

  std::shared_ptr<const Model> with_adapters(ModelOptions options = {}) {
    for (const auto& [name, folder] : folders) options.adapters[name] = folder.path();
    return tiny.load(options);
  }

  static std::size_t pages(const Model& model, std::size_t count) {
    return count * model.info().slot_bytes(StateKind::pages);
  }

  TinyModel tiny;
  std::map<std::string, TemporaryFolder> folders;
};

Request seeded_request(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](unsigned end) { return static_cast<std::int32_t>(random() % end); };
  Request request{TinyModel::prompt(static_cast<std::size_t>(below(3) == 0 ? below(200) : 0))};
  for (int i = below(40); i >= 0; --i) request.prompt.push_back(7 + below(6));
  request.max_tokens = below(120);
  if (seed <= 8) request.max_tokens = 150;  // They grow together, and so run out of pages.
  if (seed <= 8 || below(2) == 0) request.end_tokens = Tokens{};
  request.sampling = {.temperature = 0.5F * static_cast<float>(below(3)),
                      .top_k = below(2) * std::int64_t{20},
                      .seed = seed,
                      .min_p = 0.02F * static_cast<float>(below(2)),
                      .frequency_penalty = 0.1F * static_cast<float>(below(2))};
  request.logprobs = below(4);
  request.adapter = std::array{"", "a", "b"}.at(static_cast<std::size_t>(below(3)));
  if (below(3) == 0) {
    request.filter = [](std::span<const std::int32_t> answer, std::span<std::uint32_t> allowed) {
      std::ranges::fill(allowed, 0);
      allowed[0] = answer.size() % 2 == 0 ? 0x0180 : 0x1e00;
    };
  }
  return request;
}

TEST_F(Engines, GiveEachRequestInACrowdTheBitsThatItGetsAlone) {
  for (const auto& [precision, kv_bits] :
       {std::pair{Precision::fast, 0}, {Precision::fastest, 8}}) {
    ModelOptions options{Quantization::nf4, precision};
    options.kv_bits = kv_bits;
    const auto model = with_adapters(options);
    std::map<std::string, std::shared_ptr<const Model>> oracles{{"", tiny.load(options)}};
    for (const auto& [name, folder] : folders) {
      options.adapter = folder.path();
      oracles[name] = tiny.load(options);
    }
    std::vector<std::vector<ScoredToken>> expected{{}};
    constexpr unsigned kRequests = 60;
    for (unsigned id = 1; id <= kRequests; ++id)
      expected.push_back(alone(oracles[seeded_request(id).adapter], seeded_request(id)));

    const auto draft = tiny.load({.quantization = Quantization::fp4});
    const std::vector<EngineOptions> settings{
        {.parallel = 16, .speculation = {}},
        {.parallel = 64, .prompt_piece = 7, .speculation = {true, draft, false}},
        {.parallel = 16,
         .memory = pages(*model, 14),
         .cache = std::make_shared<PrefixCache>(),
         .speculation = {true, {}, false}}};
    for (const EngineOptions& setting : settings) {
      Engine engine(model, setting);
      for (unsigned id = 1; id <= kRequests; ++id) engine.submit(seeded_request(id));
      const auto answers = drain(engine, [&](const auto& so_far) {
        for (const auto& [id, answer] : so_far) {
          if (id % 7 == 0 && answer.tokens.size() > 3) engine.cancel(id);
        }
      });
      ASSERT_EQ(answers.size(), kRequests);
      std::int64_t guessed_right = 0;
      for (const auto& [id, answer] : answers) {
        std::vector<ScoredToken> wanted = expected[id];
        if (answer.stats.stop_reason == StopReason::cancelled) wanted.resize(answer.tokens.size());
        EXPECT_TRUE(answer.tokens == wanted) << "request " << id;
        guessed_right += answer.stats.guessed_right;
      }
      EXPECT_EQ(guessed_right > 0, setting.speculation.ngrams);
      EXPECT_EQ(engine.stats().set_aside > 0, setting.memory != 0);
      EXPECT_EQ(engine.stats().held_bytes, 0);
    }
  }
}

TEST(EnginesWithCheckpoints, GiveEachRequestInACrowdTheBitsThatItGetsAlone) {
  const auto request_of = [](RequestId id) {
    Request request = seeded_request(static_cast<unsigned>(id));
    request.adapter.clear();
    return request;
  };
  for (const auto edit : {as_hybrid, as_windowed}) {
    const TinyModel tiny(edit);
    const auto model = tiny.load();
    const auto draft = tiny.load({.quantization = Quantization::fp4});
    const std::vector<EngineOptions> settings{
        {.parallel = 64, .prompt_piece = 7, .speculation = {true, draft, false}},
        {.parallel = 16,
         .memory = 20 * model->info().slot_bytes(StateKind::pages),
         .cache = std::make_shared<PrefixCache>(),
         .speculation = {true, {}, false}}};
    for (const EngineOptions& setting : settings) {
      Engine engine(model, setting);
      for (RequestId id = 1; id <= 16; ++id) engine.submit(request_of(id));
      std::int64_t guessed_right = 0;
      std::int64_t reused = 0;
      for (const auto& [id, answer] : drain(engine)) {
        EXPECT_TRUE(answer.tokens == alone(model, request_of(id))) << "request " << id;
        guessed_right += answer.stats.guessed_right;
        reused += answer.stats.reused_prefix_len;
      }
      EXPECT_GT(guessed_right, 0);
      EXPECT_GT(reused, 0);
      EXPECT_EQ(engine.stats().set_aside > 0, setting.memory != 0);
      EXPECT_EQ(engine.stats().held_bytes, 0);
    }
  }
}

TEST_F(Engines, SharePrefixPagesButNotBetweenAdapters) {
  Engine engine(with_adapters());
  for (const char* adapter : {"a", "a", "b", ""})
    engine.submit({.prompt = TinyModel::prompt(200), .max_tokens = 3, .adapter = adapter});
  std::vector<std::int64_t> reused;
  for (const auto& [id, answer] : drain(engine)) reused.push_back(answer.stats.reused_prefix_len);
  EXPECT_THAT(reused, testing::ElementsAre(0, 192, 0, 0));
}

TEST_F(Engines, DraftForEveryStream) {
  const auto model = tiny.load();
  Engine engine(model, {.speculation = {false, model, false}});  // It is right at any temperature.
  for (std::size_t seed = 1; seed <= 3; ++seed)
    engine.submit({.prompt = TinyModel::prompt(90 * seed),
                   .max_tokens = 41,
                   .sampling = {.temperature = static_cast<float>(seed - 1),
                                .seed = seed,
                                .presence_penalty = 1},
                   .end_tokens = Tokens{}});
  for (const auto& [id, answer] : drain(engine)) {
    EXPECT_GE(answer.stats.guessed_right, 27) << id;
    EXPECT_EQ(answer.stats.guessed_right, answer.stats.guessed) << id;
  }
}

TEST_F(Engines, LendANamedAdapterToASession) {
  const auto model = with_adapters();
  const auto oracle = tiny.load({.adapter = folders["b"].path()});
  Session session(model, "b");
  const Request request{.prompt = TinyModel::prompt(50), .max_tokens = 9, .logprobs = 1};
  Generation generation(session, request.prompt, {.max_tokens = 9, .logprobs = 1});
  std::vector<ScoredToken> tokens;
  while (const auto token = generation.next_scored()) tokens.push_back(*token);
  EXPECT_TRUE(tokens == alone(oracle, request));

  const std::filesystem::path file = tiny.path() / "saved";
  session.save(file);
  EXPECT_EQ(Session::resume(model, file).adapter(), "b");
  EXPECT_TRUE(same_bits(Session::resume(model, file).feed(Tokens{7}),
                        Session::resume(oracle, file).feed(Tokens{7})));
  EXPECT_THAT([&] { Session::resume(tiny.load(), file); },
              fails_with<InvalidArgument>("another adapter"));
  EXPECT_THAT([&] { Session(model, "c"); }, fails_with<InvalidArgument>("no adapter named c"));
}

TEST(EnginesWithScopes, ShareOnlyWholePagesAndOnlyWithinAScope) {
  const auto as_llama = [](nlohmann::json&, NamedTensors&) {};
  for (const auto edit : {+as_llama, &as_hybrid, &as_windowed}) {
    const auto model = TinyModel(edit).load();
    const TemporaryFolder folder;
    const auto cache = std::make_shared<PrefixCache>(PrefixCacheOptions{0, folder.path()});
    Engine engine(model, {.cache = cache});
    const auto run = [&](const Tokens& prompt, const std::optional<std::string>& scope) {
      const Request request{.prompt = prompt,
                            .max_tokens = 50,
                            .end_tokens = Tokens{},
                            .logprobs = 1,
                            .cache_scope = scope};
      const RequestId id = engine.submit(request);
      const Answer answer = drain(engine).at(id);
      EXPECT_TRUE(answer.tokens == alone(model, request));
      return answer;
    };
    Tokens text = TinyModel::prompt(150);
    run(text, std::nullopt);
    EXPECT_EQ(run(text, "b").stats.reused_prefix_len, 0);
    const Answer first = run(text, "a");
    EXPECT_EQ(first.stats.reused_prefix_len, 0);
    EXPECT_EQ(run(text, "a").stats.reused_prefix_len, 128);
    // A guess that is right for some more tokens looks like one that is not.
    for (const std::size_t right : {129U, 140U, 149U}) {
      Tokens guess = text;
      guess[right] = (guess[right] + 1) % 101;
      EXPECT_EQ(run(guess, "a").stats.reused_prefix_len, 128);
    }
    // A chat's next turn, in an engine that has only the disk.
    engine = Engine(model, {.cache = cache});
    for (const ScoredToken& token : first.tokens) text.push_back(token.token);
    text.insert(text.end(), 30, 9);
    EXPECT_EQ(run(text, "a").stats.reused_prefix_len, 192);
  }
}

TEST(EnginesWithFilters, GoOnWithTheOthersWhileAMaskIsNotThere) {
  for (const auto edit : {as_hybrid, as_windowed}) {
    const auto model = TinyModel(edit).load();
    Request slow{.prompt = TinyModel::prompt(70), .max_tokens = 40, .end_tokens = Tokens{}};
    slow.logprobs = 1;
    const Request other = slow;
    bool blocked = true;
    int polls = 0;
    slow.filter = [](std::span<const std::int32_t> answer, std::span<std::uint32_t> allowed) {
      std::ranges::fill(allowed, 0);
      allowed[0] = answer.size() % 2 == 0 ? 0x0180 : 0x1e00;
    };
    slow.filter_poll = [&](std::span<const std::int32_t> answer, double) {
      return answer.size() < 5 ? ++polls % 3 == 0 : !blocked && ++polls % 4 != 0;
    };
    Engine engine(model, {.speculation = {true, {}, false}});
    engine.submit(slow);
    engine.submit(other);
    const auto answers = drain(engine, [&](const std::map<RequestId, Answer>& so_far) {
      if (!blocked || !so_far.contains(2) || so_far.at(2).tokens.size() < 40) return;
      EXPECT_LE(so_far.at(1).tokens.size(), 5);
      blocked = false;
    });
    EXPECT_TRUE(answers.at(1).tokens == alone(model, slow));
    EXPECT_TRUE(answers.at(2).tokens == alone(model, other));
  }
}

TEST_F(Engines, GoOnWithTheTokenThatIsGivenInsteadOfAnEnd) {
  const auto model = tiny.load();
  Request request{.prompt = TinyModel::prompt(9), .max_tokens = 9, .end_tokens = Tokens{2}};
  request.sampling.logit_bias[2] = 100;
  Tokens others{8, 7};
  request.instead_of_end = [&]() -> std::optional<std::int32_t> {
    if (others.empty()) return std::nullopt;
    const std::int32_t token = others.back();
    others.pop_back();
    return token;
  };
  Engine engine(model, {});
  engine.submit(request);
  const Answer answer = drain(engine).at(1);
  EXPECT_TRUE(answer.tokens == (std::vector<ScoredToken>{{7}, {8}}));
  EXPECT_EQ(answer.stats.stop_reason, StopReason::end_token);
}

TEST_F(Engines, KeepTheirCacheOnDisk) {
  const TemporaryFolder folder;
  const auto run = [&] {
    const PrefixCacheOptions on_disk{.folder = folder.path()};
    Engine engine(with_adapters(), {.cache = std::make_shared<PrefixCache>(on_disk)});
    engine.submit(
        {.prompt = TinyModel::prompt(150), .max_tokens = 9, .logprobs = 2, .adapter = "b"});
    return drain(engine).at(1);
  };
  const Answer cold = run();
  const Answer warm = run();
  EXPECT_EQ(warm.stats.reused_prefix_len, 149);
  EXPECT_TRUE(warm.tokens == cold.tokens);
}

TEST_F(Engines, ReadALongPromptWithoutStallingAStream) {
  Engine engine(tiny.load(), {.prompt_piece = 50, .speculation = {}});
  engine.submit({.prompt = {7}, .max_tokens = 99, .end_tokens = Tokens{}});
  engine.step();
  const RequestId slow = engine.submit({.prompt = TinyModel::prompt(600)});
  for (int step = 0; step < 11; ++step) {
    const std::vector<Update> updates = engine.step();
    ASSERT_EQ(updates.size(), 1);
    EXPECT_EQ(updates[0].tokens.size(), 1);
  }
  engine.cancel(slow);
  EXPECT_EQ(engine.step().at(0).stats.stop_reason, StopReason::cancelled);
  EXPECT_EQ(engine.stats().held_bytes, pages(*tiny.load(), 1));
}

TEST_F(Engines, ScoreAPromptAsASessionDoes) {
  const auto model = tiny.load();
  Engine engine(model);
  for (int twice = 0; twice < 2; ++twice)
    engine.submit({.prompt = TinyModel::prompt(300), .max_tokens = 0, .score_prompt = true});
  const auto expected = Session(model).score(TinyModel::prompt(300));
  for (const auto& [id, answer] : drain(engine)) {
    ASSERT_EQ(answer.prompt.size(), expected.size());
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_EQ(answer.prompt[i].logprob, expected[i]);
  }
}

TEST_F(Engines, EndAFailingRequestAndNoOther) {
  const auto model = tiny.load();
  Engine engine(model);
  const Request good{.prompt = {7, 8}, .max_tokens = 9, .logprobs = 1};
  engine.submit({.prompt = {7}, .filter = [](auto, auto) { throw std::runtime_error("no"); }});
  engine.submit({.prompt = {7}, .filter = [](auto, auto mask) { std::ranges::fill(mask, 0); }});
  engine.submit(good);
  const auto answers = drain(engine);
  EXPECT_EQ(answers.at(1).stats.stop_reason, StopReason::error);
  EXPECT_EQ(answers.at(2).stats.stop_reason, StopReason::error);
  EXPECT_TRUE(answers.at(3).tokens == alone(model, good));
}

TEST_F(Engines, RefuseWhatTheyCannotServe) {
  const auto model = tiny.load();
  Engine engine(model, {.memory = pages(*model, 4)});
  EXPECT_THAT([&] { engine.submit({TinyModel::prompt(129)}); },
              fails_with<InvalidArgument>("memory budget limits the context length to 128"));
  EXPECT_THAT([&] { engine.submit({.prompt = {7}, .adapter = "a"}); },
              fails_with<InvalidArgument>("no adapter named a"));
  EXPECT_THAT([&] { Engine(model, {.memory = 5}); }, fails_with<InvalidArgument>("budget"));
  EXPECT_THAT([&] { Engine(model, {.parallel = 65}); }, fails_with<InvalidArgument>("parallel"));
  engine.submit({.prompt = TinyModel::prompt(120), .end_tokens = Tokens{}});
  EXPECT_EQ(drain(engine).at(1).stats.stop_reason, StopReason::context_full);
}

TEST_F(Engines, TakeRequestsFromOtherThreadsDuringAStep) {
  Engine engine(tiny.load());
  constexpr int kRequests = 40;
  const std::jthread client([&] {
    for (int i = 0; i < kRequests; ++i) {
      const RequestId id = engine.submit({.prompt = {7, 8}, .max_tokens = 5});
      if (i % 2 == 0) engine.cancel(id);
    }
  });
  for (int ended = 0; ended < kRequests;) {
    for (const Update& update : engine.step())
      ended += update.stats.stop_reason != StopReason::running ? 1 : 0;
  }
  EXPECT_TRUE(engine.idle());
}

}  // namespace
}  // namespace anybit::llm
