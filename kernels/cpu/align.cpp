// A counting sort of the routes. One thread does it: it is nothing beside the GEMMs that it feeds.
#include "kernels/arithmetic.h"
#include "kernels/cpu/formats.h"
#include "kernels/cpu/stages.h"

#include <algorithm>

namespace moekern::cpu {
namespace {

// Calls visit(route, expert) for the routes that have an expert, in ascending order.
template <class Visit> void for_each_route(const AlignCall &call, const Visit &visit) {
  for (int token = 0; token < call.ids.rows; ++token) {
    for (int slot = 0; slot < call.ids.cols; ++slot) {
      const int64_t id = id_at(call.ids, token, slot);
      if (is_expert(id, call.meaning.experts)) {
        visit(token * call.ids.cols + slot, id);
      }
    }
  }
}

} // namespace

int32_t *take_align_memory(int experts, Scratch &scratch) { return scratch.take<int32_t>(experts); }

void align(const AlignCall &call, Scratch scratch) {
  const Alignment &alignment = call.alignment;
  // First each expert's count, then the next free cell of its run.
  int32_t *cells = take_align_memory(call.meaning.experts, scratch);
  std::fill_n(cells, call.meaning.experts, 0);
  for_each_route(call, [&](int /*route*/, int64_t expert) { ++cells[expert]; });

  int blocks = 0;
  for (int expert = 0; expert < call.meaning.experts; ++expert) {
    const int expert_blocks = ceil_div(cells[expert], alignment.block_size);
    std::fill_n(alignment.block_experts + blocks, expert_blocks, expert);
    cells[expert] = blocks * alignment.block_size;
    blocks += expert_blocks;
  }
  std::fill_n(alignment.block_experts + blocks, alignment.block_count - blocks, -1);
  *alignment.padded_count = blocks * alignment.block_size;

  std::fill_n(alignment.sorted_ids, alignment.sorted_length, call.ids.rows * call.ids.cols);
  for_each_route(call,
                 [&](int route, int64_t expert) { alignment.sorted_ids[cells[expert]++] = route; });
}

} // namespace moekern::cpu
