// How ranks tell each other, and their hosts, of progress and of failure.
#pragma once

#include "kernels/cuda/common/grid_barrier.cuh"
#include "kernels/cuda/exchange/link.h"

namespace moekern::cuda {

// Only the first call of an exchange's life counts. The host goes by `kind`, so that comes last.
__device__ inline void fail(const Link &link, const Fault &fault) {
  if (atomicCAS(&link.state->failed, 0, 1) != 0) {
    return;
  }
  link.state->fault = fault;
  volatile Fault &reported = *link.reported;
  reported.rank = fault.rank;
  reported.peer = fault.peer;
  reported.amount = fault.amount;
  reported.limit = fault.limit;
  __threadfence_system();
  reported.kind = fault.kind;
}

__device__ inline bool has_failed(const Link &link) {
  return load_relaxed(&link.state->failed) != 0;
}

// What a rank that failed in an earlier kernel tells the others.
__device__ inline Fault fault_to_tell(const Link &link) {
  const Fault fault = link.state->fault;
  return fault.present() ? fault : Fault{FaultKind::transport, link.rank};
}

// A failed rank may have messages in its stream still. This then stands in place of the first
// reply to each peer, which would otherwise sum stale rows.
struct Excuse {
  // As 16-bit floats these are NaNs that no arithmetic gives.
  static constexpr uint64_t kLow = 0xFFA5'7F93'FFC6'7FB1, kHigh = 0x7F8D'FFE2'7FD7'FF9A;

  uint64_t low = kLow, high = kHigh;
  Fault fault;

  constexpr bool present() const { return low == kLow && high == kHigh; }
};
static_assert(sizeof(Excuse) <= kExchangeLine);

// The whole block calls it, after its last write. The block that is last then sees the writes of
// all, so its release at system scope covers them too.
__device__ inline bool is_last_block(const Link &link) {
  __syncthreads();
  return gridDim.x == 1 || __syncthreads_or(threadIdx.x == 0 &&
                                            leave(link.state->blocks, static_cast<int>(gridDim.x)));
}

__device__ inline uint64_t nanoseconds_now() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

// Thread p of one block tells rank p that this rank has got to `own`, and waits to hear the same.
// `lines` is the offset in a window of a line for each sender. A barrier must come before it, and
// one between it and the block's reading of what was sent.
__device__ inline void meet_peers(const Link &link, size_t lines, const Notice &own) {
  const int peer = static_cast<int>(threadIdx.x);
  if (peer >= link.shape.ranks) {
    return;
  }
  // A static scale follows in a second word, with the step that it is for.
  auto *told =
      reinterpret_cast<uint64_t *>(link.memories[peer] + lines + link.rank * kExchangeLine);
  if (own.scale != 0) {
    told[1] = static_cast<uint64_t>(own.scale) << 32 | own.step;
  }
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(told),
               "l"(static_cast<uint64_t>(own.records) << 32 | own.step)
               : "memory");
  const std::byte *line = link.own_memory() + lines + peer * kExchangeLine;
  const uint64_t start = nanoseconds_now();
  // The clock is read first, so that time spent off the GPU cannot hide a notice that came.
  for (bool late = false;;
       late = static_cast<int64_t>(nanoseconds_now() - start) > link.timeout_ns) {
    uint64_t word;
    asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(word) : "l"(line) : "memory");
    Notice got{static_cast<uint32_t>(word), static_cast<int>(word >> 32)};
    if (is_same_turn(got.step, own.step)) {
      word = own.scale != 0 ? reinterpret_cast<const volatile uint64_t *>(line)[1] : 0;
      got.scale = static_cast<uint32_t>(word) == own.step ? word >> 32 : 0;
      if (const Fault fault = judge_notice(link.shape, own, got, link.rank, peer);
          fault.present()) {
        fail(link, fault);
      }
      return;
    }
    if (late) {
      fail(link, {FaultKind::silent_peer, link.rank, peer});
      return;
    }
  }
}

// The lines for the notices of the step that follows `earlier` ones.
__device__ inline size_t notice_lines(const ExchangeShape &shape, uint32_t earlier) {
  return Window(shape).notices + Window::place_in_turn(shape, 0, earlier) * kExchangeLine;
}

} // namespace moekern::cuda
