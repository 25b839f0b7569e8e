// A counting sort of the routes. One thread does it: it is nothing beside the GEMMs that it feeds.
#include "kernels/arithmetic.h"
#include "kernels/cpu/stages.h"

#include <algorithm>

namespace moekern::cpu {
namespace {

// Calls visit(route, expert) for the routes that have an expert, in ascending order.
template <class Visit> void for_each_route(const AlignCall &call, const Visit &visit) {
  if (call.counts.present()) {
    for (int expert = 0; expert < call.meaning.experts; ++expert) {
      for (int place = 0, count = batched_count(call, expert); place < count; ++place) {
        visit(expert * call.capacity + place, expert);
      }
    }
    return;
  }
  for (int token = 0; token < call.ids.rows; ++token) {
    for (int slot = 0; slot < call.ids.cols; ++slot) {
      const int expert = call.meaning.resolve(call.ids.index(token, slot));
      if (expert >= 0) {
        visit(token * call.ids.cols + slot, expert);
      }
    }
  }
}

int route_count(const AlignCall &call) {
  return call.counts.present() ? call.meaning.experts * call.capacity
                               : call.ids.rows * call.ids.cols;
}

} // namespace

int32_t *take_align_memory(int experts, Scratch &scratch) { return scratch.take<int32_t>(experts); }

void align(const AlignCall &call, Scratch scratch) {
  const Alignment &alignment = call.alignment;
  const int experts = call.meaning.experts;
  // First each expert's count, then the next free cell of its run.
  int32_t *cells = take_align_memory(experts, scratch);
  std::fill_n(cells, experts, 0);
  for_each_route(call, [&](int /*route*/, int expert) { ++cells[expert]; });

  int blocks = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int expert_blocks = ceil_div(cells[expert], alignment.block_size);
    std::fill_n(alignment.block_experts + blocks, expert_blocks, call.labels.of(expert));
    cells[expert] = blocks * alignment.block_size;
    blocks += expert_blocks;
  }
  std::fill_n(alignment.block_experts + blocks, alignment.block_count - blocks,
              call.labels.of_tail(experts));
  *alignment.padded_count = blocks * alignment.block_size;

  std::fill_n(alignment.sorted_ids, alignment.sorted_length, route_count(call));
  for_each_route(call,
                 [&](int route, int expert) { alignment.sorted_ids[cells[expert]++] = route; });
}

} // namespace moekern::cpu
