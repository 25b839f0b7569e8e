// The entry that all calls without a workspace share.
#pragma once

#include "src/api/context.h"
#include "src/core/edge.h"
#include "src/core/structs.h"
#include "src/core/tensors.h"

namespace moekern {

// `stage` checks the arguments and hands them to the back end.
template <class Args>
moekern_status run_stage(void (*stage)(Backend &, TensorChecker &, const Args &, void *),
                         moekern_context context, const Args *args, void *stream,
                         moekern_error *error) {
  return guarded(error, [&] {
    const auto owner = find<Context>(context);
    owner->check_stream(stream);
    TensorChecker checker(*owner->backend);
    stage(*owner->backend, checker, read_struct(args, kArgs), stream);
  });
}

} // namespace moekern
