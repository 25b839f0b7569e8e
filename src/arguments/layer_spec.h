// Checks the options that a layer is created from.
#pragma once

#include "src/arguments/routing.h"

namespace moekern {

// The result points to the caller's type ranges.
LayerSpec read_layer_spec(TensorChecker &checker, const moekern_layer_options *source);

} // namespace moekern
