// Which GPUs can exchange through peer memory.
#pragma once

#include "kernels/failure.h"

#include <algorithm>
#include <array>
#include <span>

namespace moekern::cuda {

using GpuId = std::array<char, 16>; // its UUID

[[noreturn]] inline void refuse_peer(int rank, const std::string &obstacle) {
  throw Failure(MOEKERN_STATUS_UNAVAILABLE,
                "rank " + std::to_string(rank) + " " + obstacle +
                    ", so MOEKERN_TRANSPORT_PEER_MEMORY cannot reach it: use "
                    "MOEKERN_TRANSPORT_NCCL");
}

// A flag that one GPU stores and another loads is atomic only over a link with native atomics,
// which NVLink has and PCIe as a rule has not. `visible` are this process's GPUs, by ordinal.
template <class HasAtomics>
void check_reach(int rank, const GpuId &gpu, int own, std::span<const GpuId> visible,
                 const HasAtomics &has_atomics) {
  const auto found = std::ranges::find(visible, gpu);
  if (found == visible.end()) {
    refuse_peer(rank, "is on a GPU that this process does not see (see CUDA_VISIBLE_DEVICES)");
  }
  const auto peer = static_cast<int>(found - visible.begin());
  if (peer != own && !(has_atomics(own, peer) && has_atomics(peer, own))) {
    refuse_peer(rank, "is on GPU " + std::to_string(peer) + ", whose link with GPU " +
                          std::to_string(own) + " has no native atomics");
  }
}

} // namespace moekern::cuda
