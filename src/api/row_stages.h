#pragma once

#include "src/core/tensors.h"

namespace moekern {

// Reads all of a combine but its `input` and `weights`, which `call` has already.
void read_combine_terms(TensorChecker &checker, const moekern_combine_args &args,
                        CombineCall &call);

} // namespace moekern
