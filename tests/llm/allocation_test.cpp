#include <atomic>
#include <cstdlib>
#include <new>

#include "llm/tiny_model.hpp"

namespace {
std::atomic<std::size_t> heap_allocations{0};
}

// Replaces the allocator of the whole test program, to count.
void* operator new(std::size_t size) {
  ++heap_allocations;
  if (void* memory = std::malloc(std::max<std::size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace anybit::llm {
namespace {

TEST(Allocation, APlannedModelRunsWithoutAny) {
  const Registry registry = only_cpu({});
  Session session(TinyModel().load({.registry = &registry}));
  const Tokens prompt = TinyModel::prompt(300);
  session.feed(prompt);  // Starts the threads and grows the KV cache.
  session.rewind(0);

  const std::size_t before = heap_allocations;
  for (const std::size_t count : {270U, 1U, 1U, 9U}) session.feed(std::span(prompt).first(count));
  EXPECT_EQ(heap_allocations, before);
  EXPECT_GT(before, 0);
}

}  // namespace
}  // namespace anybit::llm
