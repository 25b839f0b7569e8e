#include "kernels/cuda/experts/sm80/plan.h"

#include <cmath>

namespace moekern::cuda::sm80 {
namespace {

// Few tiles have more routes than this, if experts are chosen evenly.
float likely_routes(const Load &load) {
  const float mean = static_cast<float>(load.routes) / static_cast<float>(load.experts);
  return std::min(mean + 2.0F * std::sqrt(mean), static_cast<float>(load.routes));
}

bool can_spill(const Pass &pass, const Load &load) {
  return int64_t{load.routes} * pass.channels <= kMostSpilledValues &&
         int64_t{load.listed} * ceil_div(pass.channels, kScaleBlock) <= Counters::kArrivals;
}

Plan plan_variant(const Pass &pass, WeightKind kind, int variant, const Load &load, int sms,
                  bool spares_sms) {
  constexpr int kMostBlocks = 1 << 20; // past that, each takes several tiles
  const int channels = shape_of(kind, variant).channels(pass.gated);
  const int first_channel = pass.first_row / channels * channels;
  const int columns = ceil_div(pass.channels - first_channel, channels);
  const int64_t works = int64_t{load.tiles} * columns;
  const bool finds_scales = pass.output.scales != nullptr && pass.output.static_scale() == nullptr;
  return {kind,
          variant,
          first_channel,
          columns,
          static_cast<int>(std::clamp<int64_t>(works, 1, spares_sms ? sms : kMostBlocks)),
          finds_scales && channels < kScaleBlock};
}

} // namespace

float *carve_spill(ScratchCarver &carver, int routes, int channels) {
  return carver.take<float>(std::min(int64_t{routes} * channels, kMostSpilledValues));
}

Plan plan_pass(const Pass &pass, WeightKind kind, const Load &load, int sms, bool spares_sms) {
  const auto plan_of = [&](int variant) {
    return plan_variant(pass, kind, variant, load, sms, spares_sms);
  };
  // A block that has its SM to itself needs many bytes in flight. Slivers are for when thin blocks
  // would be too few to keep the memory busy.
  const int lone = has_variant(kind, kLow) ? kLow : kThin;
  int variant = spares_sms ? lone : plan_of(kThin).blocks < 2 * sms ? kSliver : kThin;
  while (variant < kLargest &&
         (!has_variant(kind, variant) ||
          static_cast<float>(shape_of(kind, variant).routes) < likely_routes(load))) {
    ++variant;
  }
  const Plan plan = plan_of(variant);
  return plan.spills && !can_spill(pass, load) ? plan_of(kLargest) : plan;
}

Load load_of(const LayerShape &shape, const Batch &batch, int bank) {
  const int routes = batch.routes_of(bank);
  const int tiles = most_tiles(routes, shape.banks[bank].experts);
  // Tiles are sized by the routes of each expert, as if the empty ones had experts of their own.
  const auto sharers = static_cast<int>(std::clamp<int64_t>(
      int64_t{shape.experts} * batch.routes() / batch.likely_routes, 1, INT32_MAX));
  return {routes, bank == kSharedBank ? 1 : sharers, tiles, tiles};
}

Launch pass_launch(const LayerShape &shape, const Batch &batch, int bank, int pass) {
  Launch gemm{.kernel = Kernel::gemm,
              .mainloop = shape.banks[bank].mainloops[pass],
              .combines = pass == kDown && gemm_combines(shape, batch)};
  gemm.passes[pass] = only(bank);
  return gemm;
}

void plan_experts(const LayerShape &shape, const Batch &batch, int sms, LayerPlan &plan) {
  if (const auto decoding = decode::plan_decode(shape, batch, decode_room(sms));
      decoding && !decode::is_crowded(shape, batch, sms)) {
    decode::add_launches(*decoding, shape, batch, plan);
    return;
  }
  plan_routing(shape, batch, plan);
  plan_sorting(shape, batch, plan);
  const BankSet banks = banks_to_run(shape, batch);
  for (const int pass : {kGateUp, kDown}) {
    for (int index = 0; index < kMostBanks; ++index) {
      if (holds(banks, index)) {
        plan.push_back(pass_launch(shape, batch, index, pass));
      }
    }
  }
  plan_combining(shape, batch, plan);
}

} // namespace moekern::cuda::sm80
