// The warps of the grouped GEMM that gather token rows.
#pragma once

#include "kernels/cuda/experts/sm90/gemm/scheduler.cuh"

namespace moekern::cuda::sm90 {

// Copies the tile's token rows and their scales into the stages. Where there is no route a stage
// holds a spare row or stale bytes, which only reach outputs that are never stored.
template <DType kType, StageShape kShape = StageShape{}, class Params>
__device__ void gather_tile(const Params &params, GemmShared &shared, const Work &work,
                            unsigned thread, StageCursor &stage) {
  constexpr int kRowsAtOnce = kGatherThreads / 8;
  constexpr int kCopies = kShape.routes / kRowsAtOnce;
  constexpr int kRoundSteps = kShape.steps > 2 ? kShape.steps : 2;
  constexpr int kRoundBytes = kRoundSteps * kStepBytes;
  constexpr bool kMayStartLate = kHasRecipes<Params> && size_of(kType) == 1;
  const GemmBank &bank = bank_of(params, work);
  const Pass &pass = bank.passes[work.pass];
  const Activations &input = pass.input;
  // A shuffle keeps these in registers: ptxas would read them from constant memory at every use.
  const int steps = uniform(round_up(pass.steps, int{kShape.steps}));
  const int padding = steps - pass.steps;
  const int count = uniform(work.count);
  int bytes_left = uniform(input.row_bytes) - static_cast<int>(thread % 8 * 16);
  const int width = kMayStartLate ? uniform(input.row_bytes - input.first_byte) : 0;

  int rows[kCopies];
  find_rows<kRowsAtOnce>(params, input, work, thread / 8, rows);
  const float *token_scales[2];
  int scale_stride = 0;
  if constexpr (has_e4m3_tokens(kType)) {
    int scale_rows[2];
    find_rows<kGatherThreads>(params, input, work, thread, scale_rows);
    token_scales[0] = input.scale(max(scale_rows[0], 0), 0);
    token_scales[1] = input.scale(max(scale_rows[1], 0), 0);
    scale_stride = uniform(input.scale_block_stride);
  }
  // One that is written by now: of activations, only the tile's own are sure to be.
  const int spare_row = input.row_of_route.present() ? 0 : work.first;
  const char *sources[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    sources[i] = address_now(input.data + thread % 8 * 16, max(rows[i], spare_row), input.stride);
  }
  await_activations(params, bank, work);

  // Every instruction here takes an issue slot from the MMA warps. So the steps of a round share
  // their addresses, and differ by constants.
#pragma unroll 1
  for (int left = steps; left > 0;) {
#pragma unroll
    for (int step = 0; step < kRoundSteps; ++step) {
      const int offset = step * kStepBytes;
      const uint32_t destination =
          shared_address(&shared.stages[stage.slot()]) + kShape.tokens_offset() +
          step % kShape.steps * kShape.step_bytes() + swizzled(thread / 8, thread % 8);
      if (step % kShape.steps == 0) {
        shared.empty[stage.slot()].wait(stage.phase() - 1);
      }
      // Outside K the weights are finite, but a stale NaN would still spoil the sum.
      const int bytes =
          bytes_left > offset && (!kMayStartLate || bytes_left <= width + offset) ? 16 : 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int fewest = i < 4 ? i / 2 * kRouteStep : i / 4 * 2 * kRouteStep; // few predicates
        copy_16_if(i < 2 || fewest < count, destination + i * kRowsAtOnce * kStepBytes,
                   sources[i] + offset, bytes);
      }
      if constexpr (has_e4m3_tokens(kType)) {
#pragma unroll
        for (int i = 0; i < ceil_div(kShape.routes, kGatherThreads); ++i) {
          const int route = i * kGatherThreads + thread;
          const int place = step % kShape.steps * kShape.routes + i * kGatherThreads +
                            (kType == kExpanded ? scale_place(thread) : thread);
          const bool inside = step % kShape.steps == 0 || left - step % kShape.steps > padding;
          copy_4_if(route < count && inside, &shared.scales[stage.slot()].tokens[place],
                    token_scales[i]);
          token_scales[i] += scale_stride;
        }
      }
      if ((step + 1) % kShape.steps != 0) {
        continue;
      }
      shared.full[stage.slot()].arrive_after_copies();
      stage.advance();
      if ((left -= kShape.steps) == 0) {
        return;
      }
    }
    bytes_left -= kRoundBytes;
#pragma unroll
    for (const char *&source : sources) {
      source += kRoundBytes;
    }
  }
}

// They arrive with the tile's first stage, so that its epilogue need not wait for memory.
__device__ inline void gather_output_weights(const GemmJob &job, const Pass &pass,
                                             GemmShared &shared, const Work &work,
                                             const WorkCursor &cursor, unsigned thread) {
  const float *weights[kTileRoutes / kGatherThreads];
#pragma unroll
  for (int i = 0; i < kTileRoutes / kGatherThreads; ++i) {
    weights[i] = find_weight(job, pass, work, i * kGatherThreads + thread);
  }
  const WorkCursor earlier{cursor.count - kStages}; // had the same place
  shared.stored[earlier.slot()].wait(earlier.phase());
#pragma unroll
  for (int i = 0; i < kTileRoutes / kGatherThreads; ++i) {
    copy_4_if(weights[i] != nullptr, shared.output_weights(work) + i * kGatherThreads + thread,
              weights[i]);
  }
}

template <DType kType, class Params>
__device__ void gather_tokens(const Params &params, GemmShared &shared, unsigned thread) {
  StageCursor stage;
  for (WorkCursor cursor;; cursor.advance()) {
    const Work work = await_work(shared, cursor);
    if (work.pass == kNoMoreWork) {
      wait_for_copies();
      return;
    }
    if constexpr (kHasRecipes<Params> && !has_e4m3_tokens(kType)) {
      if (const Pass &pass = bank_of(params, work).passes[work.pass]; pass.weighs_outputs()) {
        gather_output_weights(params, pass, shared, work, cursor, thread);
      }
    }
    if constexpr (kType == kDequantized) {
      const Format &format = bank_of(params, work).passes[work.pass].format;
      const int steps = uniform(dequant_stage(format.layout, work.count).steps);
      if (steps == kLowStage.steps) {
        gather_tile<kType, kLowStage>(params, shared, work, thread, stage);
        continue;
      }
      if (steps == kMiddlingStage.steps) {
        gather_tile<kType, kMiddlingStage>(params, shared, work, thread, stage);
        continue;
      }
    }
    if constexpr (kType == kExpanded) {
      if (uniform(work.count) <= kLowExpandedStage.routes) {
        gather_tile<kType, kLowExpandedStage>(params, shared, work, thread, stage);
        continue;
      }
    }
    gather_tile<kType>(params, shared, work, thread, stage);
  }
}

} // namespace moekern::cuda::sm90
