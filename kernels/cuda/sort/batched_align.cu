// The batched form of alignment. Nothing is sorted: every block sums the counts, and writes its
// share of the cells.
#include "kernels/arithmetic.h"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/sort/expert_ranges.cuh"
#include "kernels/cuda/sort/sort.h"
#include "moekern.h"

namespace moekern::cuda {
namespace {

size_t shared_bytes(int experts) { return ExpertRanges::shared_words(experts) * sizeof(int); }

__global__ void __launch_bounds__(kSortThreads, 1)
    align_batches(const __grid_constant__ AlignCall call) {
  extern __shared__ int batch_words[];
  allow_next_kernel();
  const ExpertRanges ranges(call.meaning.experts, batch_words);
  warm_up(call);
  wait_for_previous_kernel();
  for (int expert = static_cast<int>(threadIdx.x); expert < ranges.experts;
       expert += kSortThreads) {
    ranges.counts[expert] = batched_count(call, expert);
  }
  ranges.accumulate(call.alignment.block_size);
  ranges.write_alignment(call.alignment, call.labels, ranges.experts * call.capacity,
                         static_cast<int>(gridDim.x), [&](int cell, int expert, int rank) {
                           call.alignment.sorted_ids[cell] = expert * call.capacity + rank;
                         });
}

} // namespace

void load_batched_align_kernel(Kernels &kernels) {
  kernels.load(align_batches, shared_bytes(MOEKERN_MAX_EXPERTS));
}

void launch_batched_align(const AlignCall &call, const Stream &stream) {
  launch(align_batches,
         {.blocks = plan_sort(0, call.alignment.sorted_length).blocks,
          .threads = kSortThreads,
          .shared_bytes = shared_bytes(call.meaning.experts)},
         stream, call);
}

} // namespace moekern::cuda
