#include "src/recipes.h"

#include "src/structs.h"

#include <cmath>

namespace moekern {
namespace {

void check_scale_block(size_t side, const Name &name) {
  if (side != 0 && side != kScaleBlock) {
    fail(MOEKERN_STATUS_UNSUPPORTED,
         {name, " is ", side, ", but this release runs only scale blocks of ", kScaleBlock});
  }
}

} // namespace

MatrixRule like_gate(const Matrix &gate) {
  return {{gate.dtype},
          exactly(gate.experts, "the gate's expert count"),
          exactly(gate.rows, "the gate's output count"),
          exactly(gate.cols, "the gate's input count")};
}

Matrix read_matrix(TensorChecker &checker, const moekern_matrix *source, const Name &name,
                   const MatrixRule &rule) {
  const moekern_matrix given = read_struct(source, name);
  const bool scaled = check_enum(given.encoding, name / "encoding", MOEKERN_ENCODING_SCALED,
                                 "MOEKERN_ENCODING_*") == MOEKERN_ENCODING_SCALED;
  check_scale_block(given.block_rows, name / "block_rows");
  check_scale_block(given.block_cols, name / "block_cols");
  checker.check_supported(given.values, name / "values");
  const Tensor values = checker.tensor(given.values, name / "values", rule.dtypes,
                                       {rule.experts, rule.rows, rule.cols}, kReadWide);
  if (scaled != (values.dtype == DType::e4m3)) {
    refuse({name / "encoding", " is ", given.encoding, " and ", name / "values" / "dtype", " is ",
            values.dtype, ", but e4m3 values, and no others, go with MOEKERN_ENCODING_SCALED"});
  }
  Matrix matrix{.data = values.data,
                .dtype = values.dtype,
                .experts = values.shape[0],
                .rows = values.shape[1],
                .cols = values.shape[2],
                .expert_stride = values.strides[0],
                .row_stride = values.strides[1]};
  if (!scaled) {
    check_absent(given.scales, name / "scales", "with MOEKERN_ENCODING_PLAIN");
    return matrix;
  }
  const Tensor scales =
      checker.tensor(given.scales, name / "scales", {DType::f32},
                     {exactly(matrix.experts, "the values' expert count"),
                      exactly(ceil_div(matrix.rows, kScaleBlock), "the count of row blocks"),
                      exactly(ceil_div(matrix.cols, kScaleBlock), "the count of column blocks")},
                     kRead);
  matrix.scales = static_cast<const float *>(scales.data);
  matrix.scale_expert_stride = scales.strides[0];
  matrix.scale_row_stride = scales.strides[1];
  matrix.scale_col_stride = 1;
  return matrix;
}

void check_activation(int activation, const Name &name) {
  check_enum(activation, name, MOEKERN_ACTIVATION_SILU, "MOEKERN_ACTIVATION_*");
}

Routing read_routing(TensorChecker &checker, const moekern_routing *source, const Name &name,
                     int experts) {
  const moekern_routing given = read_struct(source, name);
  Routing routing;
  routing.score = static_cast<Score>(
      check_enum(given.score, name / "score", MOEKERN_SCORE_SIGMOID, "MOEKERN_SCORE_*"));
  routing.group_rank = static_cast<GroupRank>(check_enum(
      given.group_rank, name / "group_rank", MOEKERN_GROUP_RANK_MAX, "MOEKERN_GROUP_RANK_*"));
  routing.renormalize = static_cast<Renormalize>(check_enum(
      given.renormalize, name / "renormalize", MOEKERN_RENORMALIZE_OFF, "MOEKERN_RENORMALIZE_*"));

  routing.groups = given.groups == 0 ? 1 : given.groups;
  if (routing.groups < 0 || experts % routing.groups != 0) {
    refuse({name / "groups", " is ", given.groups,
            ", but must be a positive divisor of the expert count ", experts});
  }
  routing.top_groups = check_count_or(routing.groups, given.top_groups, name / "top_groups",
                                      {1, routing.groups, "the number of groups"});
  routing.top_k = check_count(given.top_k, name / "top_k", kTopK);
  check_count(
      given.top_k, name / "top_k",
      {1, experts / routing.groups * routing.top_groups, "the number of experts that compete"});

  if (!std::isfinite(given.scale)) {
    refuse({name / "scale", " is ", std::to_string(given.scale), ", but must be finite"});
  }
  routing.scale = given.scale == 0.0F ? 1.0F : given.scale;

  if (present(given.bias)) {
    const Tensor bias = checker.tensor(given.bias, name / "bias", {DType::f32},
                                       {exactly(experts, "the expert count")}, kRead);
    routing.bias = static_cast<const float *>(bias.data);
  }
  return routing;
}

int check_block_size(const moekern_alignment &alignment, const Name &name) {
  return check_count(alignment.block_size, name / "block_size",
                     {1, MOEKERN_MAX_BLOCK_SIZE, "routes per block"});
}

Alignment check_alignment(TensorChecker &checker, const moekern_alignment &alignment,
                          const Name &name, int shortest, Use use) {
  const int block_size = check_block_size(alignment, name);
  const auto cells = [&](const moekern_tensor &view, const char *field, const Range &length) {
    return checker.tensor(view, name / field, {DType::i32}, {length}, use);
  };
  const Tensor sorted =
      cells(alignment.sorted_ids, "sorted_ids",
            {shortest, MOEKERN_MAX_ALIGNMENT_LENGTH, "see moekern_align_lengths"});
  const Tensor blocks = cells(alignment.block_experts, "block_experts",
                              {ceil_div(sorted.shape[0], block_size), MOEKERN_MAX_ALIGNMENT_LENGTH,
                               "at least one for each block of sorted_ids"});
  const Tensor count = cells(alignment.padded_count, "padded_count", exactly(1, "the length"));
  return {.sorted_ids = static_cast<int32_t *>(sorted.data),
          .block_experts = static_cast<int32_t *>(blocks.data),
          .padded_count = static_cast<int32_t *>(count.data),
          .sorted_length = sorted.shape[0],
          .block_count = blocks.shape[0],
          .block_size = block_size};
}

} // namespace moekern
