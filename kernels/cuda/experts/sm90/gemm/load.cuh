// The thread of the grouped GEMM that loads weights.
#pragma once

#include "kernels/cuda/experts/sm90/gemm/scheduler.cuh"

namespace moekern::cuda::sm90 {

template <DType kType, class Params> class WeightLoader {
public:
  __device__ WeightLoader(const Params &params, GemmShared &shared)
      : params_(params), shared_(shared) {}

  // A tile is drawn only once the last is loaded, so it goes to the CTA that frees up first. The
  // stages in the ring cover the time that it takes.
  __device__ void run() {
    TileScheduler<Params> scheduler(params_, shared_);
    for (Work work = scheduler.post_work(); work.pass != kNoMoreWork;
         work = scheduler.post_work()) {
      if constexpr (kType == kExpanded) {
        load_expanded(work);
      } else if constexpr (kType != kDequantized) {
        load_boxes(work);
      } else if (pass_of(work).format.layout == layouts::kLossless) {
        load_lossless(work);
      } else {
        load_steps(work);
      }
    }
    wait_for_copies();
  }

private:
  static constexpr bool kRecipes = kHasRecipes<Params>;
  static constexpr bool kMayStartLate = kRecipes && size_of(kType) == 1;

  // Walks along the scales of one box.
  struct ScaleSource {
    const char *next = nullptr;
    int stride = 0;
    DType dtype = DType::none;

    __device__ void fetch(float &destination, bool advances) {
      fetch_scale_if<kRecipes>(true, &destination, next, dtype);
      next += advances ? stride : 0;
    }
  };

  __device__ const Pass &pass_of(const Work &work) const {
    return bank_of(params_, work).passes[work.pass];
  }
  __device__ const Weights &weights_of(const Work &work, int box) const {
    return bank_of(params_, work).weights[matrix_of(work, box)];
  }
  __device__ const CUtensorMap &map_of(const Work &work, int box) const {
    return params_.maps[bank_index<Params>(work)].of[matrix_of(work, box)];
  }
  __device__ int first_row(const Work &work, int box) const {
    return opaque(box_row(work, box) - (kMayStartLate ? pass_of(work).first_row : 0));
  }

  __device__ ScaleSource scales_of(const Work &work, int box) const {
    const Weights &weights = weights_of(work, box);
    const DType dtype = kRecipes ? weights.scales.dtype : DType::f32;
    const int row = min(box_row(work, box), pass_of(work).channels - 1);
    return {static_cast<const char *>(weights.scales.data) +
                weights.first_scale(work.expert, row) * size_of(dtype),
            opaque(weights.scale_col_stride * size_of(dtype)), dtype};
  }

  __device__ void fetch_scales(ScaleSource (&sources)[2], bool advances) {
    sources[0].fetch(shared_.scales[stage_.slot()].weights[0], advances);
    sources[1].fetch(shared_.scales[stage_.slot()].weights[1], advances);
    shared_.full[stage_.slot()].arrive_after_copies();
  }

  // Waits until the next stage is free, and returns the barrier that counts its bytes.
  __device__ Barrier &begin_stage(int bytes) {
    Barrier &full = shared_.full[stage_.slot()];
    shared_.empty[stage_.slot()].wait(stage_.phase() - 1);
    full.arrive_expecting(bytes);
    return full;
  }

  __device__ void load_boxes(const Work &work) {
    const int start = kMayStartLate ? -pass_of(work).first_col : 0;
    const int end = start + pass_of(work).steps * kStepBytes;
    const uint64_t policy = cache_policy(work.reads_weights_once);
    const int first = work.shares_weights ? cluster_rank() : 0;
    const CUtensorMap &first_map = map_of(work, first);
    const CUtensorMap &second_map = map_of(work, 1);
    const int rows[2] = {first_row(work, first), first_row(work, 1)};
    [[maybe_unused]] ScaleSource scales[2];
    if constexpr (kType == DType::e4m3) {
      scales[0] = scales_of(work, 0);
      scales[1] = scales_of(work, 1);
    }
#pragma unroll 1
    for (int byte = start; byte < end; byte += kStepBytes, stage_.advance()) {
      Stage &stage = shared_.stages[stage_.slot()];
      Barrier &full = begin_stage(sizeof(stage.weights));
      if (work.shares_weights) {
        load_box_for_pair(stage.weights[first], first_map, {byte, rows[0], work.expert}, full,
                          policy);
      } else {
        load_box(stage.weights[0], first_map, {byte, rows[0], work.expert}, full, policy);
        load_box(stage.weights[1], second_map, {byte, rows[1], work.expert}, full, policy);
      }
      if constexpr (kType == DType::e4m3) {
        fetch_scales(scales, true);
      }
    }
  }

  // A stage holds one step, whatever the routes. So the CTAs of a pair keep step, and can share.
  __device__ void load_lossless(const Work &work) {
    constexpr int kBytes = kBoxPanels * packing::kLosslessStepBytes; // of a box
    constexpr int kStride = box_elements(packing::kLosslessStepBytes);
    static_assert(kBytes % 128 == 0); // as TMA wants of a destination
    const int end = pass_of(work).steps * kStride;
    const uint64_t policy = cache_policy(work.reads_weights_once);
    const int first = work.shares_weights ? cluster_rank() : 0;
    const CUtensorMap &first_map = map_of(work, first);
    const CUtensorMap &second_map = map_of(work, 1);
    const int panels[2] = {first_row(work, first) / packing::kPanelRows,
                           first_row(work, 1) / packing::kPanelRows};
#pragma unroll 1
    for (int column = 0; column < end; column += kStride, stage_.advance()) {
      char *to = shared_.stages[stage_.slot()].weights[0];
      Barrier &full = begin_stage(2 * kBytes);
      if (work.shares_weights) {
        load_box_for_pair(to + first * kBytes, first_map, {column, panels[0], work.expert}, full,
                          policy);
      } else {
        load_box(to, first_map, {column, panels[0], work.expert}, full, policy);
        load_box(to + kBytes, second_map, {column, panels[1], work.expert}, full, policy);
      }
      full.arrive();
    }
  }

  __device__ void load_expanded(const Work &work) {
    const int bytes = panel_step_bytes(pass_of(work).format);
    const int stride = opaque(box_elements(bytes));
    const int box_bytes = opaque(kBoxPanels * bytes);
    const int at_once = expand_stage(work.count).steps;
    const uint64_t policy = cache_policy(work.reads_weights_once);
    const CUtensorMap *maps[2] = {&map_of(work, 0), &map_of(work, 1)};
    const int panels[2] = {first_row(work, 0) / packing::kPanelRows,
                           first_row(work, 1) / packing::kPanelRows};
#pragma unroll 1
    for (int left = pass_of(work).steps, column = 0; left > 0; stage_.advance()) {
      const int steps = min(left, at_once);
      Barrier &full = begin_stage(steps * 2 * box_bytes);
      char *to = shared_.stages[stage_.slot()].weights[0];
#pragma unroll 1
      for (const int end = left - steps; left > end; --left, column += stride) {
#pragma unroll
        for (int box = 0; box < 2; ++box, to += box_bytes) {
          load_box(to, *maps[box], {column, panels[box], work.expert}, full, policy);
        }
      }
    }
  }

  __device__ void load_steps(const Work &work) {
    const Pass &pass = pass_of(work);
    const Format format = pass.format;
    const bool packed = is_packed(format.layout);
    const int steps = opaque(pass.steps);
    const int at_once = dequant_stage(format.layout, work.count).steps;
    const int bytes = opaque(packed ? packing::record_bytes(format) + packing::kValueBytes
                                    : panel_step_bytes({layouts::kE4m3}));
    const int box_bytes = opaque(kBoxPanels * bytes);
    const uint64_t policy = cache_policy(work.reads_weights_once);
    const CUtensorMap *maps[2] = {&map_of(work, 0), &map_of(work, 1)};
    int rows[2] = {first_row(work, 0), first_row(work, 1)};
    int strides[2] = {packing::kStepCols, packing::kStepCols};
    ScaleSource scales[2];
    if (packed) { // see make_gemm_tensor_maps
      rows[0] /= unsigned{packing::kPanelRows};
      rows[1] /= unsigned{packing::kPanelRows};
      // Steps without a record start early, so that values always land in the same place.
      strides[1] = box_elements(bytes);
      strides[0] = format.coarse ? box_elements(packing::kValueBytes) : strides[1];
    } else {
      scales[0] = scales_of(work, 0);
      scales[1] = scales_of(work, 1);
    }
#pragma unroll 1
    for (int step = 0, column = -pass.first_col; step < steps; stage_.advance()) {
      const int end = step + at_once;
      Barrier &full = begin_stage(at_once * 2 * box_bytes);
#pragma unroll 1
      for (char *to = shared_.stages[stage_.slot()].weights[0]; step < end; ++step) {
#pragma unroll
        for (int box = 0; box < 2; ++box, to += box_bytes) {
          load_box(to, *maps[box], {column, rows[box], work.expert}, full, policy);
        }
        column += step % 2 == 0 ? strides[0] : strides[1];
      }
      if (packed) {
        full.arrive();
      } else {
        fetch_scales(scales, step * packing::kStepCols % kScaleBlock == 0);
      }
    }
  }

  const Params &params_;
  GemmShared &shared_;
  StageCursor stage_;
};

} // namespace moekern::cuda::sm90
