// The weighted sum over each token's routes. A warp takes 256 channels of one token.
#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/exchange/launches.h"

namespace moekern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kReplyWarps = 8; // fewer blocks, so that more batches can start during the wait
constexpr int kChannelsPerWarp = kWarpSize * 8;

struct CombineParams : CombineCall {
  const int *positions;
  unsigned jobs_per_token;
  bool discards;
};

// The rows are an exchange's replies, and `positions` its reply_of_route.
struct ReplyParams : CombineParams {
  ExchangeShape shape;
  const int *failed;
};

template <class Params> constexpr bool kReplies = std::is_same_v<Params, ReplyParams>;
template <class Params> constexpr int kWarpsOf = kReplies<Params> ? kReplyWarps : kWarps;

// Of one slot of a token. Its row may be kNoExpert or kIdentityExpert. A layer's are read past L1,
// since that comes before the wait.
template <bool kRecipes> __device__ Term term_in(const CombineParams &params, int token, int slot) {
  const int route = token * params.weights.cols + slot;
  const float weight = __int_as_float(load_relaxed(params.weights.row<int>(token) + slot));
  if (params.positions != nullptr) { // only a layer's routes may be weighed already
    const int row = load_relaxed(params.positions + route);
    return {row, !kRecipes || params.weighs_term(row) ? weight : 1.0F};
  }
  const int expert =
      params.ids.present() ? params.meaning.resolve(params.ids.index(token, slot)) : 0;
  return {expert >= 0 ? route : expert, weight};
}

template <bool kRecipes> __device__ Term term_in(const ReplyParams &params, int token, int slot) {
  return term_of(params.shape, params, token, slot,
                 params.positions[token * params.weights.cols + slot]);
}

// kInFlight rows are loaded before the first is added. kRecipes allows for identity experts, a
// shared one, and routes that are weighed already.
template <int kInFlight, bool kRecipes, bool kF16 = false, class Params = CombineParams>
__global__ void __launch_bounds__(kWarpsOf<Params> *kWarpSize, 16 / kWarpsOf<Params>)
    combine(const __grid_constant__ Params given) {
  const CombineParams &params = given;
  constexpr Half kHalf{kF16};
  if constexpr (!kReplies<Params>) {
    allow_next_kernel();
  }
  const int lane = lane_index();
  const int top_k = params.weights.cols;
  const unsigned job = blockIdx.x * kWarpsOf<Params> + warp_index();
  const int token = static_cast<int>(job / params.jobs_per_token);
  const int channel = static_cast<int>(job % params.jobs_per_token) * kChannelsPerWarp + lane * 8;
  const bool inside = channel < params.output.cols;
  warm_up(given);
  // A layer's GEMM lets this kernel start only once positions and weights are final.
  const bool looks_up_early = !kReplies<Params> && params.positions != nullptr;
  if (!looks_up_early) {
    wait_for_previous_kernel();
  }
  bool failed = false;
  if constexpr (kReplies<Params>) {
    allow_next_kernel(); // not while the kernel before waits for peers
    failed = *given.failed != 0;
  }
  if (token >= params.output.rows) {
    return;
  }
  // Lane j looks up slot j. An absent route adds -0 times a row of zeros, which changes no bit.
  uint64_t own_row = 0;
  float own_weight = -0.0F;
  if (lane < top_k) {
    if (const auto [row, weight] = term_in<kRecipes>(given, token, lane); row >= 0) {
      own_row = reinterpret_cast<uint64_t>(params.input.row<uint16_t>(row));
      own_weight = weight;
    } else if (kRecipes && row == kIdentityExpert) {
      own_row = reinterpret_cast<uint64_t>(params.identity_input.row<uint16_t>(token));
      own_weight = weight;
    }
  }
  if (looks_up_early) {
    wait_for_previous_kernel();
  }
  const bool has_shared = kRecipes && params.shared.present();
  const uint16_t *shared_row = params.shared.row<uint16_t>(token) + channel;
  const uint4 shared = kRecipes ? load_once_if(has_shared && inside, shared_row) : uint4{};
  const float shared_weight =
      kRecipes && params.shared_weights.present() ? *params.shared_weights.row<float>(token) : 1.0F;

  const unsigned present_slots = __ballot_sync(kAllLanes, own_row != 0);
  float sums[8] = {};
#pragma unroll 1
  for (int base = 0; base < top_k; base += kInFlight) {
    if ((present_slots >> base) % (1U << kInFlight) == 0) { // as most are, on an expert rank
      continue;
    }
    const uint16_t *rows[kInFlight];
    bool present[kInFlight];
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint64_t row = __shfl_sync(kAllLanes, own_row, base + i);
      present[i] = row != 0 && inside;
      rows[i] = reinterpret_cast<const uint16_t *>(row) + channel;
      loaded[i] = load_once_if(present[i], rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      add_row(sums, __shfl_sync(kAllLanes, own_weight, base + i), loaded[i], kHalf);
    }
    // Rows still in L2 would be written to memory during the next layer, for nobody to read.
    if (params.discards) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        discard_line_if(present[i] && lane % 8 == 0, rows[i]);
      }
    }
  }
  if (has_shared) {
    add_row(sums, shared_weight, shared, kHalf);
    __syncwarp();
    discard_line_if(params.discards && inside && lane % 8 == 0, shared_row);
  }
  store_if(inside, params.output.row<uint16_t>(token) + channel,
           failed ? uint4{} : kHalf.pack(sums));
}

