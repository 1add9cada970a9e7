// A folder with a file for each segment. There is no index: a file's name says what it is, it
// appears by a rename, and its modification time says when it was last used. Beside the folder, a
// ledger has the sum of their sizes.
#include <fcntl.h>
#include <sys/stat.h>

#include <chrono>
#include <map>

#include "core/text.hpp"
#include "runtime/cache/ledger.hpp"
#include "runtime/cache/segment_file.hpp"

namespace anybit {
namespace cache {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::system_clock;

/// Listing fewer files takes no longer than writing one.
constexpr std::size_t kManyFiles = 32;

class DiskTier final : public Tier {
 public:
  DiskTier(const fs::path& folder, std::size_t budget)
      : folder_(folder / "prefixes-v1"), ledger_(folder / "prefixes-v1.used"), budget_(budget) {}

  std::size_t budget() const override { return budget_; }
  std::size_t cost(const CacheKey& key, std::size_t tokens) const override {
    return SegmentFile::size_for(key, tokens);
  }

  std::optional<Stored> find(const CacheKey& key, const Digest& id) override {
    const fs::path path = path_of(id);
    std::error_code ignored;
    if (!fs::exists(path, ignored)) return std::nullopt;
    const SegmentFile file(path);
    // A model's layers may have changed their kind of state, with the same bits.
    if (file.key().digest == key.digest && file.key().bytes_per_token != key.bytes_per_token)
      return std::nullopt;
    const auto check = [key, id, path, tokens = file.tokens()](const SegmentFile& opened) {
      if (opened.id() != id || opened.key().digest != key.digest || opened.tokens() != tokens ||
          opened.key().bytes_per_token != key.bytes_per_token) {
        throw FormatError(concat(path.string(), ": it holds another prefix"));
      }
    };
    check(file);
    // Opened anew, since a long chain has more files than a process may have open.
    return Stored{id, file.tokens(), [=] {
                    const SegmentFile again(path);
                    check(again);
                    return again.read_state();
                  }};
  }

  void put(const CacheKey& key, const Digest& id, std::span<const std::int32_t> tokens,
           const Tensor& state) override {
    make_private_folder(folder_);
    SegmentFile::write(path_of(id), key, id, tokens, state);
    ledger_.add(cost(key, tokens.size()));
  }

  void remove(const Digest& id) noexcept override {
    std::error_code ignored;
    fs::remove(path_of(id), ignored);
  }

  void touch(std::span<const Digest> chain) override {
    auto time =
        std::chrono::duration_cast<std::chrono::microseconds>(Clock::now().time_since_epoch())
            .count();
    for (const Digest& id : chain) {
      const timespec stamp{time / 1'000'000, time % 1'000'000 * 1000};
      const std::array times{stamp, stamp};
      utimensat(AT_FDCWD, path_of(id).c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
      --time;
    }
    in_use_ = chain.size();
  }

  void trim(std::size_t room) override {
    if (const auto used = ledger_.used(); used && *used + room <= budget_) return;
    make_private_folder(folder_);
    ledger_.recount([&] { return remove_oldest(room); });
  }

  void check_writable() override {
    make_private_folder(folder_);
    NewFile(path_of({}), NewFile::Access::owner_only).append(bytes_of(budget_));
  }

  std::vector<PrefixCache::Entry> list() override {
    std::map<Digest, std::size_t> places;
    std::vector<PrefixCache::Entry> entries;
    for (const Found& found : files()) {
      CacheKey key{{}, 0, "(damaged or unfinished)"};
      std::size_t tokens = 0;
      try {
        if (!found.partial) {
          const SegmentFile file(found.path);
          key = file.key();
          tokens = file.tokens().size();
        }
      } catch (const Error&) {
        tokens = 0;
      }
      const auto [place, is_new] = places.try_emplace(key.digest, entries.size());
      const auto age = std::chrono::duration_cast<Clock::duration>(
          fs::file_time_type::clock::now() - found.time);
      if (is_new) entries.push_back({key.label, true, 0, 0, Clock::to_time_t(Clock::now() - age)});
      entries[place->second].tokens += tokens;
      entries[place->second].bytes += found.bytes;
    }
    return entries;
  }

  void clear() override {
    for (const Found& file : files()) {
      std::error_code error;
      fs::remove(file.path, error);
      if (error) throw_file_error("remove", file.path, error.value());
    }
    ledger_.remove();
  }

 private:
  struct Found {
    fs::path path;
    bool partial;
    std::size_t bytes;
    fs::file_time_type time;
  };

  /// Until `room` bytes are free. Gives the bytes that remain.
  std::size_t remove_oldest(std::size_t room) const {
    const auto abandoned = fs::file_time_type::clock::now() - std::chrono::minutes(10);
    std::error_code ignored;
    std::vector<Found> found = files();
    for (const Found& file : found) {
      if (file.partial && file.time < abandoned) fs::remove(file.path, ignored);
    }
    std::erase_if(found, [](const Found& file) { return file.partial; });
    std::size_t kept = 0;
    std::size_t used = 0;
    while (kept < found.size() && used + found[kept].bytes + room <= budget_)
      used += found[kept++].bytes;
    // An eighth more go, or a full folder would be listed again for each new file.
    if (kept < found.size() && kept >= kManyFiles) {
      for (const std::size_t least = std::max(kept / 8 * 7, in_use_); kept > least;)
        used -= found[--kept].bytes;
    }
    for (const Found& file : std::span(found).subspan(kept)) fs::remove(file.path, ignored);
    return used;
  }

  fs::path path_of(const Digest& id) const { return folder_ / (id.hex() + ".kv"); }

  /// The cache's own, the most recently used first.
  std::vector<Found> files() const {
    std::vector<Found> found;
    std::error_code error;
    for (fs::directory_iterator entry(folder_, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename().string();
      if (name.find_first_not_of("0123456789abcdef") != 32) continue;
      const bool partial = name.substr(32).starts_with(".kv.partial-");
      if (!partial && name.substr(32) != ".kv") continue;
      std::error_code gone;  // Another process may remove it meanwhile.
      const auto bytes = entry->file_size(gone);
      const auto time = gone ? fs::file_time_type() : entry->last_write_time(gone);
      if (!gone) found.push_back({entry->path(), partial, bytes, time});
    }
    if (error && error != std::errc::no_such_file_or_directory)
      throw_file_error("read", folder_, error.value());
    std::sort(found.begin(), found.end(),
              [](const Found& a, const Found& b) { return a.time > b.time; });
    return found;
  }

  fs::path folder_;
  Ledger ledger_;
  std::size_t budget_;
  /// So many of the latest files are the chain that is being extended.
  std::size_t in_use_ = 0;
};

}  // namespace

std::unique_ptr<Tier> make_disk_tier(const fs::path& folder, std::size_t budget) {
  return std::make_unique<DiskTier>(folder, budget);
}

}  // namespace cache

std::filesystem::path default_cache_folder() {
  // XDG says to ignore a path that is not absolute.
  const std::filesystem::path given = environment("XDG_CACHE_HOME").value_or("");
  if (given.is_absolute()) return given / "anybit";
  if (const auto home = environment("HOME")) return std::filesystem::path(*home) / ".cache/anybit";
  throw FileError("there is no folder for the cache: neither XDG_CACHE_HOME nor HOME is set");
}

}  // namespace anybit
