#include "io/checkpoint.hpp"

#include "io/safetensors_bytes.hpp"

#include "testing.hpp"

namespace anybit::io {
namespace {

constexpr const char* kHeader =
    R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
    R"("b":{"dtype":"BOOL","shape":[1],"data_offsets":[8,9]},"__metadata__":{"x":"[["}})";

class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() { folder_.write("config.json", "\xEF\xBB\xBF{\r\n\"n\": 3.0\r\n}\r\n"); }

  static std::string file(const std::string& header = kHeader) {
    return safetensors_bytes(header, std::string("\0\0\x80\x3F\0\0\0\x40\1", 9));
  }
  Checkpoint open(const std::string& bytes) {
    folder_.write("model.safetensors", bytes);
    return Checkpoint(folder_.path());
  }
  Checkpoint open_edited(const std::string& from, const std::string& to) {
    std::string header = kHeader;
    return open(file(header.replace(header.find(from), from.size(), to)));
  }

  TemporaryFolder folder_;
};

TEST_F(CheckpointTest, ReadsTensorsAtAnyAlignment) {
  for (const char* padding : {"", " ", "  ", "   "}) {
    const Checkpoint checkpoint = open(file(std::string(kHeader) + padding));
    EXPECT_THAT(values_of(checkpoint.weights("a", {2})), ElementsAre(1, 2));
    EXPECT_EQ(checkpoint.config()["n"].integer(0, 9), 3);
  }
}

TEST_F(CheckpointTest, NamesATensorThatIsMissingOrWrong) {
  const Checkpoint checkpoint = open(file());
  EXPECT_THAT([&] { checkpoint.tensor("c"); }, fails_with<FormatError>("tensor c is missing"));
  EXPECT_THAT([&] { checkpoint.tensor("b"); }, fails_with<Unsupported>("dtype BOOL"));
  EXPECT_THAT([&] { checkpoint.weights("a", {1, 2}); },
              fails_with<FormatError>("shape [2], but config.json calls for [1, 2]"));
}

TEST_F(CheckpointTest, RefusesAFileCutOffAnywhere) {
  for (std::size_t length = 0; length < file().size(); ++length) {
    EXPECT_THAT([&] { open(file().substr(0, length)); }, fails_with<FormatError>("cut off"))
        << length;
  }
}

TEST_F(CheckpointTest, RefusesAnInconsistentHeader) {
  const std::vector<std::array<std::string, 3>> edits{
      {"[2]", "[3]", "12 bytes apart"},     {"[2]", "[-2]", "a.shape.0 is -2"},
      {"[2]", "[1e15,1e15]", "2^56"},       {"[8,9]", "[7,9]", "overlaps"},
      {"[8,9]", "[9,9]", "leaves a gap"},   {"[8,9]", "[8,8]", "inconsistent"},
      {"[8,9]", "[9,8]", "data_offsets"},   {"[0,8]", "[0]", "two numbers"},
      {"\"F32\"", "5", "must be a string"}, {"{", "[", "not valid JSON"},
      {"[2]", "[1e999]", "too large"},      {"[2]", std::string(100000, '['), "nests deeper"}};
  for (const auto& edit : edits) {
    EXPECT_THAT([&] { open_edited(edit[0], edit[1]); }, fails_with<FormatError>(edit[2]));
  }
  EXPECT_THAT([&] { open("version https://git-lfs"); }, fails_with<FormatError>("git lfs pull"));
}

TEST_F(CheckpointTest, RefusesAHeaderPastTheLimits) {
  EXPECT_THAT([&] { open(safetensors_bytes(std::string(kMaxJsonBytes + 1, ' '), "")); },
              fails_with<FormatError>("over the limit of 33554432"));
  std::string many = "{";
  for (std::size_t i = 0; i <= kMaxTensors; ++i) many += '"' + std::to_string(i) + "\":0,";
  many.back() = '}';
  EXPECT_THAT([&] { open(safetensors_bytes(many, "")); },
              fails_with<FormatError>("200001 tensors are over the limit"));
}

TEST_F(CheckpointTest, ShardsMustBeInTheFolderAndHoldTheirTensors) {
  folder_.write("one.safetensors", file());
  const auto with_index = [&](const std::string& entry) {
    folder_.write("model.safetensors.index.json", R"({"weight_map":{)" + entry + "}}");
    return Checkpoint(folder_.path());
  };
  EXPECT_THAT(values_of(with_index(R"("a":"one.safetensors")").tensor("a")), ElementsAre(1, 2));
  EXPECT_THAT([&] { with_index(R"("z":"one.safetensors")"); },
              fails_with<FormatError>("holds this tensor"));
  EXPECT_THAT([&] { with_index(R"("a":"two.safetensors")"); },
              fails_with<FileError>("two.safetensors"));
  EXPECT_THAT([&] { with_index(R"("a":"../one.safetensors")"); },
              fails_with<FormatError>("same folder"));
}

TEST_F(CheckpointTest, SaysWhatAFolderHoldsInstead) {
  const auto open_folder = [&] { return Checkpoint(folder_.path()); };
  EXPECT_THAT([&] { return Checkpoint(folder_.path() / "no"); },
              fails_with<FileError>("does not exist"));
  EXPECT_THAT(open_folder, fails_with<FileError>("has no model.safetensors"));
  folder_.write("pytorch_model.bin", "");
  EXPECT_THAT(open_folder, fails_with<Unsupported>("pickled"));
  folder_.write("model.GGUF", "");
  EXPECT_THAT(open_folder, fails_with<FileError>("holds GGUF files; name one"));
}

}  // namespace
}  // namespace anybit::io