auto kernel_for(bool loads_many, bool has_recipe, bool f16) {
  if (f16) {
    return loads_many ? combine<8, true, true> : combine<2, true, true>;
  }
  if (has_recipe) {
    return loads_many ? combine<8, true> : combine<2, true>;
  }
  return loads_many ? combine<8, false> : combine<2, false>;
}

auto reply_kernel_for(bool loads_many, bool f16) {
  if (f16) {
    return loads_many ? combine<8, true, true, ReplyParams> : combine<2, true, true, ReplyParams>;
  }
  return loads_many ? combine<8, true, false, ReplyParams> : combine<2, true, false, ReplyParams>;
}

} // namespace

void load_combine_kernels(Kernels &kernels) {
  for (const bool loads_many : {false, true}) {
    kernels.load(kernel_for(loads_many, false, false));
    kernels.load(kernel_for(loads_many, true, false));
    kernels.load(kernel_for(loads_many, true, true));
    kernels.load(reply_kernel_for(loads_many, false));
    kernels.load(reply_kernel_for(loads_many, true));
  }
}

void launch_combine(const CombineCall &call, const int *positions, const Stream &stream) {
  const int jobs_per_token = ceil_div(call.output.cols, kChannelsPerWarp);
  const CombinePlan plan = plan_combine(call.output.rows, call.weights.cols, call.output.cols);
  const bool has_identity = call.meaning.identity_experts > 0; // whose rows are the caller's
  const bool discards = positions != nullptr && plan.discards && !has_identity;
  launch(kernel_for(plan.loads_many, has_identity || call.shared.present() || !call.weighs,
                    call.output.dtype == DType::f16),
         {.blocks = ceil_div(call.output.rows * jobs_per_token, kWarps),
          .threads = kWarps * kWarpSize},
         stream, {call, positions, static_cast<unsigned>(jobs_per_token), discards});
}

int add_replies_blocks(int tokens, int hidden) {
  return ceil_div(tokens * ceil_div(hidden, kChannelsPerWarp), kReplyWarps);
}

void launch_add_replies(const Link &link, const CombineCall &call, int first,
                        const Stream &stream) {
  const Rows &output = call.output;
  if (output.rows == 0) {
    return;
  }
  const int *replies = link.reply_of_route + int64_t{first} * link.shape.top_k;
  const auto jobs_per_token = static_cast<unsigned>(ceil_div(output.cols, kChannelsPerWarp));
  launch(
      reply_kernel_for(plan_combine(output.rows, link.shape.top_k, output.cols).loads_many,
                       output.dtype == DType::f16),
      {.blocks = add_replies_blocks(output.rows, output.cols), .threads = kReplyWarps * kWarpSize},
      stream, {{call, replies, jobs_per_token, false}, link.shape, &link.state->failed});
}

} // namespace moekern::cuda
