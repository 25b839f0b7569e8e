#include "kernels/cuda/exchange/nccl_library.h"

#include "kernels/failure.h"

#include <dlfcn.h>

namespace moekern::cuda::nccl {
namespace {

void *found(void *address) {
  if (address == nullptr) {
    const char *reason = dlerror();
    throw Failure(MOEKERN_STATUS_UNAVAILABLE,
                  std::string("NCCL is unavailable (it needs libnccl.so.2, 2.14 or later): ") +
                      (reason != nullptr ? reason : "a function is missing"));
  }
  return address;
}

} // namespace

// A copy that the process has loaded comes first, so a caller's communicator meets its own library.
void *find(const char *name) {
  static void *const library = found(dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL));
  return found(dlsym(library, name));
}

void Library::check(int result, moekern_status status, const char *action) const {
  if (result != kSuccess) {
    throw Failure(status, std::string(action) + " failed: " + ncclGetErrorString(result) + "; " +
                              ncclGetLastError(nullptr));
  }
}

} // namespace moekern::cuda::nccl
