#include <sys/mman.h>
#include <sys/resource.h>

#include "core/mapped_file.hpp"
#include "core/wired.hpp"

#include "testing.hpp"

namespace anybit {
namespace {

constexpr std::size_t kMiB = 1 << 20;

Tensor mebibytes(std::int64_t count) { return Tensor::zeros(DType::u8, {count << 20}); }

#ifdef __linux__
/// What the kernel says, so that the API is not its own witness.
std::size_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == field && status >> word) return std::stoul(word) * 1024;
  }
  throw std::runtime_error("no " + field);
}

/// Of one range, since an emulator's own memory counts as the process's.
std::size_t resident_bytes(std::byte* start, std::size_t size) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::size_t bytes = 0;
  for (std::size_t offset = 0; offset < size; offset += page) {
    unsigned char state = 0;
    if (mincore(start + offset, page, &state) == 0 && (state & 1) != 0) bytes += page;
  }
  return bytes;
}
#endif

class Memory : public testing::Test {
 protected:
  void SetUp() override {
    clear_cache();
    reset_peak_memory();
    ASSERT_EQ(get_active_memory(), 0);
  }
};

TEST_F(Memory, CountsActiveAndPeak) {
  const Tensor kept = mebibytes(1);
  mebibytes(3);
  EXPECT_EQ(get_active_memory(), kMiB);
  EXPECT_EQ(get_peak_memory(), 4 * kMiB);
  reset_peak_memory();
  EXPECT_EQ(get_peak_memory(), kMiB);
}

TEST_F(Memory, ReusesFreedBuffersUntilTheCacheIsCleared) {
  std::byte* first = mebibytes(32).raw();
  EXPECT_EQ(get_cache_memory(), 32 * kMiB);
  EXPECT_EQ(mebibytes(32).raw(), first);
#ifdef __linux__
  EXPECT_EQ(resident_bytes(first, 32 * kMiB), 32 * kMiB);
  clear_cache();
  EXPECT_EQ(resident_bytes(first, 32 * kMiB), 0);
#endif
  clear_cache();
  EXPECT_EQ(get_cache_memory(), 0);
}

TEST_F(Memory, CacheStaysWithinItsLimit) {
  const ScopedLimit limit(set_cache_limit, 3 * kMiB);
  std::vector<Tensor>{mebibytes(1), mebibytes(1), mebibytes(1), mebibytes(1), mebibytes(4)}.clear();
  EXPECT_EQ(get_cache_memory(), 3 * kMiB);
  EXPECT_EQ(set_cache_limit(0), 3 * kMiB);
  EXPECT_EQ(get_cache_memory(), 0);
}

TEST_F(Memory, PastTheLimitDropsTheCacheThenFailsAndStaysUsable) {
  const ScopedLimit limit(set_memory_limit, 8 * kMiB);
  EXPECT_EQ(get_memory_limit(), 8 * kMiB);
  mebibytes(3);
  const Tensor kept = mebibytes(6);
  EXPECT_EQ(get_cache_memory(), 0);
  EXPECT_THAT([] { mebibytes(3); }, fails_with<OutOfMemory>("memory limit of 8388608"));
  EXPECT_EQ(get_active_memory(), 6 * kMiB);
  EXPECT_THAT(values_of(relu(floats({-1, 2}))), ElementsAre(0, 2));
  EXPECT_EQ(set_memory_limit(kMiB), 8 * kMiB);
  EXPECT_THAT([] { floats({1}); }, fails_with<OutOfMemory>("memory limit"));
}

TEST_F(Memory, ARefusalOfTheSystemIsAnErrorToo) {
  const ScopedLimit limit(set_memory_limit, SIZE_MAX);
  EXPECT_THAT([] { Tensor::empty(DType::i64, {1LL << 55}); }, fails_with<OutOfMemory>("refused"));
  EXPECT_EQ(get_active_memory(), 0);
}

TEST_F(Memory, WiredLimitLocksWeightsAndNothingElse) {
  constexpr std::size_t kUnit = 64 << 10;
  rlimit allowed{};
  getrlimit(RLIMIT_MEMLOCK, &allowed);
  if (allowed.rlim_cur < 3 * kUnit) GTEST_SKIP() << "RLIMIT_MEMLOCK allows no locking";
  const Tensor activations = mebibytes(1);
  Tensor early = as_weights(Tensor::zeros(DType::u8, {2 * kUnit}));
  const ScopedLimit limit(set_wired_limit, 3 * kUnit);
  EXPECT_EQ(get_wired_memory(), 2 * kUnit);
  Tensor late = as_weights(mebibytes(1));
  EXPECT_EQ(get_wired_memory(), 3 * kUnit);
  early = {};
  EXPECT_EQ(get_wired_memory(), 3 * kUnit);
  EXPECT_EQ(set_wired_limit(kUnit), 3 * kUnit);
#if defined(__linux__) && !defined(ANYBIT_SANITIZED)  // Sanitizers turn mlock off.
  EXPECT_EQ(status_bytes("VmLck:"), kUnit);
#endif
  late = {};
  EXPECT_EQ(get_wired_memory(), 0);
#ifdef __linux__
  EXPECT_EQ(status_bytes("VmLck:"), 0);
#endif
}

TEST_F(Memory, MappedFilesAreCountedApart) {
  const TemporaryFolder folder;
  const ScopedLimit limit(set_memory_limit, 0);
  Tensor view = std::make_shared<MappedFile>(folder.write("data", std::string(kMiB, 'x')))
                    ->tensor(8, {DType::u8, {3}});
  EXPECT_THAT(view.to_vector<std::uint8_t>(), Each('x'));
  EXPECT_FALSE(view.writable());
  EXPECT_EQ(get_mapped_memory(), kMiB);
  EXPECT_EQ(get_active_memory(), 0);
  view = {};
  EXPECT_EQ(get_mapped_memory(), 0);
}

}  // namespace
}  // namespace anybit
