// Cuts a grouped GEMM into tasks and shares them among the threads.
//
// Tasks are numbered by group of routes, then by columns. A thread draws a number from a counter
// and walks the alignment up to that task, so no list of tasks is ever built.
#include "kernels/arithmetic.h"
#include "kernels/cpu/stages.h"

#include <algorithm>
#include <array>
#include <atomic>

namespace moekern::cpu {
namespace {

// Scratch memory is sized by this, so it must hold even if an alignment repeats its routes.
int largest_group(int routes) { return std::min(routes, kTaskRows); }

// Tasks end where the blocks of scales do.
int column_blocks(const Matrix &matrix) {
  return ceil_div(matrix.first_row + matrix.rows, kTaskColumns);
}

// Walks an alignment that may hold anything, and yields its valid routes in groups of one expert.
// An expert with more than kTaskRows routes gets groups of nearly equal size.
class GroupWalk {
public:
  GroupWalk(const Alignment &alignment, ExpertRange experts, int routes)
      : alignment_(alignment), experts_(experts), route_count_(routes),
        end_(std::clamp(*alignment.padded_count, 0, alignment.sorted_length)) {}

  // Moves to the next group; false if there is none.
  bool advance() {
    while (routes_left_ == 0) {
      if (run_end_ == end_) {
        return false;
      }
      enter_next_run();
    }
    const int groups_left = ceil_div(routes_left_, largest_group(route_count_));
    const int wanted = ceil_div(routes_left_, groups_left);
    for (rows_ = 0; rows_ < wanted; ++cell_) {
      if (is_route(alignment_.sorted_ids[cell_])) {
        routes_[rows_++] = alignment_.sorted_ids[cell_];
      }
    }
    routes_left_ -= rows_;
    return true;
  }

  Task task(const Matrix &matrix, int block) const {
    const int origin = block * kTaskColumns - matrix.first_row;
    const int first = std::max(origin, 0);
    return {.expert = expert_ - experts_.first,
            .routes = routes_.data(),
            .rows = rows_,
            .first_column = first,
            .columns = std::min(origin + kTaskColumns, matrix.rows) - first,
            .packed = is_packed(matrix.format.layout)};
  }

private:
  bool is_route(int32_t route) const { return route >= 0 && route < route_count_; }

  // A run is a stretch of blocks with the same expert.
  void enter_next_run() {
    cell_ = run_end_;
    int64_t block = cell_ / alignment_.block_size;
    expert_ = alignment_.block_experts[block];
    do {
      ++block;
    } while (block * alignment_.block_size < end_ && alignment_.block_experts[block] == expert_);
    run_end_ = static_cast<int>(std::min<int64_t>(end_, block * alignment_.block_size));
    if (is_expert(int64_t{expert_} - experts_.first, experts_.count)) {
      routes_left_ = static_cast<int>(
          std::count_if(alignment_.sorted_ids + cell_, alignment_.sorted_ids + run_end_,
                        [this](int32_t route) { return is_route(route); }));
    }
  }

  Alignment alignment_;
  ExpertRange experts_;
  int route_count_;
  int end_;
  int cell_ = 0;
  int run_end_ = 0;
  int routes_left_ = 0; // in this run
  int expert_ = 0;
  int rows_ = 0;
  std::array<int32_t, kTaskRows> routes_{};
};

// As many threads as could each get a task, and enough work to repay waking it.
int slots_for(const Machine &machine, const GemmCall &call) {
  constexpr int64_t kProductsPerSlot = 1 << 16;
  const int64_t routes = call.output.rows;
  const int64_t most_tasks = routes * column_blocks(call.matrix);
  const int64_t products = routes * call.matrix.rows * call.matrix.cols;
  return static_cast<int>(std::clamp<int64_t>(std::min(most_tasks, products / kProductsPerSlot), 1,
                                              machine.pool.threads()));
}

TaskMemory take_task_memory(const GemmCall &call, Scratch &scratch) {
  const size_t rows = largest_group(call.output.rows);
  return {.inputs = scratch.take<float>(std::min<size_t>(rows * call.matrix.cols, kWidenedInputs)),
          .micropanel = scratch.take<float>(size_t{kMicropanelRows} *
                                            std::min(call.matrix.cols, kMicropanelDepth)),
          .own_micropanel = scratch.take<std::byte>(kOwnMicropanelBytes),
          .sums = scratch.take<float>(rows * kSumStride)};
}

TaskMemory memory_of_slot(const GemmCall &call, Scratch scratch, int slot) {
  for (int earlier = 0; earlier < slot; ++earlier) {
    take_task_memory(call, scratch);
  }
  return take_task_memory(call, scratch);
}

} // namespace

void reserve_gemm_memory(const Machine &machine, const GemmCall &call, Scratch &scratch) {
  for (int slot = slots_for(machine, call); slot > 0; --slot) {
    take_task_memory(call, scratch);
  }
}

void gemm(const Machine &machine, const GemmCall &call, Scratch scratch, int first_expert) {
  const int tasks_per_group = column_blocks(call.matrix);
  std::atomic<int64_t> next_task = 0;
  machine.pool.run(slots_for(machine, call), [&](int slot) {
    const TaskMemory memory = memory_of_slot(call, scratch, slot);
    GroupWalk walk(call.alignment, {first_expert, call.matrix.experts}, call.output.rows);
    for (int64_t groups_entered = 0;;) {
      const int64_t task = next_task++;
      for (; groups_entered <= task / tasks_per_group; ++groups_entered) {
        if (!walk.advance()) {
          return;
        }
      }
      const auto block = static_cast<int>(task % tasks_per_group);
      machine.kernels.run(call, walk.task(call.matrix, block), memory);
    }
  });
}

} // namespace moekern::cpu
