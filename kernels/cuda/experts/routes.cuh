// What a GEMM looks up for the routes of a tile. A Work has their `first` position and `count`.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cuda/experts/job.h"

namespace moekern::cuda {

// The rows of `rows` for routes first, first + kStep, ... of the tile; -1 where there is no route.
template <int kStep, int kCount, class Work>
__device__ void find_rows(const GemmJob &params, const Activations &rows, const Work &work,
                          int first, int (&found)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    found[i] = first + i * kStep < work.count ? work.first + first + i * kStep : -1;
  }
  const Divider row_of_route = rows.row_of_route;
  if (row_of_route.present()) {
    const int *routes = params.sorted_routes + work.first + first;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      found[i] = found[i] >= 0 ? routes[i * kStep] : -1;
    }
#pragma unroll
    for (int &row : found) {
      row = static_cast<unsigned>(row) < static_cast<unsigned>(params.routes) ? row_of_route(row)
                                                                              : -1;
    }
  }
}

// What the pass multiplies the sums of route `index` by, or null for 1.
template <class Work>
__device__ const float *find_weight(const GemmJob &job, const Pass &pass, const Work &work,
                                    int index) {
  if (pass.weighing == Weighing::none || index >= work.count) {
    return nullptr;
  }
  if (pass.weighing == Weighing::by_shared_gate) {
    return job.shared_weights + work.first + index;
  }
  const int route = job.sorted_routes[work.first + index];
  if (!is_expert(route, job.routes)) {
    return nullptr;
  }
  const int row = job.row_of_weight(route);
  return job.route_weights.row<float>(row) + (route - row * job.route_weights.cols);
}

template <class Work>
__device__ float route_weight(const GemmJob &job, const Pass &pass, const Work &work, int index) {
  const float *weight = find_weight(job, pass, work, index);
  return weight != nullptr ? *weight : 1.0F;
}

} // namespace moekern::cuda
