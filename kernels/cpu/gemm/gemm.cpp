// Cuts a grouped GEMM into tasks and shares them among the threads.
//
// Tasks are numbered by group of routes, then by columns. A thread draws some numbers from a
// counter and walks the alignment up to those tasks, so no list of tasks is ever built. Each home
// (see homes.h) has its own numbers and counter.
#include "kernels/arithmetic.h"
#include "kernels/cpu/stages.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

namespace moekern::cpu {
namespace {

// Scratch memory is sized by this, so it must hold even if an alignment repeats its routes.
int largest_group(const Kernels &kernels, const GemmCall &call) {
  const size_t row_bytes = std::max<size_t>(kernels.kept_row_bytes(call.matrix), 1);
  const auto fitting = static_cast<int>(kKeptInputBytes / row_bytes / kKeptRows * kKeptRows);
  return std::min(call.output.rows, std::clamp(fitting, kKeptRows, kTaskRows));
}

// Tasks end where the blocks of scales do.
int column_blocks(const Matrix &matrix) {
  return ceil_div(matrix.first_row + matrix.rows, kTaskColumns);
}

// Walks an alignment that may hold anything, and yields its valid routes in groups of one expert.
// An expert with more than `most_rows` routes gets groups of nearly equal size.
class GroupWalk {
public:
  GroupWalk(const Alignment &alignment, ExpertRange experts, int routes, int most_rows)
      : alignment_(alignment), experts_(experts), route_count_(routes), most_rows_(most_rows),
        end_(std::clamp(*alignment.padded_count, 0, alignment.sorted_length)) {}

  // The same walk, over the experts that `homes` gives this home; over all if that is null.
  GroupWalk at_home(const uint8_t *homes, int home) const {
    GroupWalk walk = *this;
    walk.homes_ = homes;
    walk.home_ = home;
    return walk;
  }

  // Of the present group, in the matrix.
  int expert() const { return expert_ - experts_.first; }

  // Moves to the next group; false if there is none.
  bool advance() {
    while (routes_left_ == 0) {
      if (run_end_ == end_) {
        return false;
      }
      enter_next_run();
    }
    const int groups_left = ceil_div(routes_left_, most_rows_);
    const int wanted = ceil_div(routes_left_, groups_left);
    for (rows_ = 0; rows_ < wanted; ++cell_) {
      if (is_route(alignment_.sorted_ids[cell_])) {
        routes_[rows_++] = alignment_.sorted_ids[cell_];
      }
    }
    routes_left_ -= rows_;
    return true;
  }

  Task task(const Matrix &matrix, int block, bool repeats_routes) const {
    const int origin = block * kTaskColumns - matrix.first_row;
    const int first = std::max(origin, 0);
    return {.expert = expert(),
            .routes = routes_.data(),
            .rows = rows_,
            .first_column = first,
            .columns = std::min(origin + kTaskColumns, matrix.rows) - first,
            .repeats_routes = repeats_routes};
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
    if (is_expert(int64_t{expert_} - experts_.first, experts_.count) &&
        (homes_ == nullptr || homes_[expert()] == home_)) {
      routes_left_ = static_cast<int>(
          std::count_if(alignment_.sorted_ids + cell_, alignment_.sorted_ids + run_end_,
                        [this](int32_t route) { return is_route(route); }));
    }
  }

