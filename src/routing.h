// Checks of routing recipes, and of what a call adds to them.
#pragma once

#include "src/fixed_list.h"
#include "src/tensors.h"

namespace moekern {

using TypeRanges = FixedList<ExpertRange, MOEKERN_MAX_EXPERTS>;

// The number of rows of the routing's replica tables, or `fallback` if it has none.
int replicated_experts_or(int fallback, const moekern_routing &given, const Name &name);

// The result points to `type_ranges`, which this fills.
Routing read_routing(TensorChecker &checker, const moekern_routing &given, const Name &name,
                     int experts, TypeRanges &type_ranges);

// Reads args.token_routing, which may be null, for logits of `tokens` by `experts`.
TokenRouting read_token_routing(TensorChecker &checker, const moekern_token_routing *source,
                                const Routing &routing, const Range &tokens, int experts);

} // namespace moekern
