#include "runtime/cache/ledger.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "core/file.hpp"

namespace anybit::cache {

int Ledger::update(int open_flags, FunctionRef<bool(Record&)> change) const {
  const int descriptor = open(file_.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | open_flags, 0600);
  if (descriptor < 0) return errno;
  // A process that was stopped while it had the lock must not stop the others.
  for (int i = 0; i < 100 && flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++i)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  Record record;
  constexpr auto kSize = static_cast<ssize_t>(sizeof(record));
  if (pread(descriptor, &record, sizeof(record), 0) != kSize) record = {};
  errno = ENOSPC;
  const bool failed = change(record) && pwrite(descriptor, &record, sizeof(record), 0) != kSize;
  const int error = failed ? errno : 0;
  flock(descriptor, LOCK_UN);  // A child that was forked meanwhile would keep it.
  close(descriptor);
  return error;
}

std::optional<std::size_t> Ledger::used() const {
  std::optional<std::size_t> bytes;
  update(0, [&](const Record& record) {
    const Clock::rep now = Clock::now().time_since_epoch().count();
    if (record.counted <= now && now < record.expires) bytes = record.bytes;
    return false;
  });
  return bytes;
}

void Ledger::add(std::size_t bytes) const {
  update(0, [&](Record& record) {
    record.bytes += bytes;
    return true;
  });
}

void Ledger::recount(FunctionRef<std::size_t()> count) const {
  // From zero, so that the others go on storing and do not count as well.
  const Clock::duration start = Clock::now().time_since_epoch();
  const int error = update(O_CREAT, [&](Record& record) {
    record = {0, start.count(), (start + std::chrono::seconds(10)).count()};
    return true;
  });
  const std::size_t bytes = count();  // Even so, since on a full disk it may make room.
  if (error != 0) throw_file_error("write", file_, error);
  const Clock::duration end = Clock::now().time_since_epoch();
  update(0, [&](Record& record) {
    if (record.counted != start.count()) return false;  // Another count has begun.
    record.bytes += bytes;
    record.expires = (end + 1000 * (end - start)).count();
    return true;
  });
}

void Ledger::remove() const { unlink(file_.c_str()); }

}  // namespace anybit::cache
