#pragma once

#include "kernels/plan.h"

#include <string>

namespace moekern {

// As moekern_layer_plan gives it.
std::string text_of(const LayerPlan &plan);

} // namespace moekern
