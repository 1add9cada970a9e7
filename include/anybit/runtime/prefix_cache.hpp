// What a model has computed for a run of tokens, kept so that a prompt which begins the same way
// need not be computed again.
//
// State is stored in *segments* of consecutive tokens. One is named by all tokens up to and
// including its first step, so a prompt that leaves a stored one in mid-segment just starts a new
// segment there. A shared prefix is thus stored once, and a lookup takes one step per segment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "anybit/core/digest.hpp"
#include "anybit/core/function_ref.hpp"
#include "anybit/core/tensor.hpp"

namespace anybit::cache {
class Tiers;
}

#pragma GCC visibility push(default)
namespace anybit {

struct PrefixCacheOptions {
  /// The budget of each tier. Past it, what was used longest ago goes first.
  std::size_t memory_bytes = std::size_t{256} << 20;
  /// Where the disk tier is; none if empty. Any number of processes can share it.
  std::filesystem::path folder;
  std::size_t disk_bytes = 2'000'000'000;
};

/// `anybit` under XDG_CACHE_HOME, or under ~/.cache. Throws FileError if neither is set.
std::filesystem::path default_cache_folder();

/// Whose state it is.
struct CacheKey {
  /// Of all that changes the state's bits.
  Digest digest;
  std::size_t bytes_per_token;
  /// For people who list the cache.
  std::string label;
  /// Prefixes are stored and matched only in whole steps of so many tokens. It divides 256.
  std::size_t step = 1;
};

/// Safe for threads and across `fork`. A damaged file, a full disk or a lack of memory costs what
/// would have been cached and leaves a note, but is never an error.
class PrefixCache {
 public:
  /// The state of `count` tokens from position `first` on, laid out as its owner likes.
  struct Segment {
    std::size_t first;
    std::size_t count;
    std::span<std::byte> bytes;
  };

  /// All that one key has in one tier.
  struct Entry {
    std::string label;
    bool on_disk = false;
    std::size_t tokens = 0;
    std::size_t bytes = 0;
    /// In seconds since 1970; 0 in memory.
    std::int64_t last_used = 0;
  };

  explicit PrefixCache(const PrefixCacheOptions& options = {});
  ~PrefixCache();

  /// Finds the longest stored prefix of `tokens`. For what lies past the `held` tokens that the
  /// caller has, it calls `take(segment, end)` in order: positions from `end` on are not part of
  /// the match. Gives how many tokens the caller then has.
  std::size_t restore(const CacheKey& key, std::span<const std::int32_t> tokens, std::size_t held,
                      FunctionRef<void(const Segment&, std::size_t end)> take);
  /// Calls `fill(segment)` for the parts of `tokens` that a tier lacks, and stores them.
  void store(const CacheKey& key, std::span<const std::int32_t> tokens,
             FunctionRef<void(const Segment&)> fill);

  /// For a state that belongs to all of `tokens` and has no part for each. It takes
  /// `key.bytes_per_token` in all. The first gives it as u8, or nothing. Not API.
  Tensor find_whole(const CacheKey& key, std::span<const std::int32_t> tokens);
  void store_whole(const CacheKey& key, std::span<const std::int32_t> tokens,
                   FunctionRef<void(std::span<std::byte>)> fill);

  /// These two throw FileError.
  std::vector<Entry> list();
  /// Removes the cache's own files, and no others.
  void clear();

  /// Tries now whether the folder can be written, and leaves a note if not.
  void check_folder();
  /// What has gone wrong since the last call, a line each.
  std::vector<std::string> take_notes();

 private:
  std::unique_ptr<cache::Tiers> tiers_;
};

}  // namespace anybit
#pragma GCC visibility pop
