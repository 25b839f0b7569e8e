// The CUDA driver, found at run time so that the library loads on a machine without one.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace moekern::cuda {

// Throws a Failure that names `action`.
void check(cudaError_t error, const char *action);

void *find_in_driver(const char *name);

struct Driver {
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name being declared
#define MOEKERN_DRIVER_CALL(name)                                                                  \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_in_driver(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  MOEKERN_DRIVER_CALL(cuCtxEnablePeerAccess);
  MOEKERN_DRIVER_CALL(cuCtxGetCurrent);
  MOEKERN_DRIVER_CALL(cuCtxGetDevice);
  MOEKERN_DRIVER_CALL(cuCtxPopCurrent);
  MOEKERN_DRIVER_CALL(cuCtxPushCurrent);
  MOEKERN_DRIVER_CALL(cuDeviceGet);
  MOEKERN_DRIVER_CALL(cuDeviceGetUuid);
  MOEKERN_DRIVER_CALL(cuDevicePrimaryCtxGetState);
  MOEKERN_DRIVER_CALL(cuDevicePrimaryCtxRelease);
  MOEKERN_DRIVER_CALL(cuDevicePrimaryCtxRetain);
  MOEKERN_DRIVER_CALL(cuGetErrorString);
  MOEKERN_DRIVER_CALL(cuLaunchKernelEx);
  MOEKERN_DRIVER_CALL(cuPointerGetAttribute);
  MOEKERN_DRIVER_CALL(cuTensorMapEncodeTiled);
  MOEKERN_DRIVER_CALL(cuThreadExchangeStreamCaptureMode);
#undef MOEKERN_DRIVER_CALL

  const char *describe(CUresult result) const;
  void check(CUresult result, const char *action) const;
};

} // namespace moekern::cuda
