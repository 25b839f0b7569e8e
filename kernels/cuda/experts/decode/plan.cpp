#include "kernels/cuda/experts/decode/plan.h"

#include "kernels/cuda/linear/plan.h"
#include "kernels/cuda/route/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

namespace moekern::cuda::decode {
namespace {

constexpr int kStageBytes = 40 * 1024;        // four steps of 16 four-bit panels, with their input
constexpr int kOverrunBytes = 3 * kLineBytes; // wgmma reads four panels, however few there are

// With few routes, a longer ring only lets down's weights get in the way of gate/up's.
int ring_bytes_for(const Batch &batch, int most) {
  constexpr int kFewRoutes = 32;
  return std::min(most, batch.routes() <= kFewRoutes ? 144 * 1024 : most) / 1024 * 1024;
}

PassPlan plan_pass(const LayerShape &shape, int index, int pass, const Room &room, int ring_bytes) {
  const BankShape &bank = shape.banks[index];
  const bool down = pass == kDown;
  const int first = down ? bank.first_channel : 0;
  const int end = first + (down ? bank.width : shape.hidden);
  const Mainloop mainloop = bank.mainloops[pass];
  const Format &format = bank.formats[pass];
  const int size = mainloop == Mainloop::plain ? 2 : 1;
  const bool packed = is_packed(format.layout);
  const bool quantized = bank.input(pass) == ActivationType::e4m3;
  const bool quantizes = down && quantized;
  const int steps = ceil_div(end * operand_bytes(mainloop), kStepBytes);
  const int unrolled = format.layout == layouts::kLossless ? 2 : 4;
  const int fewest = mainloop == Mainloop::plain || quantized ? 1 : unrolled;
  PassPlan plan{.mainloop = mainloop,
                .packed = packed,
                .scaled = format.layout == layouts::kE4m3,
                .quantizes = quantizes,
                .unit_shift = !down && bank.gated ? 1 : 0,
                .input_shift = quantizes ? 9 : 7,
                .steps = steps,
                .fewest_steps = {mainloop == Mainloop::e4m3 ? room.steps_at_once : fewest, fewest},
                .units = (down ? shape.hidden : bank.width) / packing::kPanelRows,
                .most_units = kMmaWarps,
                .panel_bytes = packed ? packing::panel_bytes(format, end)
                                      : ceil_div(end * size, kStepBytes) * kLineBytes,
                .first_byte = first * size,
                .end_byte = end * size};
  plan.ktile_bytes = packed ? packing::step_offset(format, quantized ? 8 : 4)
                            : 4 * kLineBytes >> plan.line_shift();
  if (mainloop == Mainloop::blocks) {
    const IntegerBlocks blocks = blocks_of(format.layout);
    const Chunks chunks = chunks_of(blocks);
    plan.panel_bytes = ceil_div(steps, chunks.steps) * chunks.panel_bytes();
    plan.ktile_bytes = chunks.panel_bytes();
    plan.end_byte = row_bytes_of(blocks, end);
    plan.chunk_bytes = chunks.bytes;
    plan.is_ragged = end % packing::kStepCols != 0;
  }
  while (shape_stage(plan, plan.most_units, 1, 0).operand_offset > ring_bytes / 3) {
    plan.most_units /= 2;
  }
  plan.most_units >>= plan.unit_shift;
  return plan;
}

float bytes_of(const PassPlan &pass) {
  return static_cast<float>(pass.panel_bytes << pass.unit_shift);
}

// Smaller visits give more warps something to do, but each reads the weights again, from L2.
// `warps` counts those that other banks leave idle. Returns how many this one does.
int64_t plan_visits(int experts, int columns, int size, int64_t warps, std::span<BankPlan> banks) {
  constexpr float kMostBytes = 24 << 20; // which take some 4 us; three times that if warps idle
  float bytes = 0.0F;
  for (const PassPlan &pass : banks[0]) {
    bytes += bytes_of(pass) * static_cast<float>(pass.units * experts);
  }
  const PassPlan &gate_up = banks[0][kGateUp];
  const int64_t panels = int64_t{experts} * gate_up.units << gate_up.unit_shift;
  const auto idle = [&] { return warps - panels * ceil_div(std::max(columns, 1), size); };
  while (size > kGroup && columns > size / 2 &&
         bytes * static_cast<float>(ceil_div(columns, size / 2)) <=
             kMostBytes * (idle() > 0 ? 3.0F : 1.0F)) {
    size /= 2;
  }
  for (BankPlan &bank : banks) {
    for (PassPlan &pass : bank) {
      pass.visit_shift = std::countr_zero(static_cast<unsigned>(size));
      // Each column adds loads and MMAs. Too high a cost only leaves a few blocks idle.
      pass.cost = bytes_of(pass) * (1.0F + static_cast<float>(std::min(columns, size)) / 16.0F);
    }
  }
  return idle();
}

// Each build has one of three mainloops, with plain weights and, except for blocks, e4m3 ones.
bool has_build(const LayerShape &shape, const Room &room) {
  if (shape.has(Mainloop::blocks)) {
    return !shape.has(Mainloop::e4m3) && !shape.has(Mainloop::dequantize) &&
           !shape.has(Mainloop::expand);
  }
  return !shape.has(Mainloop::expand) || (room.expands && !shape.has(Mainloop::dequantize));
}

// Of a visit. The builds for rarer mainloops take one group.
int most_columns(const LayerShape &shape, int usual) {
  return shape.has(Mainloop::blocks) || shape.has(Mainloop::expand) ? kGroup : usual;
}

// Every block routes all tokens, which pays only while that takes less than a launch.
void plan_routing(const LayerShape &shape, const Batch &batch, Plan &plan) {
  constexpr int kMostSteps = 176; // with a token for each warp: top-8 of 224 experts
  const int keys = ceil_div(shape.logits, 32) * (shape.routes_in_registers ? 1 : 2); // of a lane
  const int most_tokens = (batch.top_k + 8) * (keys + 4) <= kMostSteps ? kMmaWarps : kMmaWarps / 2;
  if (batch.has_ids || shape.token_types > RouterPlan::kMostTypes || batch.tokens > most_tokens) {
    return;
  }
  const int words =
      shape.logits + (shape.routes_in_registers ? 0 : shared_router_words(shape.logits));
  plan.routing_bytes = round_up(words * 4 + 16, 16);
  plan.routing_warps =
      std::min({batch.tokens, kMmaWarps, kMmaWarps * plan.staging_bytes / plan.routing_bytes});
}

// Every route must have an expert here. Two to one expert load it twice, so that must be rare.
bool visits_by_route(const LayerShape &shape, const Batch &batch, const Plan &plan) {
  constexpr int kFewestExpertsPerRoute = 16;
  return plan.routing_warps > 0 && plan.routing_warps < kMmaWarps && !batch.has_types &&
         !shape.banks[1].present() && shape.routes_to_banks &&
         (batch.tokens - 1) * batch.top_k * kFewestExpertsPerRoute <= shape.experts;
}

RouterTiles plan_router_tiles(const LayerShape &shape, const Batch &batch, const Plan &plan) {
  if (!batch.has_router_input || !batch.router_input_in_pieces || shape.router_value_bytes == 0 ||
      plan.routing_warps == 0 || batch.tokens * shape.logits > Counters::kLogits) {
    return {};
  }
  const int token_tiles = ceil_div(batch.tokens, kGroup);
  RouterTiles tiles;
  tiles.rows =
      std::min(ceil_div(shape.logits, std::max(plan.shares / token_tiles, 1)), kRouterRows);
  tiles.row_tiles = ceil_div(shape.logits, tiles.rows);
  tiles.count = tiles.row_tiles * token_tiles;
  tiles.segment_bytes = linear::segment_bytes(shape.router_inputs * 2, shape.router_value_bytes);
  // An odd number of K tiles apart, two rows take all banks.
  const int widening = shape.router_value_bytes / 2;
  const int room =
      plan.staging_bytes / (tiles.rows + std::min(batch.tokens, kGroup)) / linear::kKtileBytes;
  const int most_ktiles = (room - 1 + room % 2) / widening;
  if (most_ktiles < 1) {
    return {};
  }
  const int ktiles = tiles.segment_bytes / linear::kKtileBytes;
  const int chunk = ceil_div(ktiles, ceil_div(ktiles, most_ktiles));
  tiles.chunk_bytes = chunk * linear::kKtileBytes;
  tiles.pitch = (chunk * widening | 1) * linear::kKtileBytes;
  return tiles;
}

} // namespace

Load largest_load(const LayerShape &shape, int tokens, int top_k) {
  constexpr int kMostActivationBytes = 16 << 20; // they are blanked for every call
  int widest = 1;
  for (const BankShape &bank : shape.banks) {
    widest = std::max(widest, bank.width * size_of(bank.unquantized(DType::bf16)));
  }
  const int rows = std::min(kMostActivationBytes / widest, kMostRoutes);
  tokens = std::min({tokens, kMostTokens, rows});
  return {tokens, std::min(tokens * top_k, rows)};
}

std::optional<Plan> plan_decode(const LayerShape &shape, const Batch &batch, const Room &room) {
  if (batch.from_exchange || !has_build(shape, room) || shape.experts > kMostExperts ||
      room.sms <= kMostBanks ||
      largest_load(shape, batch.tokens, batch.top_k).routes < batch.routes()) {
    return std::nullopt;
  }
  constexpr int kMostCombinedBytes = 2 << 20; // of the routes' outputs, which are blanked too
  const int rows = batch.routes() + batch.tokens;
  const int counts_bytes = round_up(shape.experts, 32) * 4;
  const int lists_bytes = std::max(counts_bytes + round_up(rows * 6, 16), kOverrunBytes);
  Plan plan{.shares = std::min(room.sms, Counters::kShares),
            .tokens = batch.tokens,
            .top_k = batch.top_k,
            .combines = shape.normalized == 0 && rows * shape.hidden * 2 <= kMostCombinedBytes,
            .ring_bytes = ring_bytes_for(batch, room.shared_bytes - kFixedBytes - lists_bytes)};
  plan.stage_bytes = std::min(kStageBytes, plan.ring_bytes * 2 / 7);
  plan.weights_offset = plan.counts_offset() + counts_bytes;
  plan.experts_offset = plan.weights_offset + rows * 4;
  plan.shared_bytes = plan.counts_offset() + lists_bytes;
  plan.staging_bytes = plan.ring_bytes / (kMmaWarps + 1) / 128 * 128;
  const int most_visits = std::min(batch.routes(), shape.experts + batch.routes() / kGroup);
  for (int index = 0; index < kMostBanks; ++index) {
    for (int pass = 0; pass < kPasses && shape.banks[index].present(); ++pass) {
      plan.passes[index][pass] = plan_pass(shape, index, pass, room, plan.ring_bytes);
      if (most_visits * plan.passes[index][pass].units > kMostUnits) {
        return std::nullopt;
      }
    }
  }
  const int columns = most_columns(shape, room.columns);
  const int64_t idle =
      plan_visits(shape.experts, batch.routes() / shape.logits, columns,
                  int64_t{plan.shares} * kMmaWarps, std::span(plan.passes).first(kSharedBank));
  plan_visits(1, batch.tokens, columns, idle, std::span(plan.passes).last(1));
  plan.visit_shift = plan.passes[0][kGateUp].visit_shift;
  plan_routing(shape, batch, plan);
  plan.by_route = visits_by_route(shape, batch, plan);
  plan.routing_offset = plan.counts_offset() - plan.routing_warps * plan.routing_bytes;
  plan.router = plan_router_tiles(shape, batch, plan);
  return plan;
}

bool is_crowded(const LayerShape &shape, const Batch &batch, int sms) {
  // From about 7 on, a third of the visits need a second group of columns. Lossless weights hide
  // that, and so lose only once experts need a second visit. Blocks have a slower GEMM.
  const BankShape &bank = shape.banks[0];
  const float most = bank.formats[kGateUp].layout == layouts::kLossless ? 24.0F
                     : bank.mainloops[kGateUp] == Mainloop::blocks      ? 10.0F
                                                                        : 7.0F;
  const float routes = routes_per_expert(shape, batch);
  // A grouped GEMM's further launches cost more than a small layer can lose.
  constexpr int64_t kManyWeights = int64_t{64} << 20;
  const bool large = int64_t{bank.experts} * bank.width * shape.hidden >= kManyWeights;
  // It would also leave most SMs idle while a few walk a long K.
  constexpr int kLongRow = 1024;
  const int visits =
      static_cast<int>(std::ceil(routes / static_cast<float>(most_columns(shape, kMostColumns))));
  const bool narrow =
      shape.hidden >= kLongRow && 2 * bank.gate_up_tiles() <= sms / std::max(visits, 1);
  return !narrow && routes >= (large || shape.has_one_mainloop() ? most : 4 * most);
}

void add_launches(const Plan &plan, const LayerShape &shape, const Batch &batch,
                  LayerPlan &launches) {
  if (!batch.has_ids && batch.has_router_input && plan.router.count == 0) {
    launches.push_back({Kernel::router});
  }
  if (!batch.has_ids && plan.routing_warps == 0) {
    launches.push_back({Kernel::route});
  }
  launches.push_back({Kernel::decode});
  if (!plan.combines) {
    plan_norms(shape, batch, launches);
    launches.push_back({Kernel::combine});
  }
}

} // namespace moekern::cuda::decode
