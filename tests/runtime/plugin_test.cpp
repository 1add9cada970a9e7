// The parts of anybit/plugin.h that the example plug-in does not use, on tables in this program.
#include "anybit/runtime/plugin_backend.hpp"
#include "testing.hpp"

namespace anybit {
namespace {

using Message = anybit_plugin_message;

anybit_plugin named(const char* name, std::uint32_t capabilities) {
  return {.abi = ANYBIT_PLUGIN_ABI,
          .capabilities = capabilities,
          .size = sizeof(anybit_plugin),
          .name = name,
          .runtime = name};
}

std::shared_ptr<Backend> adopt(const anybit_plugin& table) {
  return make_plugin_backend(table, make_reference_backend());
}

std::uint64_t packed_bytes = 0;
std::vector<std::pair<std::int32_t, std::uint64_t>> requests;

/// `mul` by a constant, which it keeps a copy of. It goes by way of its scratch memory.
anybit_plugin packing_table() {
  anybit_plugin table = named("packing", ANYBIT_PLUGIN_TENSOR);
  table.supports = [](void*, const anybit_plugin_node* node, Message*) -> int {
    return std::string_view(node->op) == "mul";
  };
  table.prepare = [](void*, const anybit_plugin_node* node, anybit_plugin_kernel* kernel,
                     Message* m) -> int {
    const auto* b = static_cast<const float*>(node->inputs[1].buffer);
    if (b == nullptr) return anybit_plugin_say(m, "b varies"), ANYBIT_PLUGIN_INVALID_ARGUMENT;
    kernel->data = new std::vector(b, b + anybit_plugin_elements(&node->inputs[1]));
    kernel->absorbed = 2;
    kernel->scratch_bytes = sizeof(float);
    packed_bytes += 1000;
    return ANYBIT_PLUGIN_OK;
  };
  table.run = [](void*, void* kernel, const anybit_plugin_node* node, Message*) -> int {
    float& scratch = *static_cast<float*>(node->scratch.buffer);
    for (std::size_t i = 0; std::cmp_less(i, node->inputs[1].shape[0]); ++i) {
      scratch = static_cast<std::vector<float>*>(kernel)->at(i);
      static_cast<float*>(node->outputs[0].buffer)[i] =
          scratch * static_cast<float*>(node->inputs[0].buffer)[i];
    }
    return node->inputs[1].buffer == nullptr ? ANYBIT_PLUGIN_OK : ANYBIT_PLUGIN_ERROR;
  };
  table.release_kernel = [](void*, void* kernel) {
    delete static_cast<std::vector<float>*>(kernel);
    packed_bytes -= 1000;
  };
  table.get_memory = [](void*, anybit_plugin_memory* memory) { memory->active = packed_bytes; };
  table.control_memory = [](void*, std::int32_t what, std::uint64_t limit) {
    requests.emplace_back(what, limit);
  };
  return table;
}

TEST(Plugin, PacksConstantsAndTakesPartInTheMemoryApi) {
  Registry registry;
  registry.add(adopt(packing_table()), 0);
  const Tensor x = floats({1, 2});
  const std::size_t before = get_active_memory();
  {
    ir::Graph graph;
    graph.output(
        graph.add(ops::Mul{}, {graph.input("x", x.type()), graph.constant(floats({3, 4}))}));
    const auto plan = std::make_shared<const Plan>(std::move(graph), registry);
    EXPECT_EQ(get_active_memory() - before, 1000);
    EXPECT_THAT(values_of(Executor(plan).run({&x, 1})[0]), ElementsAre(3, 8));
  }
  EXPECT_EQ(get_active_memory(), before);
  EXPECT_THAT([&] { registry.run(ops::Mul{}, std::array{x, x}); },
              fails_with<InvalidArgument>("mul: backend 'packing' failed: b varies"));

  const ScopedLimit cache(set_cache_limit, 5);
  const ScopedLimit wired(set_wired_limit, 6);
  clear_cache();
  reset_peak_memory();
  using testing::Pair;
  EXPECT_THAT(requests,
              testing::IsSupersetOf(
                  {Pair(+ANYBIT_PLUGIN_SET_CACHE_LIMIT, 5), Pair(+ANYBIT_PLUGIN_SET_WIRED_LIMIT, 6),
                   Pair(+ANYBIT_PLUGIN_CLEAR_CACHE, 0), Pair(+ANYBIT_PLUGIN_RESET_PEAK, 0)}));
}

TEST(Plugin, ReadsOnlyThePartOfATableThatItsSizeCovers) {
  anybit_plugin table = packing_table();
  table.allocate = [](void*, std::size_t) -> void* { return nullptr; };
  EXPECT_THAT([&] { adopt(table); }, fails_with<FormatError>("lacks one of allocate"));
  table.size = offsetof(anybit_plugin, tensor_type);
  EXPECT_EQ(adopt(table)->device(), nullptr);
  table.size = offsetof(anybit_plugin, run);
  EXPECT_THAT([&] { adopt(table); }, fails_with<FormatError>("lacks supports or run"));

  struct {
    anybit_plugin known;
    void* from_the_future;
  } longer{packing_table(), nullptr};
  longer.known.size = sizeof(longer);
  EXPECT_EQ(adopt(longer.known)->name(), "packing");
  longer.known.abi = 2;
  EXPECT_THAT([&] { adopt(longer.known); }, fails_with<Unsupported>("ABI 2"));
}

TEST(Plugin, IsAskedAboutWhatAnOpHasGainedOnlyIfItKnowsThat) {
  anybit_plugin table = packing_table();
  table.supports = [](void*, const anybit_plugin_node*, Message*) -> int { return 1; };
  const Tensor x = floats({1, 2}, {1, 2});
  const Tensor keys = Tensor::zeros(DType::f32, {1, 1, 2, 32});
  const auto usual = ops::types_of(one_sequence(x, x, x, keys, keys.reshape({1, 1, 32, 2}), 0));
  const auto latent = ops::types_of(one_sequence(x, x, {}, keys, {}, 0));
  const ir::Node node(ops::PagedAttention{.value_size = 1});
  EXPECT_TRUE(adopt(table)->supports(ir::Node(ops::PagedAttention{}), usual));
  EXPECT_FALSE(adopt(table)->supports(node, latent));
  EXPECT_EQ(adopt(table)->why_not(node, latent), "it does not know paged_attention.value_size");
  const std::array<const char*, 3> known{"another", "paged_attention.value_size", nullptr};
  table.additions = known.data();
  EXPECT_TRUE(adopt(table)->supports(node, latent));
}

/// A state is the running hash after each token. Exported, each hash is there twice.
using Hashes = std::vector<std::uint32_t>;
int live_states = 0;

anybit_plugin hashing_table() {
  anybit_plugin table =
      named("hashing", ANYBIT_PLUGIN_TOKEN | ANYBIT_PLUGIN_CACHE | ANYBIT_PLUGIN_PORTABLE_STATE);
  table.state_key = "one";
  table.run_tokens = [](void*, anybit_plugin_tokens* run, Message*) -> int {
    static std::array<float, 9> logits;
    auto* state =
        run->prefix_state ? new Hashes(*static_cast<const Hashes*>(run->prefix_state)) : new Hashes;
    state->resize(run->count - static_cast<std::size_t>(run->remaining_tokens));
    run->reused_prefix_len = static_cast<std::int32_t>(state->size());
    for (std::size_t i = state->size(); i < run->count; ++i)
      state->push_back((i == 0 ? 1 : state->back()) * 31 +
                       static_cast<std::uint32_t>(run->tokens[i]));
    logits.fill(static_cast<float>(state->back() % 100003));
    run->logits = logits.data();
    run->vocab_size = logits.size();
    run->state = state;
    return ++live_states, ANYBIT_PLUGIN_OK;
  };
  table.release_state = [](void*, void* state) {
    delete static_cast<Hashes*>(state);
    --live_states;
  };
  table.export_state = [](void*, const void* state, void* bytes, std::size_t capacity,
                          std::size_t* size, Message*) -> int {
    const Hashes& hashes = *static_cast<const Hashes*>(state);
    *size = 8 * hashes.size();
    for (std::size_t half = 0; half < 2 && capacity >= *size; ++half)
      std::memcpy(static_cast<char*>(bytes) + half * *size / 2, hashes.data(), *size / 2);
    return ANYBIT_PLUGIN_OK;
  };
  table.import_state = [](void*, const void* bytes, std::size_t size, void** state,
                          std::int32_t* length, Message*) -> int {
    const auto* words = static_cast<const std::uint32_t*>(bytes);
    if (size == 0 || size % 8 != 0 || !std::equal(words, words + size / 8, words + size / 8))
      return ANYBIT_PLUGIN_OK;
    *state = new Hashes(words, words + size / 8);
    *length = static_cast<std::int32_t>(size / 8);
    return ++live_states, ANYBIT_PLUGIN_OK;
  };
  return table;
}

TEST(Plugin, RunsTokensWithStatesThatAreAllReleased) {
  const OpConformance report = check_token_conformance(*adopt(hashing_table()));
  EXPECT_THAT(report.failures, IsEmpty());
  EXPECT_EQ(report.unsupported, 0);
  EXPECT_EQ(live_states, 0);
}

TEST(Plugin, TheKitCatchesABrokenStateContract) {
  const auto failures = [](const anybit_plugin& table) {
    return check_token_conformance(*adopt(table)).failures;
  };
  anybit_plugin table = hashing_table();
  table.run_tokens = [](void* context, anybit_plugin_tokens* run, Message* message) {
    const int status = hashing_table().run_tokens(context, run, message);
    if (run->prefix_state != nullptr) *const_cast<float*>(run->logits) += 1;
    return status;
  };
  EXPECT_THAT(failures(table), testing::Contains(HasSubstr("other logits than a cold run")));

  table = hashing_table();
  table.import_state = [](void*, const void* bytes, std::size_t size, void** state,
                          std::int32_t* length, Message*) -> int {
    const auto* words = static_cast<const std::uint32_t*>(bytes);
    *state = new Hashes(words, words + size / 8);
    *length = static_cast<std::int32_t>(size / 8);
    return ++live_states, ANYBIT_PLUGIN_OK;
  };
  EXPECT_THAT(failures(table), ElementsAre(HasSubstr("flipped bit")));
}

}  // namespace
}  // namespace anybit
