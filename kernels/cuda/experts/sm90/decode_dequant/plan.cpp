#include "kernels/cuda/experts/sm90/decode_dequant/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace moekern::cuda::sm90 {
namespace {

constexpr int kFewestStages = 2;
constexpr int kUsableBytes = kMostSharedBytes - 4 * 1024; // a block of combine beside it takes 1 KB

bool suits(const LayerShape &shape, int tokens, int top_k, int sms) {
  constexpr int kWidest = 32768; // keeps the dividers exact
  const BankShape &routed = shape.banks[0];
  const BankShape &shared = shape.banks[kSharedBank];
  const auto fits = [](const BankShape &bank) {
    return bank.runs_only(Mainloop::dequantize) &&
           std::ranges::count(bank.formats, layouts::kLossless, &Format::layout) == 0;
  };
  return fits(routed) && routed.experts == shape.experts &&
         (!shared.present() || (fits(shared) && sms > 1)) && tokens <= kMostDequantTokens &&
         tokens * top_k <= kMostDequantRoutes &&
         std::max({shape.hidden, routed.width, shared.width}) <= kWidest;
}

Format bulkiest_format(const LayerShape &shape) {
  const BankShape &shared = shape.banks[kSharedBank];
  const auto &first = shape.banks[0].formats;
  const auto &second = shared.present() ? shared.formats : first;
  return std::ranges::max({first[kGateUp], first[kDown], second[kGateUp], second[kDown]}, {},
                          ktile_bytes);
}

// In proportion to the rows that are likely to be read.
int blocks_for_shared(const LayerShape &shape, int tokens, int top_k, int sms) {
  const auto experts = static_cast<float>(shape.experts);
  const auto routes = static_cast<float>(tokens * top_k);
  const float visits =
      std::max(-experts * std::expm1(-routes / experts), routes / kMostVisitRoutes);
  const float routed = visits * static_cast<float>(shape.banks[0].width);
  const auto shared =
      static_cast<float>(ceil_div(tokens, kMostVisitRoutes) * shape.banks[kSharedBank].width);
  return std::min(static_cast<int>(std::ceil(static_cast<float>(sms) * shared / (shared + routed))),
                  sms - 1);
}

DequantPart plan_part(int hidden, const BankShape &bank, int first_block, int blocks) {
  const auto units = [](int rows) {
    return UnitPlan{rows / packing::kPanelRows, Divider(rows / packing::kPanelRows)};
  };
  return {first_block, blocks, Divider(blocks), {units(bank.width), units(hidden)}};
}

// For as many visits as one share can touch.
int64_t resident_bytes(const DequantPlan &plan, int hidden, const BankShape &bank, int routes,
                       int blocks) {
  const int visits = std::min(routes, bank.experts + (routes - 1) / plan.visit_routes());
  const int steps = ceil_div(std::max(hidden, bank.first_channel + bank.width), packing::kStepCols);
  return int64_t{std::min(ceil_div(visits, blocks) + 1, visits)} * plan.visit_routes() *
         resident_pitch(steps);
}

} // namespace

HeadStart plan_head_start(const Matrix &up, int blocks) {
  constexpr int kLine = 128;
  constexpr int64_t kMostBytes = 4096; // over all routes and blocks, what some 2 us can fetch
  const int64_t stride = packing::unbroken_bytes(up) / blocks / kLine * kLine;
  return {static_cast<int>(std::min(kMostBytes, stride)), stride};
}

std::optional<DequantPlan> plan_decode_dequant(const LayerShape &shape, int tokens, int top_k,
                                               int sms) {
  // With e4m3 the grouped GEMM is bound by memory alone, and so catches up early.
  constexpr int kMostUnpackedTokens = 4;
  if (!suits(shape, tokens, top_k, sms)) {
    return std::nullopt;
  }
  const Format format = bulkiest_format(shape);
  if (!is_packed(format.layout) && tokens > kMostUnpackedTokens) {
    return std::nullopt;
  }
  DequantPlan plan{.blocks = sms,
                   .visit_shift = static_cast<int>(std::bit_width(
                       static_cast<unsigned>(std::min(tokens, kMostVisitRoutes) - 1))),
                   .mask_words = ceil_div(tokens * top_k, 32),
                   .ktile_pitch = ktile_bytes(format)};
  int64_t rows_bytes = 0;
  int first_block = 0;
  if (const BankShape &shared = shape.banks[kSharedBank]; shared.present()) {
    first_block = blocks_for_shared(shape, tokens, top_k, sms);
    plan.parts[1] = plan_part(shape.hidden, shared, 0, first_block);
    rows_bytes = resident_bytes(plan, shape.hidden, shared, tokens, first_block);
  }
  plan.parts[0] = plan_part(shape.hidden, shape.banks[0], first_block, sms - first_block);
  rows_bytes = std::max(rows_bytes, resident_bytes(plan, shape.hidden, shape.banks[0],
                                                   tokens * top_k, sms - first_block));

  const int masks_bytes = round_up(shape.experts * plan.mask_words * size_of(DType::i32), 16);
  const int64_t ring_bytes = kUsableBytes - kDequantFixedBytes - rows_bytes - masks_bytes;
  if (ring_bytes < int64_t{kFewestStages} * plan.stage_bytes()) {
    return std::nullopt;
  }
  plan.stages = std::min(static_cast<int>(ring_bytes) / plan.stage_bytes(), kMostDequantStages);
  plan.rows_offset = kDequantFixedBytes + plan.stages * plan.stage_bytes();
  plan.masks_offset = plan.rows_offset + static_cast<int>(rows_bytes);
  plan.shared_bytes = plan.masks_offset + masks_bytes;
  return plan;
}

} // namespace moekern::cuda::sm90
