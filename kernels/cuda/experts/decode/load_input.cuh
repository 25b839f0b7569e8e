// The warps of the decode kernel that bring each stage its input and its scales. They take the
// stages in turn. Down's input is ready when none of its words is blank.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/experts/decode/shared.cuh"

namespace moekern::cuda::decode {

// For one work.
class InputLoader {
public:
  __device__ InputLoader(const Params &params, const Work &work, const uint16_t *columns, int bank,
                         int pass)
      : layer_(params.plan), work_(work), plan_(params.plan.passes[bank][pass]),
        bank_(params.banks[bank]), input_(bank_.passes[pass].input), pass_(pass),
        columns_(uniform(work.columns)), shift_(shift_of(uniform(work.stage.steps))),
        row_shift_(shift_ + plan_.input_shift) {
    const int route = columns[lane_index()];
    own_row_ = input_.row_of_route.present() ? input_.row_of_route(route) : route;
    const int lane_shift = min(row_shift_ - 4, 5); // of the lanes that a row takes
    own_byte_ = (lane_index() & ((1 << lane_shift) - 1)) * 16;
    own_column_ = lane_index() >> lane_shift;
    columns_at_once_ = kWarpSize >> lane_shift;
  }

  __device__ __forceinline__ void load(Shared &shared, const StageCursor &cursor) const {
    const int number = static_cast<int>(cursor.count) - work_.first_stage;
    const int round = quotient(number, work_.stages);
    const int first_step = uniform(number - round * work_.stages) << shift_;
    const bool scaled = plan_.scaled;
    const int expert = shared.await_expert(layer_, work_);
    const float scale = scaled ? own_scale(expert, round, first_step) : 0.0F;
    char *stage = shared.await_stage(shared.allocated, cursor);
    auto *scales = reinterpret_cast<float *>(stage + work_.stage.scales_offset);
    if (plan_.quantized() && input_.scales != nullptr) {
      copy_scales(scales + kInputScales, first_step);
    }
#pragma unroll 1
    do {
      copy_rows(shared_address(stage), first_step);
    } while (pass_ == kDown && !is_ready(stage));
    if (plan_.quantizes) {
      quantize(stage, scales + kInputScales);
    }
    shared.full[cursor.slot()].arrive_after_copies();
    if (scaled) {
      scales[lane_index()] = scale;
    }
    shared.full[cursor.slot()].arrive_as_warp();
  }

private:
  // A lane has that of a line of a panel.
  __device__ float own_scale(int expert, int round, int first_step) const {
    const int shift = shift_ - plan_.line_shift(); // of the stage's lines
    const int panel =
        work_.first_panel + round * work_.height + min(lane_index() >> shift, work_.height - 1);
    const Weights &weights = bank_.weights[matrix_of(pass_, panel)];
    const unsigned row =
        bank_.passes[pass_].first_row + (panel >> plan_.unit_shift) * packing::kPanelRows;
    const int line = min((first_step >> plan_.line_shift()) + (lane_index() & ((1 << shift) - 1)),
                         plan_.panel_bytes / unsigned{kLineBytes} - 1);
    const Table &table = weights.scales;
    return table.present() ? load_value(table.data, table.dtype,
                                        table.index(expert, row / kScaleBlock) +
                                            line * weights.scale_col_stride)
                           : 1.0F;
  }

  __device__ int operand_rows() const { return groups_for(columns_) * kGroup; }

  __device__ __forceinline__ void copy_rows(uint32_t stage, int first_step) const {
    const StageShape &shape = work_.stage;
    const bool swizzles = plan_.quantized() && !plan_.quantizes;
    const int step_bytes = operand_rows() * kStepBytes;
    const int pitch = swizzles ? kStepBytes : shape.row_pitch;
    const int mask = swizzles ? (kGroup - 1) * 16 : 0;
    const int advance = swizzles ? kRun / kStepBytes * step_bytes : kRun;
    const unsigned stride = input_.stride;
    const unsigned row_bytes = input_.row_bytes - input_.first_byte;
    uint32_t to =
        stage + (swizzles ? shape.operand_offset + own_byte_ / 128U * step_bytes + own_byte_ % 128U
                          : shape.rows_offset + own_byte_);
    const int begin = first_step << plan_.input_shift;
    unsigned place = begin + own_byte_ - input_.first_byte;
    const char *source = input_.data + begin + own_byte_;
#pragma unroll 1
    for (int left = 1 << row_shift_; left > 0;
         left -= kRun, place += kRun, source += kRun, to += advance) {
      const int bytes = place < row_bytes ? 16 : 0;
#pragma unroll 1
      for (int first = 0; first < columns_; first += columns_at_once_) {
        const int column = min(first + own_column_, columns_ - 1);
        copy_16_if(true, (to + column * pitch) ^ (column * 16 & mask),
                   address_now(source, __shfl_sync(kAllLanes, own_row_, column), stride), bytes);
      }
    }
  }

