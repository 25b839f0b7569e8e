#include "kernels/cuda/runtime/driver.h"

#include "kernels/failure.h"

namespace moekern::cuda {
namespace {

[[noreturn]] void fail(bool out_of_memory, const char *action, const char *reason) {
  throw Failure(out_of_memory ? MOEKERN_STATUS_OUT_OF_MEMORY : MOEKERN_STATUS_DEVICE_ERROR,
                std::string(action) + " failed: " + reason);
}

} // namespace

void check(cudaError_t error, const char *action) {
  if (error != cudaSuccess) {
    fail(error == cudaErrorMemoryAllocation, action, cudaGetErrorString(error));
  }
}

const char *Driver::describe(CUresult result) const {
  const char *reason = nullptr;
  cuGetErrorString(result, &reason);
  return reason != nullptr ? reason : "unknown error";
}

void Driver::check(CUresult result, const char *action) const {
  if (result != CUDA_SUCCESS) {
    fail(result == CUDA_ERROR_OUT_OF_MEMORY, action, describe(result));
  }
}

void *find_in_driver(const char *name) {
  constexpr unsigned kApiVersion = 12000;
  void *address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault, nullptr),
        name);
  if (address == nullptr) {
    throw Failure(MOEKERN_STATUS_UNAVAILABLE, std::string("the CUDA driver lacks ") + name);
  }
  return address;
}

} // namespace moekern::cuda
