// What the operating system knows of an address.
#pragma once

#include <cerrno>
#include <cstdint>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace moekern {

// True if `data` is in a range that the process has mapped, but that the host cannot read.
inline bool is_reserved_address(const void *data) {
  const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t page = reinterpret_cast<uintptr_t>(data) / page_bytes * page_bytes;
  unsigned char resident = 0;
  // This call reads its set of signals before it refuses the action, and so changes nothing.
  constexpr int kNoAction = -1;
  return syscall(SYS_mincore, page, 1, &resident) == 0 &&
         syscall(SYS_rt_sigprocmask, kNoAction, page, nullptr, sizeof(uint64_t)) != 0 &&
         errno == EFAULT;
}

} // namespace moekern
