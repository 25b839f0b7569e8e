// Checks of the alignment that align writes and gemm reads.
#pragma once

#include "src/core/tensors.h"

namespace moekern {

int check_block_size(const moekern_alignment &alignment, const Name &name);

// `sorted_ids` must have at least `shortest` cells.
Alignment check_alignment(TensorChecker &checker, const moekern_alignment &alignment,
                          const Name &name, int shortest, Use use);

} // namespace moekern
