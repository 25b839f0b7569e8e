#include "kernels/cuda/experts/sm90/tensor_maps.h"

#include "kernels/cuda/experts/sm90/decode_dequant/plan.h"
#include "kernels/cuda/experts/sm90/decode_fused/plan.h"

#include <algorithm>

namespace moekern::cuda::sm90 {
namespace {

template <class Map> BankMaps map_each(const Bank &bank, Map map) {
  BankMaps maps{};
  std::ranges::transform(matrices_of(bank), maps.of, [&](const Matrix *matrix) {
    const bool mapped = matrix->present() && !is_blocks(matrix->format.layout);
    return mapped ? map(*matrix, int64_t{size_of(matrix->dtype)}) : CUtensorMap{};
  });
  return maps;
}

} // namespace

BankMaps make_gemm_tensor_maps(const Device &device, const Bank &bank) {
  return map_each(bank, [&](const Matrix &matrix, int64_t size) {
    if (is_packed(matrix.format.layout)) {
      constexpr int kRows = packing::kPanelRows;
      return device.map(matrix.data, {{matrix.row_stride, 1, panel_step_bytes(matrix.format)},
                                      {matrix.rows / kRows, matrix.row_stride, kBoxRows / kRows},
                                      {matrix.experts, matrix.expert_stride, 1}});
    }
    const int pass = &matrix == &bank.down ? kDown : kGateUp;
    const int step_cols = kStepBytes / operand_bytes(bank.mainloops()[pass]);
    return device.map(matrix.data, {{matrix.cols * size, 1, step_cols * size_of(matrix.dtype)},
                                    {matrix.rows, matrix.row_stride * size, kBoxRows},
                                    {matrix.experts, matrix.expert_stride * size, 1}});
  });
}

BankMaps make_dequant_tensor_maps(const Device &device, const Bank &bank) {
  return map_each(bank, [&](const Matrix &matrix, int64_t) {
    return is_packed(matrix.format.layout)
               ? CUtensorMap{}
               : device.map(matrix.data, {{matrix.cols, 1, kScaleBlock},
                                          {matrix.rows, matrix.row_stride, packing::kPanelRows},
                                          {matrix.experts, matrix.expert_stride, 1}});
  });
}

BankMaps make_fused_tensor_maps(const Device &device, const Bank &bank) {
  return map_each(bank, [&](const Matrix &matrix, int64_t size) {
    const int64_t steps = ceil_div<int64_t>(matrix.cols * size, kStepBytes);
    return device.map(matrix.data, {{kStepBytes, 1, kStepBytes},
                                    {matrix.rows, matrix.row_stride * size, kSubtileRows},
                                    {steps, kStepBytes, kStageSteps},
                                    {matrix.experts, matrix.expert_stride * size, 1}});
  });
}

CUtensorMap make_output_tensor_map(const Device &device, const Rows &rows) {
  constexpr int kLine = 128;
  const int64_t stride = rows.stride * size_of(rows.dtype);
  return device.map(static_cast<char *>(rows.data) - kPieceRows * stride,
                    {{kLine, 1, kLine},
                     {kPieceRows, stride, kPieceRows},
                     {rows.rows + 1, stride, 1},
                     {stride / kLine, kLine, 2}});
}

} // namespace moekern::cuda::sm90