  Alignment alignment_;
  ExpertRange experts_;
  int route_count_;
  int most_rows_;
  int end_;
  const uint8_t *homes_ = nullptr;
  int home_ = 0;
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

TaskMemory take_task_memory(const Kernels &kernels, const GemmCall &call, Scratch &scratch) {
  const size_t rows = largest_group(kernels, call);
  const size_t widened = std::min<size_t>(rows * call.matrix.cols, kWidenedInputs);
  const size_t kept = round_up<size_t>(rows, kKeptRows) * kernels.kept_row_bytes(call.matrix);
  auto *inputs = scratch.take<std::byte>(std::max(widened * sizeof(float), kept)); // of either form
  return {.inputs = reinterpret_cast<float *>(inputs),
          .micropanel = scratch.take<float>(size_t{kMicropanelRows} *
                                            std::min(call.matrix.cols, kMicropanelDepth)),
          .own_micropanel = scratch.take<std::byte>(kOwnMicropanelBytes),
          .sums = scratch.take<float>(rows * kSumStride),
          .kept_inputs = inputs,
          .dequantized = scratch.take<std::byte>(kernels.dequantized_bytes(call.matrix))};
}

TaskMemory memory_of_slot(const Kernels &kernels, const GemmCall &call, Scratch scratch, int slot) {
  for (int earlier = 0; earlier < slot; ++earlier) {
    take_task_memory(kernels, call, scratch);
  }
  return take_task_memory(kernels, call, scratch);
}

// Room for each expert's home, or null if there is only one.
uint8_t *take_homes(const Machine &machine, const GemmCall &call, Scratch &scratch) {
  return machine.homes.count() > 1 ? scratch.take<uint8_t>(call.matrix.experts) : nullptr;
}

// Only experts that have routes are looked up.
void find_homes(const Machine &machine, const Matrix &matrix, GroupWalk walk, uint8_t *homes) {
  std::fill_n(homes, matrix.experts, 0);
  for (int last = kNoExpert; walk.advance(); last = walk.expert()) {
    if (walk.expert() != last) {
      homes[walk.expert()] = machine.homes.of_expert(matrix, walk.expert());
    }
  }
}

// Hands out runs of tasks of one group, which share their inputs and read their weights as one
// stream. Runs get shorter towards the end, so that the threads finish together.
class TaskSupply {
public:
  void fill(GroupWalk walk, int tasks_per_group, int slots) {
    tasks_per_group_ = tasks_per_group;
    slots_ = slots;
    while (walk.advance()) {
      end_ += tasks_per_group;
    }
  }

  // The first task and the end of a run, which is empty when there are no more.
  std::pair<int64_t, int64_t> draw() {
    int64_t first = next_;
    int64_t end = 0;
    do {
      const int64_t share = std::clamp<int64_t>((end_ - first) / (int64_t{2} * slots_), 1,
                                                tasks_per_group_ - first % tasks_per_group_);
      end = std::min(first + share, end_);
    } while (!next_.compare_exchange_weak(first, end));
    return {first, end};
  }

private:
  int tasks_per_group_ = 1;
  int slots_ = 1;
  int64_t end_ = 0;
  std::atomic<int64_t> next_ = 0;
};

// Until the supply, which was filled from the same walk, has no more.
void run_tasks(const Kernels &kernels, const GemmCall &call, TaskSupply &supply, GroupWalk walk,
               const TaskMemory &memory) {
  const int tasks_per_group = column_blocks(call.matrix);
  int64_t groups_entered = 0;
  for (auto run = supply.draw(); run.first < run.second; run = supply.draw()) {
    for (int64_t task = run.first; task < run.second; ++task) {
      const bool repeats_routes = groups_entered > task / tasks_per_group;
      for (; groups_entered <= task / tasks_per_group; ++groups_entered) {
        walk.advance();
      }
      const auto block = static_cast<int>(task % tasks_per_group);
      kernels.run(call, walk.task(call.matrix, block, repeats_routes), memory);
    }
  }
}

} // namespace

void reserve_gemm_memory(const Machine &machine, const GemmCall &call, Scratch &scratch) {
  take_homes(machine, call, scratch);
  for (int slot = slots_for(machine, call); slot > 0; --slot) {
    take_task_memory(machine.kernels, call, scratch);
  }
}

void gemm(const Machine &machine, const GemmCall &call, Scratch scratch, int first_expert) {
  const int tasks_per_group = column_blocks(call.matrix);
  const int slots = slots_for(machine, call);
  const GroupWalk start(call.alignment, {first_expert, call.matrix.experts}, call.output.rows,
                        largest_group(machine.kernels, call));
  uint8_t *homes = take_homes(machine, call, scratch);
  if (homes != nullptr) {
    find_homes(machine, call.matrix, start, homes);
  }
  const int home_count = machine.homes.count();
  std::array<TaskSupply, Homes::kMost> supplies;
  for (int home = 0; home < home_count; ++home) {
    supplies[home].fill(start.at_home(homes, home), tasks_per_group, slots);
  }
  machine.pool.run(slots, [&](int slot) {
    const TaskMemory memory = memory_of_slot(machine.kernels, call, scratch, slot);
    const int own = machine.homes.of_this_thread();
    for (int turn = 0; turn < home_count; ++turn) {
      const int home = (own + turn) % home_count;
      run_tasks(machine.kernels, call, supplies[home], start.at_home(homes, home), memory);
    }
  });
}

} // namespace moekern::cpu
