// One rank's layer and sum as graphs, replayed on changing tokens without a wait between replays.
// On the CPU the same calls are made each time.
#pragma once

#include "shard.h"

namespace test {

class Replayer {
public:
  // Replays between two calls of check().
  static constexpr size_t kLogged = 500;

  static moekern_exchange_options options(Rank &rank, int format);

  // It makes no step: the graphs hold the exchange's first calls.
  Replayer(const Rank &rank, const Exchange &exchange, int format);

  // The parts of a replay. They only enqueue. A thread that drives many ranks makes each part for
  // all of them before the next, since a copy that waits may hold up those of other streams.
  void load(size_t replay) const;
  void launch(size_t replay) const;
  void log(size_t replay) const;

  // Waits. The outputs must have the bits of the whole layer, or be zero if the exchange `failed`.
  void check(size_t first, size_t count, bool failed = false) const;

private:
  struct Graph {
    std::function<void()> enqueue;
    driver::Handle captured;
  };

  void stock(const Model &whole);
  moekern_layer_args layer_args(size_t tokens) const;
  Graph capture(std::function<void()> enqueue) const;
  void run(const Graph &graph) const;
  void copy(uint8_t *to, const uint8_t *from, size_t bytes) const;
  Table expected_sum(size_t replay) const;

  const Rank &rank_;
  const Exchange &exchange_;
  Random random_{"replays"};
  Experts own_;
  Bank bank_;
  LayerOptions options_;
  Layer layer_;
  Workspace workspace_;
  Memory scenes_, stage_, log_;
  std::vector<Table> ids_;     // of every rank's scenes
  std::vector<Table> outputs_; // of this rank's, by scene
  std::vector<Graph> layers_;  // by their number of tokens
  Graph sum_;
};

} // namespace test
