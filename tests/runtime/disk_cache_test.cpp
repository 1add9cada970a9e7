// A folder with many entries, as a long job leaves it.
#ifdef __linux__
#include <sys/inotify.h>
#endif
#include <unistd.h>

#include "testing.hpp"

namespace anybit {
namespace {

void store_entry(PrefixCache& cache, std::int32_t number) {
  cache.store({Digest::of("key"), 40, "label"}, std::array{number},
              [](const PrefixCache::Segment& to) { std::ranges::fill(to.bytes, std::byte{1}); });
}
constexpr std::size_t kEntryBytes = 256 + 4 + 40;

TEST(DiskCache, SeveralUsersKeepItWithinItsBudgetAndDropTheOldest) {
  const TemporaryFolder folder;
  const PrefixCacheOptions options{0, folder.path(), 400 * kEntryBytes};
  std::array caches{PrefixCache(options), PrefixCache(options), PrefixCache(options)};
  for (std::int32_t i = 0; i < 1500; ++i) {
    store_entry(caches[static_cast<std::size_t>(i % 3)], i);
    if (i % 97 == 0) {
      EXPECT_LE(caches[0].list().at(0).bytes, options.disk_bytes);
    }
  }
  EXPECT_GE(caches[0].list().at(0).tokens, 340);
  const auto has = [&](std::int32_t number) {
    return caches[1].restore({Digest::of("key"), 40, "label"}, std::array{number}, 0,
                             [](const PrefixCache::Segment&, std::size_t) {}) == 1;
  };
  EXPECT_FALSE(has(1050));
  EXPECT_TRUE(has(1200));
}

#ifdef __linux__
TEST(DiskCache, IsSeldomListedWhetherItIsFullOrNot) {
  for (const std::size_t entries : {1000U, 1'000'000U}) {
    const TemporaryFolder folder;
    const PrefixCacheOptions options{0, folder.path(), entries * kEntryBytes};
    PrefixCache cache(options);
    for (std::int32_t i = 0; i < 1000; ++i) store_entry(cache, i);
    const int watch = inotify_init1(IN_NONBLOCK);
    ASSERT_GE(inotify_add_watch(watch, (folder.path() / "prefixes-v1").c_str(), IN_OPEN), 0);
    int listings = 0;
    for (std::int32_t i = 1000; i < 2000; ++i) {
      PrefixCache fresh(options);  // As each `anybit run` is.
      store_entry(fresh, i);
      // Only the folder itself has no name in an event.
      alignas(inotify_event) std::array<char, 4096> events{};
      const ssize_t size = read(watch, events.data(), events.size());
      for (ssize_t at = 0; at < size;) {
        const auto* event = reinterpret_cast<const inotify_event*>(events.data() + at);
        listings += event->len == 0 ? 1 : 0;
        at += static_cast<ssize_t>(sizeof(inotify_event) + event->len);
      }
    }
    close(watch);
    EXPECT_LT(listings, 30);
  }
}
#endif

}  // namespace
}  // namespace anybit
