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
  llm::Session session(tiny.load());
  llm::Generation generation(session, Tokens{7, 8, 11});
  EXPECT_EQ(kept, (Tokens{3, generation.next().value_or(-1), generation.next().value_or(-1),
                          generation.next().value_or(-1)}));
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
