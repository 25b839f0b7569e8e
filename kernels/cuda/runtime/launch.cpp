#include "kernels/cuda/runtime/launch.h"

#include "kernels/failure.h"

#include <algorithm>

namespace moekern::cuda {

void Kernels::load(const void *kernel, size_t most_shared_bytes) {
  CUfunction function = nullptr;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  if (!is_roomy(architecture_) &&
      attributes.sharedSizeBytes + most_shared_bytes > kPortableSharedBytes) {
    throw Failure(MOEKERN_STATUS_INTERNAL, "a kernel needs more shared memory than some GPUs have");
  }
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(most_shared_bytes)),
        "reserving shared memory");
  check(cudaGetFuncBySymbol(&function, kernel), "finding a kernel");
  loaded_.push_back({kernel, function});
}

void Kernels::launch(const void *kernel, const Grid &grid, CUstream stream,
                     const void *params) const {
  const auto found = std::find_if(loaded_.begin(), loaded_.end(), [kernel](const Loaded &loaded) {
    return loaded.kernel == kernel;
  });
  if (found == loaded_.end()) {
    throw Failure(MOEKERN_STATUS_INTERNAL, "a kernel was launched without having been loaded");
  }
  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
  config.gridDimX = grid.blocks;
  config.blockDimX = grid.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = grid.shared_bytes;
  config.hStream = stream;
  config.attrs = attributes.data();
  if (pdl_) {
    CUlaunchAttribute &attribute = attributes.at(config.numAttrs++);
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    CUlaunchAttribute &attribute = attributes.at(config.numAttrs++);
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  void *argument = const_cast<void *>(params);
  driver_.check(driver_.cuLaunchKernelEx(&config, found->function, &argument, nullptr),
                "launching a kernel");
}

} // namespace moekern::cuda
