#include "kernels/cuda/launch.h"

#include "kernels/failure.h"

namespace moekern::cuda {

void check(cudaError_t error, const char *action) {
  if (error != cudaSuccess) {
    throw Failure(error == cudaErrorMemoryAllocation ? MOEKERN_STATUS_OUT_OF_MEMORY
                                                     : MOEKERN_STATUS_DEVICE_ERROR,
                  std::string(action) + " failed: " + cudaGetErrorString(error));
  }
}

void load_untyped(const void *kernel, size_t most_shared_bytes) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(most_shared_bytes)),
        "reserving shared memory");
}

void launch_untyped(const void *kernel, const Grid &grid, const Stream &stream, void **arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (stream.pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream.handle,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

} // namespace moekern::cuda
