// Thin wrappers of Hopper's barriers, clusters and tensor copies.
#pragma once

#include "kernels/cuda/common/barrier.cuh"

#include <cuda.h>

namespace moekern::cuda::sm90 {

constexpr int kWarpGroupSize = 128;

// Orders this thread's view of shared memory before what tensor cores or TMA do next.
__device__ inline void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void prefetch_to_l2(const void *source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same, without making earlier writes visible, which would wait for them all.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// The same shared-memory object in CTA `rank` of the cluster.
__device__ inline uint32_t address_in(int rank, const void *pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// In both of these, addresses are from address_in.
__device__ inline void arrive_in_cluster_if(bool wanted, uint32_t address) {
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n"
               "@wanted mbarrier.arrive.shared::cluster.b64 _, [%1];\n}" ::"r"(int{wanted}),
               "r"(address)
               : "memory");
}

// Counts 16 bytes on `barrier`, which is in the same CTA.
__device__ inline void send_to(uint32_t address, const float4 &values, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
               "{%1, %2, %3, %4}, [%5];" ::"r"(address),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
               : "memory");
}

struct Barrier : cuda::Barrier {
  template <int kCount = 1> __device__ void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in(rank, this)),
                 "n"(kCount)
                 : "memory");
  }
  // Counts `bytes` once, and an arrival for each lane of the warp, which calls it. The last arrival
  // brings the bytes: one by arrive_after_copies could overtake them, and end the phase early.
  __device__ void arrive_expecting_as_warp(int bytes) {
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, -1;\n"
                 "@one mbarrier.arrive.shared::cta.b64 _, [%0], 31;\n"
                 "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n}" ::"r"(
                     shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
};

// Writes `value` to `*slot` in CTA `rank`, and counts 4 bytes on that CTA's `barrier`.
__device__ inline void send_to(int rank, int *slot, int value, Barrier &barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in(rank, slot)),
      "r"(value), "r"(address_in(rank, &barrier))
      : "memory");
}

template <int kRegisters> __device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters> __device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// What createpolicy gives for L2::evict_first and L2::evict_normal.
constexpr uint64_t cache_policy(bool used_once) {
  return used_once ? 0x12F0000000000000 : 0x1000000000000000;
}

__device__ inline void prefetch_map(const CUtensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

struct BoxOrigin {
  int column;
  int row;
  int expert;
};

__device__ inline void load_box(void *destination, const CUtensorMap &map, const BoxOrigin &origin,
                                Barrier &barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.expert),
      "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Both addresses and `bytes` are multiples of 16.
__device__ inline void load_bytes(void *destination, const void *source, int bytes,
                                  Barrier &barrier, uint64_t policy = cache_policy(false)) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(destination)),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
               : "memory");
}

// The same, once for the whole warp, which calls it.
__device__ inline void load_bytes_as_warp(uint32_t destination, const void *source, int bytes,
                                          Barrier &barrier, uint64_t policy) {
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, -1;\n"
               "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1], %2, [%3], %4;\n}" ::"r"(destination),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
               : "memory");
}

// Delivers the box, and its bytes on the barrier, to both CTAs of a pair.
__device__ inline void load_box_for_pair(void *destination, const CUtensorMap &map,
                                         const BoxOrigin &origin, Barrier &barrier,
                                         uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
                   shared_address(destination)),
               "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.expert),
               "r"(shared_address(&barrier)), "h"(uint16_t{3}), "l"(policy)
               : "memory");
}

// Loads a box through a four-dimensional map, from byte 0 of its first dimension.
__device__ inline void load_subtile(void *destination, const CUtensorMap &map, const int3 &origin,
                                    Barrier &barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {0, %2, %3, %4}], [%5], %6;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(origin.x), "r"(origin.y), "r"(origin.z), "r"(shared_address(&barrier)),
      "l"(policy)
      : "memory");
}

// Stores a box through a four-dimensional map, from byte 0 of its first dimension.
__device__ inline void store_box(const CUtensorMap &map, const int3 &origin, const void *source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {0, %1, %2, %3}], [%4];" ::"l"(
          &map),
      "r"(origin.x), "r"(origin.y), "r"(origin.z), "r"(shared_address(source))
      : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest kPending of this thread's commits have read their source.
template <int kPending> __device__ void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Stores four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed> __device__ void store_matrices(void *row, const uint4 &fragments) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
                 : "memory");
  }
}

} // namespace moekern::cuda::sm90
