#include "src/arguments/alignment.h"

namespace moekern {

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
