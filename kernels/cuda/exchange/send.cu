// Writes a rank's tokens as records: into the windows of its peers, or into its outgoing messages.
// A block takes a run of tokens, and first routes and quantises them if a layer asks for that.
#include "kernels/cuda/exchange/copy.cuh"
#include "kernels/cuda/exchange/launches.h"
#include "kernels/cuda/exchange/signals.cuh"
#include "kernels/cuda/sort/prelude.cuh"

namespace moekern::cuda {
namespace {

// Recipes need more registers.
constexpr int blocks_per_sm(bool recipes) { return recipes ? 3 : kCopyBlocksPerSm; }

struct SendParams : SendJob {
  Link link;
  RecordLayout layout;
  size_t marks; // this rank's, in a window
  int tokens_per_block;
};

// The last warps route, since a single token's pieces go to the first ones.
template <bool kRecipes> __device__ void prepare(const Prelude &prelude, int first, int count) {
  const int back = kCopyWarps - 1 - warp_index();
  if (prelude.route.logits.present()) {
#pragma unroll 1
    for (int token = back; token < count; token += kCopyWarps) {
      route_in_registers<kRecipes>(prelude.route, first + token);
    }
  }
  if (kRecipes && prelude.shared_gate.gate != nullptr) {
#pragma unroll 1
    for (int token = back ^ 1; token < count; token += kCopyWarps) {
      weigh_shared_expert(prelude.shared_gate, first + token);
    }
  }
#pragma unroll 1
  for (int copy = 0; copy < (kRecipes ? kMostSortCopies : 1); ++copy) {
    QuantizeCall call = prelude.quantize[copy];
    if (!call.input.present()) {
      break;
    }
    call.input = call.input.slice(first, count);
    call.output = call.output.slice(first, count);
    call.scales = call.scales.slice(first, count);
#pragma unroll 1
    for (int block = 0; block < quantize_blocks(call, kCopyWarps); ++block) {
      quantize_in_block<kRecipes>(call, block);
      if (kRecipes && scales_whole_rows(call)) {
        __syncthreads(); // its shared memory is used again
      }
    }
  }
  __syncthreads();
}

// Lane j has route j of a token. The whole warp makes one.
struct Route {
  Destination to;
  std::byte *record = nullptr;
  unsigned opening; // the lanes that are the first with their rank

