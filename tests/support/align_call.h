// Calls of moekern_align with every option, and what the header says they give.
#pragma once

#include "stages.h"

namespace test {

// moekern_align_args on the host. Vectors have one row.
struct Sort {
  Table ids{};
  size_t experts = 0;
  size_t block_size = 0;
  Table expert_map{};
  int map_mode = MOEKERN_MAP_BLOCKS;
  int tail = MOEKERN_TAIL_MINUS_ONE;
  Table counts{};
  size_t capacity = 0;
};

struct Lengths {
  size_t sorted_ids, block_experts;
};

// The answer of moekern_align_lengths.
Lengths shortest_lengths(const Sort &sort);

// Runs twice with one workspace if `padded`, so that counters left dirty show.
AlignmentTables align(const Device &device, const Sort &sort, Lengths lengths, bool padded = false);

Verdict obeys_sort(const Sort &sort, const AlignmentTables &got);

} // namespace test
