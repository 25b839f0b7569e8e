// What messages need and peer memory does not: places without gaps, and notices written into the
// mailboxes and judged there.
#include "kernels/cuda/exchange/launches.h"
#include "kernels/cuda/exchange/signals.cuh"

#include <cub/block/block_scan.cuh>

namespace moekern::cuda {
namespace {

constexpr int kThreads = 512;

struct MailParams {
  Link link;
  Mailboxes boxes;
  RecordLayout layout;
  Outgoing tokens{};
  int counters = 0;
  std::byte *marks = nullptr;
  Fault fault{};

  explicit MailParams(const Link &link) : link(link), boxes(link.shape), layout(link.shape) {}

  __device__ Notice &notice(const Mailboxes::Side &side, int peer) const {
    return reinterpret_cast<Notice *>(link.own_memory() + side.notices)[peer];
  }
  __device__ std::byte *record(const Mailboxes::Side &side, int peer, int row) const {
    return link.own_memory() + side.records +
           (int64_t{peer} * link.records.rows + row) * layout.bytes;
  }
  __device__ Notice &padded_notice(const Mailboxes::Side &side, int peer) const {
    return *reinterpret_cast<Notice *>(record(side, peer, 0) + layout.notice);
  }
};

// A bit for each route of the token that goes to `peer`. Block 0 sees to those that go nowhere.
__device__ unsigned slots_for(const MailParams &params, int token, int peer) {
  const Link &link = params.link;
  const int local = link.shape.local_experts();
  unsigned slots = 0;
  unsigned lost = 0;
#pragma unroll 8
  for (int slot = 0; slot < link.shape.top_k; ++slot) {
    const int id = params.tokens.meaning.resolve(params.tokens.ids.index(token, slot));
    slots |= (id >= peer * local && id < (peer + 1) * local ? 1U : 0U) << slot;
    lost |= (id < 0 ? 1U : 0U) << slot;
  }
  for (; peer == 0 && lost != 0; lost &= lost - 1) {
    const int route = token * link.shape.top_k + __ffs(static_cast<int>(lost)) - 1;
    link.record_of_route[route] = -1;
    link.reply_of_route[route] = kNoReply;
  }
  return slots;
}

// `records` and `routes` are what earlier tokens have for `peer`. A token that does not fit is left
// out, in a step that fails anyway.
__device__ void place_token(const Link &link, int token, int peer, unsigned slots, int records,
                            int routes) {
  const ExchangeShape &shape = link.shape;
  const bool fits = routes + __popc(slots) <= shape.route_capacity;
  int reply = peer * link.replies.rows + (shape.lean ? records : routes);
  for (bool opens = true; slots != 0; slots &= slots - 1, opens = false) {
    const int route = token * shape.top_k + __ffs(static_cast<int>(slots)) - 1;
    link.record_of_route[route] = fits ? records : -1;
    link.reply_of_route[route] = fits && gets_reply(shape, opens) ? reply++ : kNoReply;
  }
}

// Gives every notice its step and this rank's fault, if any. One whole block calls it.
__device__ void seal_notices(const MailParams &params, StepKind kind) {
  const Link &link = params.link;
  const uint32_t earlier = link.state->steps;
  const Fault fault = has_failed(link) ? fault_to_tell(link) : Fault{};
#pragma unroll 1
  for (int peer = thread_index(); peer < link.shape.ranks; peer += kThreads) {
    Notice &notice = params.notice(params.boxes.out, peer);
    const bool sums = kind == StepKind::sum;
    const Notice sealed{step_number(kind, earlier),
                        sums ? params.counters : notice.records,
                        sums ? 0 : notice.replies,
                        fault,
                        scale_bits(params.tokens.static_scale),
                        link.capture};
    notice = sealed;
    params.padded_notice(params.boxes.out, peer) = sealed;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    link.state->steps = earlier + 1;
  }
}

// Block p counts the records and routes for rank p.
__global__ void __launch_bounds__(kThreads, 1) address(const __grid_constant__ MailParams params) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const Link &link = params.link;
  const ExchangeShape &shape = link.shape;
  const int peer = static_cast<int>(blockIdx.x);
  allow_next_kernel();
  wait_for_previous_kernel();
  int64_t carried = 0; // records in the upper half, routes in the lower
  for (int base = 0; base < params.tokens.ids.rows; base += kThreads) {
    const int token = base + thread_index();
    const unsigned slots = token < params.tokens.ids.rows ? slots_for(params, token, peer) : 0;
    int64_t before;
    int64_t total;
    Scan(storage).ExclusiveSum(int64_t{slots != 0} << 32 | __popc(slots), before, total);
    before += carried;
    place_token(link, token, peer, slots, static_cast<int>(before >> 32), static_cast<int>(before));
    carried += total;
    __syncthreads();
  }
  const auto routes = static_cast<int>(carried);
  const bool fits = routes <= shape.route_capacity;
  const int records = fits ? static_cast<int>(carried >> 32) : 0;
  if (threadIdx.x == 0) {
    params.notice(params.boxes.out, peer) = {0, records, shape.lean || !fits ? records : routes};
    if (!fits) {
      fail(link, {FaultKind::too_many_routes, link.rank, peer, routes, shape.route_capacity});
    }
  }
  const int padded_cells = shape.exact_counts ? 0 : link.records.rows * shape.top_k;
  for (int cell = records * shape.top_k + thread_index(); cell < padded_cells; cell += kThreads) {
    std::byte *record = params.record(params.boxes.out, peer, cell / shape.top_k);
    reinterpret_cast<int *>(record + params.layout.ids)[cell % shape.top_k] = kNoExpert;
  }
  if (is_last_block(link)) {
    seal_notices(params, StepKind::dispatch);
  }
}

__global__ void __launch_bounds__(kThreads)
    announce_sum(const __grid_constant__ MailParams params) {
  wait_for_previous_kernel();
  seal_notices(params, StepKind::sum);
}

// Warp p judges the notice of rank p.
__global__ void __launch_bounds__(kThreads)
    judge_notices(const __grid_constant__ MailParams params) {
  const Link &link = params.link;
  wait_for_previous_kernel();
  allow_next_kernel();
  const int warp = static_cast<int>(blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (warp >= link.shape.ranks) {
    return;
  }
  const Notice own = params.notice(params.boxes.out, warp);
  const bool padded = !link.shape.exact_counts && kind_of_step(own.step) == StepKind::dispatch;
  const Notice got =
      padded ? params.padded_notice(params.boxes.in, warp) : params.notice(params.boxes.in, warp);
  if (const Fault fault = judge_notice(link.shape, own, got, link.rank, warp);
      fault.present() && lane_index() == 0) {
    fail(link, fault);
  }
  for (int row = lane_index(); params.marks != nullptr && row < link.records.rows;
       row += kWarpSize) {
    params.marks[warp * link.records.rows + row] = static_cast<std::byte>(row < got.records);
  }
}

__global__ void __launch_bounds__(kThreads)
    judge_replies(const __grid_constant__ MailParams params) {
  const Link &link = params.link;
  wait_for_previous_kernel();
  allow_next_kernel();
  for (int peer = thread_index(); peer < link.shape.ranks; peer += kThreads) {
    const Excuse excuse = *reinterpret_cast<const Excuse *>(
        link.own_memory() + params.boxes.in.replies + peer * link.replies.pitch);
    if (excuse.present()) {
      fail(link, excuse.fault);
    }
  }
}

__global__ void note_fault(const __grid_constant__ MailParams params) {
  wait_for_previous_kernel();
  fail(params.link, params.fault);
}

} // namespace

void load_message_kernels(Kernels &kernels) {
  for (const auto kernel : {address, announce_sum, judge_notices, judge_replies, note_fault}) {
    kernels.load(kernel);
  }
}

void launch_address(const Link &link, const Outgoing &tokens, const Stream &stream) {
  MailParams params(link);
  params.tokens = tokens;
  launch(address, {.blocks = link.shape.ranks, .threads = kThreads}, stream, params);
}

void launch_announce_sum(const Link &link, int counters, const Stream &stream) {
  MailParams params(link);
  params.counters = counters;
  launch(announce_sum, {.threads = kThreads}, stream, params);
}

void launch_judge_notices(const Link &link, std::byte *marks, const Stream &stream) {
  MailParams params(link);
  params.marks = marks;
  launch(judge_notices,
         {.blocks = ceil_div(link.shape.ranks * kWarpSize, kThreads), .threads = kThreads}, stream,
         params);
}

void launch_judge_replies(const Link &link, const Stream &stream) {
  launch(judge_replies, {.threads = kThreads}, stream, MailParams(link));
}

void launch_fail(const Link &link, const Fault &fault, const Stream &stream) {
  MailParams params(link);
  params.fault = fault;
  launch(note_fault, {.threads = 1}, stream, params);
}

} // namespace moekern::cuda
