// The part of NCCL's C interface that we call, found at run time. It is the same from 2.14 on.
#pragma once

#include "moekern.h"

#include <array>
#include <cstddef>
#include <cuda.h>

namespace moekern::cuda::nccl {

// Values of ncclResult_t.
constexpr int kSuccess = 0;
constexpr int kCudaError = 1;
constexpr int kInProgress = 7;

constexpr int kBytes = 1; // ncclUint8

using UniqueId = std::array<std::byte, 128>;

// ncclConfig_t as of 2.14. Later releases read `size` bytes, and take defaults for the rest.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

// Throws UNAVAILABLE.
void *find(const char *name);

struct Library {
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments make up a declaration
#define MOEKERN_NCCL_CALL(Result, name, parameters)                                                \
  Result(*name) parameters = reinterpret_cast<Result(*) parameters>(find(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  MOEKERN_NCCL_CALL(int, ncclCommAbort, (void *));
  MOEKERN_NCCL_CALL(int, ncclCommCount, (void *, int *));
  MOEKERN_NCCL_CALL(int, ncclCommCuDevice, (void *, int *));
  MOEKERN_NCCL_CALL(int, ncclCommDestroy, (void *));
  MOEKERN_NCCL_CALL(int, ncclCommGetAsyncError, (void *, int *));
  MOEKERN_NCCL_CALL(int, ncclCommInitRankConfig, (void **, int, UniqueId, int, Config *));
  MOEKERN_NCCL_CALL(int, ncclCommUserRank, (void *, int *));
  MOEKERN_NCCL_CALL(const char *, ncclGetErrorString, (int));
  MOEKERN_NCCL_CALL(const char *, ncclGetLastError, (void *));
  MOEKERN_NCCL_CALL(int, ncclGetUniqueId, (UniqueId *));
  MOEKERN_NCCL_CALL(int, ncclGroupEnd, ());
  MOEKERN_NCCL_CALL(int, ncclGroupStart, ());
  MOEKERN_NCCL_CALL(int, ncclRecv, (void *, size_t, int, int, void *, CUstream));
  MOEKERN_NCCL_CALL(int, ncclSend, (const void *, size_t, int, int, void *, CUstream));
#undef MOEKERN_NCCL_CALL

  // Throws a Failure of `status` that names `action`, with NCCL's own words.
  void check(int result, moekern_status status, const char *action) const;
};

} // namespace moekern::cuda::nccl
