// Which of Hopper's kernels run a batch, and the grid of the grouped GEMM.
#pragma once

#include "kernels/cuda/experts/job.h"
#include "kernels/cuda/layer/plan.h"

namespace moekern::cuda::sm90 {

// One of the two decode kernels if the batch suits it. Else the sort, and the grouped GEMM once for
// each mainloop. Then combine, where that is still to do.
void plan_experts(const LayerShape &shape, const Batch &batch, int sms, LayerPlan &plan);

// Whether the shared expert has a mainloop to itself, and so a launch. That comes first, and as it
// has few tiles, the next may run beside it.
bool launches_shared_alone(const LayerShape &shape, const Batch &batch);

// `channels` is the width of the last pass, and `columns` counts the tile columns of both. Where
// `routes` are only likely, `most_routes` sizes the grid. `lossless` says that all weights are.
GemmPlan plan_gemm(Mainloop mainloop, int routes, int experts, int channels, int columns, int sms,
                   int most_routes = 0, bool lossless = false);

// Whether a WeightGuess is worth loading.
bool guesses_weights(int routes, int experts);

} // namespace moekern::cuda::sm90
