// Stands between the process and ASan's allocator, to count and to deny. Starting a thread counts
// as an allocation.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sanitized {

// The allocations to deny, counted from 0. So is one that is large, or a thread past the first few.
struct Shortage {
  size_t first = SIZE_MAX;
  size_t last = SIZE_MAX;
};

struct Denials {
  bool planned = false;   // the shortage was reached
  bool excessive = false; // too much was asked for
};

// These concern the calling thread.
void begin_shortage(Shortage shortage);
Denials end_shortage();

// Since the process began.
long denied_threads();

// Those of operator new, in all threads. Unlike the leak checker, this also sees what a table of
// the library still points to.
long live_blocks();

} // namespace sanitized
