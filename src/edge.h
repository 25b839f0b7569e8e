// The edge of the ABI, where exceptions become statuses.
#pragma once

#include "moekern.h"

#define MOEKERN_EXPORT extern "C" [[gnu::visibility("default")]]

namespace moekern {

moekern_status report(moekern_error *error, moekern_status status, const char *message) noexcept;
moekern_status report_current_exception(moekern_error *error) noexcept;

// Runs the body of an entry point.
template <class Body> moekern_status guarded(moekern_error *error, const Body &body) noexcept {
  try {
    body();
    return report(error, MOEKERN_STATUS_OK, "");
  } catch (...) {
    return report_current_exception(error);
  }
}

} // namespace moekern
