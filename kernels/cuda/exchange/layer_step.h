// A layer over an exchange: route and send, sort, all GEMMs, reply, and add the replies.
#pragma once

#include "kernels/cuda/exchange/carrier.h"
#include "kernels/cuda/layer/layer.h"

namespace moekern::cuda {

size_t layer_step_bytes(const CudaLayer &layer, const ExchangeShape &shape, int tokens);

// `own` holds the rank's tokens, however many or few, and all of the scratch memory.
void run_layer_step(const CudaLayer &layer, Carrier &carrier, const Chunk &own);

// Sends the last replies of a step, and returns this rank's. launch_add_replies must follow, if
// there are any `tokens` for it.
Rows swap_replies(Carrier &carrier, ReplyJob job, int tokens, const Stream &stream);

} // namespace moekern::cuda
