// What every kernel of an exchange knows of its rank and of the way to the others.
#pragma once

#include "kernels/cuda/runtime/workspace.h"
#include "kernels/exchange/layout.h"

namespace moekern::cuda {

constexpr int kMostPeers = 64;

// In device memory, so that the replay of a graph goes on from where the last step ended.
struct LinkState {
  GridBarrier blocks; // only `left` is used
  alignas(128) int failed;
  uint32_t steps;
  int tokens;  // of the last dispatch through peer memory
  Fault fault; // absent if it was NCCL that set `failed`
};

// Where this rank writes the records or replies that are for other ranks.
struct Parts {
  size_t offset = 0;
  size_t pitch = 0; // from one rank's part to the next
  int rows = 0;
};

struct Link {
  ExchangeShape shape;
  int rank = 0;
  bool direct = false; // through peer memory; else by messages
  int capture = 0;     // as in this step's notices
  int64_t timeout_ns = 0;
  LinkState *state = nullptr;
  Fault *reported = nullptr;      // in mapped host memory
  int *reply_of_route = nullptr;  // a row of this rank's replies, or kNoReply
  int *record_of_route = nullptr; // of messages: a row of the destination's part, or -1
  Parts records, replies;
  std::byte *memories[kMostPeers] = {}; // the window of each rank; or the mailboxes, first

  constexpr std::byte *own_memory() const { return memories[direct ? rank : 0]; }
  constexpr std::byte *part_for(int peer, const Parts &parts) const {
    return memories[direct ? peer : 0] + parts.offset + peer * parts.pitch;
  }
};

} // namespace moekern::cuda
