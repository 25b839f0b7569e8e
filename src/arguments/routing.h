// Checks of routing recipes, and of what a call adds to them.
#pragma once

#include "src/core/tensors.h"

namespace moekern {

// The number of rows of the routing's replica tables, or `fallback` if it has none.
int replicated_experts_or(int fallback, const moekern_routing &given, const Name &name);

// The result points to the caller's type ranges.
Routing read_routing(TensorChecker &checker, const moekern_routing &given, const Name &name,
                     int experts);

// Reads args.token_routing, which may be null, for logits of `tokens` by `experts`.
TokenRouting read_token_routing(TensorChecker &checker, const moekern_token_routing *source,
                                const Routing &routing, const Range &tokens, int experts);

} // namespace moekern
