// Loads a checkpoint, and continues a prompt. The tokenizer is the caller's: ids go in and
// out.
#include <anybit/anybit.hpp>
#include <cstdio>
#include <string>

int main(int argc, char** argv) try {
  using namespace anybit;
  if (argc < 3) {
    std::fprintf(stderr, "usage: %s FOLDER TOKEN_ID...\n", argv[0]);
    return 2;
  }
  Tokens prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  llm::Session session(llm::Model::load(argv[1]));
  llm::GenerateOptions options;
  options.max_tokens = 16;
  llm::Generation generation(session, prompt, options);
  while (const auto token = generation.next()) std::printf("%d\n", *token);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