  __device__ __forceinline__ bool is_ready(const char *stage) const {
    const char *rows = stage + work_.stage.rows_offset + own_byte_;
    const int pitch = work_.stage.row_pitch;
    uint32_t largest = 0;
    wait_for_copies();
    __syncwarp();
#pragma unroll 1
    for (int byte = 0; byte < 1 << row_shift_; byte += kRun) {
#pragma unroll 1
      for (int first = 0; first < columns_; first += columns_at_once_) {
        const uint4 words = *reinterpret_cast<const uint4 *>(
            rows + min(first + own_column_, columns_ - 1) * pitch + byte);
        largest = max(max(largest, max(words.x, words.y)), max(words.z, words.w));
      }
    }
    return __all_sync(kAllLanes, largest != kBlank);
  }

  // A lane takes a column.
  __device__ void copy_scales(float *scales, int first_step) const {
    const float *source = input_.scale(own_row_, first_step);
    const int stride = input_.scale_block_stride;
    const int rows = operand_rows();
    scales += lane_index();
#pragma unroll 1
    for (int left = min(1 << shift_, plan_.steps - first_step); left > 0; --left) {
      copy_4_if(lane_index() < rows, scales, source);
      scales += rows;
      source += stride;
    }
  }

  // The warp takes a step of a row at once. A static scale is in its place already.
  __device__ __forceinline__ void quantize(char *stage, float *scales) const {
    constexpr int kAtOnce = 2;
    const StageShape shape = work_.stage;
    const int blocks = columns_ << shift_;
    ScaleRule rule(nullptr, input_.quantization);
    rule.is_static = input_.scales != nullptr;
    rule.value = rule.is_static ? scales[0] : 0.0F;
#pragma unroll 1
    for (int first = 0; first < blocks; first += kAtOnce) {
      int rows[kAtOnce]; // of the operand
      float4 values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int block = min(first + i, blocks - 1);
        const int column = block >> shift_;
        const int step = block - (column << shift_);
        rows[i] = step * operand_rows() + column;
        values[i] = reinterpret_cast<const float4 *>(
            stage + shape.rows_offset + column * shape.row_pitch)[step * kWarpSize + lane_index()];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Quantizer quantizer(__int_as_float(__reduce_max_sync(
                                      kAllLanes, __float_as_int(largest_magnitude(values[i])))),
                                  rule);
        *reinterpret_cast<uint32_t *>(stage + shape.operand_offset + rows[i] * kStepBytes +
                                      (lane_index() * 4 ^ rows[i] % kGroup * 16)) =
            quantizer(values[i]);
        if (!rule.is_static) {
          scales[rows[i]] = quantizer.scale;
        }
      }
    }
  }

  const Plan &layer_;
  const Work &work_;
  const PassPlan &plan_;
  const GemmBank &bank_;
  const Activations &input_;
  int pass_, columns_;
  int shift_;     // of a stage's steps
  int row_shift_; // of the bytes that a row has in a stage
  int own_row_;   // of the input, for the column of this lane's number
  // This lane's piece in the first run of a stage.
  int own_byte_, own_column_, columns_at_once_;
};

__device__ __forceinline__ void load_input(const Params &params, Shared &shared, int loader) {
  StageCursor own{static_cast<unsigned>(loader)};
  WorkReader works(shared);
  works.for_each([&](const Work &work, int bank, int pass) __attribute__((always_inline)) {
    const unsigned end = uniform(work.end_stage);
    const InputLoader input(params, work, works.slot().routes, bank, pass);
    if (pass == kDown || params.plan.passes[bank][pass].quantized()) {
      shared.prepared.wait(0);
    }
#pragma unroll 1
    for (; own.count < end; own.count += kInputLoaders) {
      input.load(shared, own);
    }
  });
  wait_for_copies();
}

} // namespace moekern::cuda::decode
