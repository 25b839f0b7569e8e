// Tells a process whether others still use what it offered them under a key.
//
// Each side holds a read lock on a byte of the directory /dev/shm, which processes that share GPU
// memory have in common. Nothing is written there, and the system drops the locks of a dead
// process.
#pragma once

#include <cstdint>
#include <fcntl.h>
#include <unistd.h>

namespace moekern {

class Lease {
public:
  static constexpr int64_t kMostKey = INT64_MAX / 2 - 1;

  explicit Lease(int64_t key) : offered_(2 * key), taken_(2 * key + 1) {}
  // Closing alone would leave the locks to any forked child.
  ~Lease() {
    withdraw();
    control(F_OFD_SETLK, F_UNLCK, taken_);
    close(file_);
  }
  Lease(const Lease &) = delete;
  Lease &operator=(const Lease &) = delete;

  // The owner's. Once it has withdrawn and the lease is not taken, it never will be.
  bool offer() const { return control(F_OFD_SETLK, F_RDLCK, offered_); }
  void withdraw() const { control(F_OFD_SETLK, F_UNLCK, offered_); }
  bool is_taken() const { return control(F_OFD_GETLK, F_WRLCK, taken_); }

  // A user's, until this object ends. False if nothing is on offer.
  bool take() const {
    return control(F_OFD_SETLK, F_RDLCK, taken_) && control(F_OFD_GETLK, F_WRLCK, offered_);
  }

private:
  // Gives whether the byte is locked: by this call, or for F_OFD_GETLK by another Lease.
  bool control(int command, short type, int64_t byte) const {
    struct flock lock = {};
    lock.l_type = type;
    lock.l_start = byte;
    lock.l_len = 1;
    return fcntl(file_, command, &lock) == 0 && lock.l_type != F_UNLCK;
  }

  int file_ = open("/dev/shm", O_RDONLY | O_CLOEXEC);
  int64_t offered_, taken_;
};

} // namespace moekern
