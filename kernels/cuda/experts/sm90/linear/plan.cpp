#include "kernels/cuda/experts/sm90/linear/plan.h"

namespace moekern::cuda::sm90 {
namespace {

constexpr std::array kClusters = {LinearCluster{}, LinearCluster{.width = 2},
                                  LinearCluster{.splits = 2}, LinearCluster{.splits = 4},
                                  LinearCluster{.splits = 8}};

bool suits(const LinearCall &call) {
  constexpr int kFewestTokens = 16; // below which it never wins, and planning would only cost time
  constexpr int64_t kLongestStride = int64_t{1} << 39; // of a tensor map, in 16-bit values
  return call.output.rows >= kFewestTokens && call.matrix.dtype != DType::f32 &&
         linear::all_in_pieces(call) &&
         std::max({call.input.stride, call.matrix.row_stride, call.up.row_stride}) < kLongestStride;
}

// Sharing tokens pays only where they are most of what memory delivers, and never with an empty
// tile.
bool may_pair(const LinearCall &call, int channel_tiles) {
  constexpr int kFewestTokensPerChannel = 8;
  return call.input.dtype != DType::e4m3 && channel_tiles % 2 == 0 &&
         call.output.rows >= kFewestTokensPerChannel * call.output.cols;
}

int steps_of_block(const LinearPlan &plan) {
  return std::min(plan.block_segments * plan.segment_steps, plan.steps);
}

// Returns whether there is room. Blocks that split a tile leave room for another where they can,
// since whole clusters never fill the GPU.
bool plan_ring(LinearPlan &plan, DType type) {
  constexpr int kFewestStages = 3;
  const LinearVariant &variant = kLinearVariants.at(plan.variant);
  const int splits = plan.cluster.splits;
  const int stage_bytes = variant.stage_bytes(type);
  const int parts = splits > 1 ? plan.segments * variant.tokens * variant.rows / splits : 0;
  const int other_bytes = parts * size_of(DType::f32) + kLinearRingAlignment;
  const auto room = [&](int resident) {
    return (kLinearSharedBytes / resident - other_bytes) / stage_bytes;
  };
  const bool shares_sm = splits > 1 && room(variant.most_resident()) > kFewestStages;
  plan.resident = shares_sm ? variant.most_resident() : 1;
  // A stage is released only once the next has been read.
  const int wanted = splits > 1 ? steps_of_block(plan) + 1 : kMostLinearStages;
  plan.stages = std::min({room(plan.resident), wanted, kMostLinearStages});
  plan.shared_bytes = plan.stages * stage_bytes + other_bytes;
  return room(plan.resident) >= kFewestStages;
}

std::optional<LinearPlan> plan_tiles(const LinearCall &call, int index, LinearCluster cluster,
                                     int sms) {
  const LinearVariant &variant = kLinearVariants.at(index);
  const DType type = call.input.dtype;
  LinearPlan plan{.variant = index,
                  .cluster = cluster,
                  .channels = variant.rows / (call.up.present() ? 2 : 1),
                  .tokens = variant.tokens,
                  .steps = ceil_div(call.input.cols, kLinearStepValues),
                  .segment_steps = linear::segment_bytes(call.input.row_bytes(), size_of(type)) /
                                   linear_step_bytes(type)};
  plan.segments = ceil_div(plan.steps, plan.segment_steps);
  plan.block_segments = ceil_div(plan.segments, cluster.splits);
  const int channel_tiles = ceil_div(call.output.cols, plan.channels);
  plan.columns = channel_tiles / cluster.width;
  plan.rows = ceil_div(call.output.rows, plan.tokens);
  plan.blocks = cluster.splits > 1
                    ? plan.works()
                    : std::min(plan.works(), std::max(sms / cluster.width, 1) * cluster.width);
  const bool possible = variant.takes(type) && (cluster.splits == 1 || variant.can_split()) &&
                        (cluster.width == 1 || may_pair(call, channel_tiles));
  return possible && plan_ring(plan, type) ? std::optional(plan) : std::nullopt;
}

// Fitted to an H100, on the scale of linear/plan.cpp.
float cycles_of(const LinearPlan &plan, DType type, int sms) {
  constexpr float kStartCycles = 1100.0F;
  constexpr float kPairCycles = 800.0F; // more, to start a cluster
  constexpr float kSplitCycles = 300.0F;
  constexpr float kSumsPerCycle = 32.0F; // in a step
  constexpr float kStoreCycles = 0.6F;   // for each sum
  constexpr float kSendCycles = 0.3F;
  constexpr float kL2BytesPerCycle = 6500.0F;
  const LinearVariant &variant = kLinearVariants.at(plan.variant);
  const LinearCluster &cluster = plan.cluster;
  const bool widens = type == DType::e4m3;
  const int usable = cluster.splits > 2 ? std::max(sms * 10 / 11, 1) : sms;
  const int running = std::min(plan.works(), usable * plan.resident);
  const auto on_sm = static_cast<float>(ceil_div(running, sms));
  const auto sums = static_cast<float>(variant.tokens * variant.rows);

  // A step waits for its own latency, for the tensor cores and shared memory, or for L2.
  const float latency = widens ? 450.0F : 210.0F;
  const float moving = widens ? 1.8F * variant.rows : 0.4F * (variant.tokens + variant.rows);
  const int loaded = (variant.tokens / cluster.width + variant.rows) * linear_step_bytes(type);
  const float step = std::max({latency, on_sm * (sums / kSumsPerCycle + moving),
                               static_cast<float>(running * loaded) / kL2BytesPerCycle});
  const float finishing = on_sm * sums * (kStoreCycles + (cluster.splits > 1 ? kSendCycles : 0.0F));
  const float starting = cluster.width > 1 ? kPairCycles : cluster.splits > 1 ? kSplitCycles : 0.0F;
  return kStartCycles + starting +
         static_cast<float>(ceil_div(plan.works(), running)) *
             (static_cast<float>(steps_of_block(plan)) * step + finishing);
}

} // namespace

std::optional<LinearPlan> plan_linear(const LinearCall &call, int sms, float rival_cycles) {
  std::optional<LinearPlan> best;
  if (!suits(call)) {
    return best;
  }
  for (int index = 0; index < static_cast<int>(kLinearVariants.size()); ++index) {
    for (const LinearCluster &cluster : kClusters) {
      const std::optional<LinearPlan> plan = plan_tiles(call, index, cluster, sms);
      const float cycles = plan ? cycles_of(*plan, call.input.dtype, sms) : rival_cycles;
      if (cycles < rival_cycles) {
        rival_cycles = cycles;
        best = plan;
      }
    }
  }
  return best;
}

} // namespace moekern::cuda::sm90
