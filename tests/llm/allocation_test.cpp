#include <atomic>
#include <cstdlib>
#include <new>

#include "llm/tiny_model.hpp"

namespace {
std::atomic<std::int64_t> heap_allocations{0};
std::atomic<std::int64_t> heap_frees{0};
/// `failures` allocations in a row fail, from this value of `heap_allocations` on.
std::atomic<std::int64_t> first_failure{0};
std::atomic<std::int64_t> failures{0};
}  // namespace

// Replaces the allocator of the whole test program, to count and to fail.
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  const std::int64_t since = heap_allocations++ - first_failure;
  void* memory =
      since >= 0 && since < failures ? nullptr : std::malloc(std::max<std::size_t>(size, 1));
  if (memory == nullptr) ++heap_frees;
  return memory;
}
void* operator new(std::size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept {
  if (memory != nullptr) ++heap_frees;
  std::free(memory);
}
void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }

namespace anybit::llm {
namespace {

TEST(Allocation, APlannedModelRunsWithoutAny) {
  if (cpu_targets()[0] == "none") GTEST_SKIP() << "the reference kernels allocate";
  const Registry registry = only_cpu({});
  Session session(TinyModel().load({.registry = &registry}));
  const Tokens prompt = TinyModel::prompt(300);
  session.feed(prompt);  // Starts the threads and grows the KV cache.
  session.rewind(0);

  const std::int64_t before = heap_allocations;
  for (const std::size_t count : {270U, 1U, 1U, 9U}) session.feed(std::span(prompt).first(count));
  EXPECT_EQ(heap_allocations, before);
  EXPECT_GT(before, 0);
}

/// Blocks of the heap, bytes of tensors, and bytes of files.
std::tuple<std::int64_t, std::size_t, std::size_t> held() {
  clear_cache();
  return {heap_allocations - heap_frees, get_active_memory(), get_mapped_memory()};
}

/// A checksum of the tokens, so that the result holds no memory.
std::int64_t generate(Session& session, std::int64_t count) {
  Generation generation(session, TinyModel::prompt(3),
                        {.max_tokens = count, .end_tokens = Tokens()});
  std::int64_t sum = 0;
  while (const auto token = generation.next()) sum = (sum * 101 + *token) % 1'000'003;
  return sum;
}

using FailingAllocations = testing::TestWithParam<std::int64_t>;
INSTANTIATE_TEST_SUITE_P(InARow, FailingAllocations, testing::Values(1, 1'000'000));

TEST_P(FailingAllocations, AnywhereInLoadOrGenerateAreAnErrorAndLeakNothing) {
  const TinyModel tiny;
  const Registry registry = only_cpu({});
  const auto work = [&] {
    Session session(tiny.load({.registry = &registry}));
    return generate(session, 3);
  };
  const std::int64_t expected = work();
  const auto before = held();
  std::int64_t errors = 0;
  for (std::int64_t nth = 0;; ++nth) {
    first_failure = heap_allocations + nth;
    failures = GetParam();
    std::optional<std::int64_t> result;
    try {
      result = work();
    } catch (const std::bad_alloc&) {
      ++errors;
    }
    failures = 0;
    const bool reached = first_failure < heap_allocations;
    // Some allocations are optional, such as a place in the cache of freed buffers.
    ASSERT_EQ(result.value_or(expected), expected) << "allocation " << nth;
    const auto after = held();
    ASSERT_EQ(after, before) << "allocation " << nth;
    if (!reached) break;
  }
  EXPECT_GT(errors, 1000);
}

TEST(Allocation, MemoryStaysFlatOverManyLoadsAndTokens) {
  const TinyModel tiny;
  const auto load_and_unload = [&] {
    Session session(tiny.load());
    generate(session, 2);
  };
  load_and_unload();
  const auto unloaded = held();
  for (int cycle = 0; cycle < 200; ++cycle) load_and_unload();
  EXPECT_EQ(held(), unloaded);

  Session session(tiny.load());
  const std::int64_t text = generate(session, 500);
  const auto loaded = held();
  for (int tokens = 0; tokens < 10'000; tokens += 500) ASSERT_EQ(generate(session, 500), text);
  EXPECT_EQ(held(), loaded);
}

}  // namespace
}  // namespace anybit::llm
