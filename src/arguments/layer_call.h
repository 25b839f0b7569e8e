// Checks the arguments of one run of a layer.
#pragma once

#include "src/core/tensors.h"

namespace moekern {

LayerCall read_layer_call(TensorChecker &checker, const LayerSpec &spec,
                          const moekern_layer_args &args);

} // namespace moekern
