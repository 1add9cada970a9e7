#include <thread>

#include "anybit.h"
#include "llm/tiny_model.hpp"

extern "C" {
const char* check_tensors_and_errors();
const char* check_memory();
const char* check_blockwise_formats();
const char* check_int8();
const char* check_scatter_and_plugins();
const char* check_model(const char* folder, const char* file, std::int32_t* kept);
const char* check_engine(const char* folder, std::int32_t* kept);
}

#include "testing.hpp"

namespace anybit {
namespace {

TEST(CApi, WorksFromCAndFreesEverything) {
  for (const auto check : {check_tensors_and_errors, check_memory, check_blockwise_formats,
                           check_int8, check_scatter_and_plugins}) {
    EXPECT_STREQ(check(), nullptr) << anybit_last_error();
    EXPECT_EQ(get_active_memory(), 0);
  }
}

TEST(CApi, GeneratesWhatCppDoes) {
  const llm::TinyModel tiny;
  Tokens kept(4);
  EXPECT_STREQ(check_model(tiny.path().c_str(), (tiny.path() / "session").c_str(), kept.data()),
               nullptr)
      << anybit_last_error();
  llm::Session session(tiny.load({llm::Quantization::nf4}));
  llm::Generation generation(session, Tokens{7, 8, 11});
  EXPECT_EQ(kept, (Tokens{3, generation.next().value_or(-1), generation.next().value_or(-1),
                          generation.next().value_or(-1)}));
}

TEST(CApi, RunsAnEngine) {
  const llm::TinyModel tiny;
  Tokens kept(5);
  EXPECT_STREQ(check_engine(tiny.path().c_str(), kept.data()), nullptr) << anybit_last_error();
  llm::Session session(tiny.load());
  Tokens expected{3};
  for (Tokens next{7, 8, 11}; expected.size() < 4; next = {expected.back()}) {
    std::vector<float> logits = values_of(session.feed(next));
    for (std::size_t even = 0; even < logits.size(); even += 2) logits[even] = -1e9F;
    expected.push_back(
        static_cast<std::int32_t>(std::ranges::max_element(logits) - logits.begin()));
  }
  expected.push_back(ANYBIT_STOP_CANCELLED);
  EXPECT_EQ(kept, expected);
}

TEST(CApi, EachThreadHasItsOwnLastError) {
  anybit_set_num_threads(-1);
  std::thread([] {
    EXPECT_STREQ(anybit_last_error(), "");
    anybit_get_active_memory(nullptr);
    EXPECT_STREQ(anybit_last_error(), "res is NULL");
  }).join();
  EXPECT_THAT(anybit_last_error(), HasSubstr("threads is -1"));
}

}  // namespace
}  // namespace anybit