  __device__ Route(const SendParams &params, int token, bool failed) {
    const Link &link = params.link;
    const int lane = lane_index();
    if (lane < link.shape.top_k) {
      const int row = link.direct ? token : link.record_of_route[token * link.shape.top_k + lane];
      const int slot = params.tokens.meaning.resolve(params.tokens.ids.index(token, lane));
      if (slot >= 0 && row >= 0 && !failed) {
        to = destination_of(link.shape, slot);
        record = link.part_for(to.rank, link.records) + int64_t{row} * params.layout.bytes;
      }
    }
    const bool first = (__match_any_sync(kAllLanes, to.rank) & lanes_below()) == 0;
    opening = __ballot_sync(kAllLanes, first && to.rank != kNoRank);
  }
};

__device__ void send_piece(const SendParams &params, int token, int index, bool failed) {
  const int bytes = params.layout.scales;
  PayloadPiece piece;
  piece.load(params.tokens.payload.start_of(token), index, bytes);
  const Route route(params, token, failed);
  for (unsigned lanes = route.opening; lanes != 0;) {
    piece.store(pointer_of_lane(route.record, take_lane(lanes)), index, bytes);
  }
}

// Tells every peer whether it is one of the `takers`, a bit for each, of this row of its window.
__device__ void mark_row(const SendParams &params, int token, uint64_t takers) {
  const Link &link = params.link;
  const int lane = lane_index();
  for (int peer = lane; peer < link.shape.ranks; peer += kWarpSize) {
    link.memories[peer][params.marks + token] = static_cast<std::byte>(takers >> peer & 1);
  }
  const int64_t ids = int64_t{token} * params.layout.bytes + params.layout.ids;
#pragma unroll 1
  for (int peer = 0; peer < link.shape.ranks; ++peer) {
    store_if((takers >> peer & 1) == 0 && lane < link.shape.top_k,
             link.part_for(peer, link.records) + ids + lane * sizeof(int),
             static_cast<uint32_t>(kNoExpert));
  }
}

// All of a token's records but their payloads.
__device__ void send_fields(const SendParams &params, int token, bool failed) {
  const Link &link = params.link;
  const ExchangeShape &shape = link.shape;
  const RecordLayout &layout = params.layout;
  const int lane = lane_index();
  const bool has_slot = lane < shape.top_k;
  const int index = Window::reply_row(shape, token, lane);
  const float weight = has_slot ? params.tokens.weights.row<float>(token)[lane] : 0.0F;
  int reply = has_slot && !link.direct ? link.reply_of_route[index] : kNoReply;
  const Route route(params, token, failed);
  if (!link.direct) {
    reply -= reply != kNoReply ? route.to.rank * link.replies.rows : 0;
  } else if (has_slot) {
    const bool opens = (route.opening >> lane & 1) != 0;
    reply = route.to.rank != kNoRank && gets_reply(shape, opens) ? index : kNoReply;
    link.reply_of_route[index] = reply;
  }

  uint64_t takers = 0;
  for (unsigned lanes = route.opening; lanes != 0;) {
    const int opener = take_lane(lanes);
    const int peer = __shfl_sync(kAllLanes, route.to.rank, opener);
    std::byte *record = pointer_of_lane(route.record, opener);
    const bool here = route.to.rank == peer;
    const auto put = [&](bool wanted, int field, int value) {
      store_if(wanted, record + field + lane * sizeof(int), static_cast<uint32_t>(value));
    };
    put(has_slot, layout.ids, here ? route.to.expert : kNoExpert);
    put(has_slot, layout.weights, here ? __float_as_int(weight) : 0);
    put(has_slot, layout.reply_rows, here ? reply : kNoReply);
    put(lane == 0, layout.sender, link.rank);
    takers |= uint64_t{1} << peer % kMostPeers;
  }
  if (link.direct && !failed) {
    mark_row(params, token, takers);
  }
#pragma unroll 1
  for (int base = 0; base < shape.payload_scales; base += 2 * kWarpSize) {
    const int columns[] = {base + lane, base + kWarpSize + lane};
    const uint32_t *from = params.tokens.scales.row<uint32_t>(token);
    const bool wanted[] = {columns[0] < shape.payload_scales, columns[1] < shape.payload_scales};
    const uint32_t scales[] = {wanted[0] ? from[columns[0]] : 0, wanted[1] ? from[columns[1]] : 0};
    for (unsigned lanes = route.opening; lanes != 0;) {
      std::byte *to = pointer_of_lane(route.record, take_lane(lanes)) + layout.scales;
      store_if(wanted[0], to + columns[0] * sizeof(float), scales[0]);
      store_if(wanted[1], to + columns[1] * sizeof(float), scales[1]);
    }
  }
}

template <bool kPrepares, bool kRecipes>
__global__ void __launch_bounds__(kCopyThreads, blocks_per_sm(kRecipes))
    send_records(const __grid_constant__ SendParams params) {
  const Link &link = params.link;
  if (params.lets_next_start) {
    allow_next_kernel();
  }
  const int tokens = params.tokens.ids.rows;
  const int first = static_cast<int>(blockIdx.x) * params.tokens_per_block;
  const int count = max(min(params.tokens_per_block, tokens - first), 0);
  warm_up<kCopyThreads>(params);
  wait_for_previous_kernel();
  if constexpr (kPrepares) {
    prepare<kRecipes>(params.prelude, first, count);
  }
  // Only the last block changes these, once all have read them.
  const bool failed = has_failed(link);
  const int stale_tokens = link.state->tokens;
  const uint32_t earlier = link.state->steps;
  const int warp = warp_index();
  const int each = jobs_per_record(params.layout.scales);
#pragma unroll 1
  for (int job = warp; job < count * each; job += kCopyWarps) {
    if (job % each < each - 1) {
      send_piece(params, first + job / each, job % each, failed);
    } else {
      send_fields(params, first + job / each, failed);
    }
  }
  if (!link.direct || failed) {
    return;
  }
  // Rows that the last step filled, and this one does not, must not be taken for records.
  for (int token = tokens + static_cast<int>(blockIdx.x) * kCopyWarps + warp; token < stale_tokens;
       token += static_cast<int>(gridDim.x) * kCopyWarps) {
    mark_row(params, token, 0);
  }
  if (is_last_block(link)) {
    meet_peers(link, notice_lines(link.shape, earlier),
               {.step = step_number(StepKind::dispatch, earlier),
                .records = tokens,
                .scale = scale_bits(params.tokens.static_scale)});
    if (threadIdx.x == kCopyThreads - 1) {
      link.state->tokens = tokens;
      link.state->steps = earlier + 1;
    }
  }
}

} // namespace

void load_send_kernels(Kernels &kernels) {
  kernels.load(send_records<false, false>);
  kernels.load(send_records<true, false>);
  kernels.load(send_records<true, true>);
}

void launch_send(const Link &link, const SendJob &job, int sms, const Stream &stream) {
  constexpr int kRowsToClear = 16 * kCopyWarps; // by a block, when a full step precedes a small one
  const ExchangeShape &shape = link.shape;
  const Prelude &prelude = job.prelude;
  const RecordLayout layout(shape);
  const int tokens = job.tokens.ids.rows;
  const int most_blocks = blocks_per_sm(has_recipe(prelude)) * sms;
  const int tokens_per_block =
      std::max({ceil_div(tokens, most_blocks), kCopyWarps / jobs_per_record(layout.scales), 1});
  const int blocks = std::max(ceil_div(tokens, tokens_per_block),
                              std::min(ceil_div(shape.capacity, kRowsToClear), sms));
  const bool prepares = prelude.route.logits.present() || prelude.quantize[0].input.present();
  launch(has_recipe(prelude) ? send_records<true, true>
         : prepares          ? send_records<true, false>
                             : send_records<false, false>,
         {.blocks = blocks, .threads = kCopyThreads}, stream,
         {job, link, layout, Window(shape).marks + Window::record_row(shape, link.rank, 0),
          tokens_per_block});
}

} // namespace moekern::cuda
