#include "core/mapped_file.hpp"

#include <fstream>
#include <thread>

#include "testing.hpp"

namespace anybit {
namespace {

class Mapped : public testing::Test {
 protected:
  Mapped() {
    folder.write("file", std::string(100'000, 'a'));
    file = std::make_shared<MappedFile>(path);
  }

  /// In place, and without moving the time of its last modification.
  void write_at(std::streamoff offset, char letter) const {
    const auto time = std::filesystem::last_write_time(path);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // A file's clock is coarse.
    std::fstream(path, std::ios::in | std::ios::out).seekp(offset).put(letter);
    std::filesystem::last_write_time(path, time);
  }

  TemporaryFolder folder;
  std::filesystem::path path = folder.path() / "file";
  std::shared_ptr<MappedFile> file;
};

TEST_F(Mapped, AFileThatIsCutShortGivesAnErrorAndNoSignal) {
  std::filesystem::resize_file(path, 10);
  EXPECT_EQ(file->bytes()[90'000], std::byte{0});
  std::filesystem::resize_file(path, 100'000);
  EXPECT_THAT([&] { file->check_unchanged(); }, fails_with<FileError>("cut short"));
}

TEST_F(Mapped, OnlyOtherContentsCountOnceThereIsADigest) {
  file->digest(0, 50'000);
  write_at(10, 'a');
  write_at(60'000, 'b');
  std::filesystem::last_write_time(path,
                                   std::filesystem::last_write_time(path) - std::chrono::hours(1));
  std::filesystem::rename(path, folder.path() / "other");
  folder.write("file", "new");
  file->check_unchanged();
  path = folder.path() / "other";
  write_at(10, 'b');
  EXPECT_THAT([&] { file->check_unchanged(); }, fails_with<FileError>("overwritten"));
}

}  // namespace
}  // namespace anybit
