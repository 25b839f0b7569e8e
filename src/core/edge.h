// The edge of the ABI, where exceptions become statuses.
#pragma once

#include "moekern.h"

#include <exception>
#include <pthread.h>

#define MOEKERN_EXPORT extern "C" [[gnu::visibility("default")]]

namespace moekern {

moekern_status report(moekern_error *error, moekern_status status, const char *message) noexcept;
moekern_status report_current_exception(moekern_error *error) noexcept;

// In a handler: whether it caught the unwinding of pthread_exit, which is no C++ exception. Python,
// for one, ends a daemon thread that way when it enters a callback at exit.
inline bool thread_is_ending() noexcept { return !std::current_exception(); }

// No call is a cancellation point: pthread_cancel takes effect at the host's next one.
class DeferredCancellation {
public:
  DeferredCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &found_); }
  ~DeferredCancellation() { pthread_setcancelstate(found_, &found_); }
  DeferredCancellation(const DeferredCancellation &) = delete;
  DeferredCancellation &operator=(const DeferredCancellation &) = delete;

private:
  int found_ = 0;
};

// Runs the body of an entry point.
template <class Body> moekern_status guarded(moekern_error *error, const Body &body) {
  const DeferredCancellation deferred;
  try {
    body();
    return report(error, MOEKERN_STATUS_OK, "");
  } catch (...) {
    if (thread_is_ending()) {
      throw;
    }
    return report_current_exception(error);
  }
}

} // namespace moekern
