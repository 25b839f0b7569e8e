#include "src/core/edge.h"

#include "kernels/failure.h"

#include <new>
#include <string_view>
#include <system_error>

namespace moekern {

moekern_status report(moekern_error *error, moekern_status status, const char *message) noexcept {
  if (error != nullptr) {
    const size_t length = std::string_view(message).copy(error->message, sizeof error->message - 1);
    error->message[length] = '\0';
    error->status = status;
  }
  return status;
}

moekern_status report_current_exception(moekern_error *error) noexcept {
  try {
    throw;
  } catch (const Failure &failure) {
    return report(error, failure.status(), failure.what());
  } catch (const moekern_error &failure) {
    return report(error, failure.status, failure.message);
  } catch (const std::bad_alloc &) {
    return report(error, MOEKERN_STATUS_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::system_error &failure) {
    if (failure.code() == std::errc::resource_unavailable_try_again) {
      return report(error, MOEKERN_STATUS_OUT_OF_MEMORY, "the system has no room for more threads");
    }
    return report(error, MOEKERN_STATUS_INTERNAL, failure.what());
  } catch (const std::exception &failure) {
    return report(error, MOEKERN_STATUS_INTERNAL, failure.what());
  } catch (...) {
    return report(error, MOEKERN_STATUS_INTERNAL, "an exception of unknown type");
  }
}

} // namespace moekern

MOEKERN_EXPORT int moekern_version(void) { return MOEKERN_VERSION; }

MOEKERN_EXPORT const char *moekern_status_name(moekern_status status) {
  switch (status) {
  case MOEKERN_STATUS_OK:
    return "ok";
  case MOEKERN_STATUS_INVALID_ARGUMENT:
    return "invalid argument";
  case MOEKERN_STATUS_INVALID_HANDLE:
    return "invalid handle";
  case MOEKERN_STATUS_UNSUPPORTED:
    return "unsupported";
  case MOEKERN_STATUS_UNAVAILABLE:
    return "unavailable";
  case MOEKERN_STATUS_OUT_OF_MEMORY:
    return "out of memory";
  case MOEKERN_STATUS_DEVICE_ERROR:
    return "device error";
  case MOEKERN_STATUS_INTERNAL:
    return "internal error";
  case MOEKERN_STATUS_CAPACITY_EXCEEDED:
    return "capacity exceeded";
  case MOEKERN_STATUS_PEER_FAILED:
    return "peer failed";
  default:
    return "unknown status";
  }
}
