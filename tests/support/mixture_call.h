// A mixture in a context's memory: as one layer, and as its stages called in turn.
#pragma once

#include "mixture.h"
#include "stages.h"

namespace test {

// What the stages make of a batch.
struct Staged {
  Batch by_ids;  // the batch, with the ids and weights that routing gave
  Table winners; // the ids before replicas; absent if the batch brought its own
  Terms terms;
  bool has_shared_gate = false;
  Table output;
  Verdict verdict; // names the first stage that is wrong for the operands it was given
};

// The mixture must outlive it.
class PlacedMixture {
public:
  // With `plain_twins`, banks that have one give way to it.
  PlacedMixture(const Device &chosen, const Mixture &source, bool plain_twins = false);

  Staged run_stages(const Batch &batch) const;
  // Places the mixture's tables anew, at the same addresses.
  void refresh() const;

  const Device &device;
  const Mixture &mixture;
  PlacedRouter router;
  moekern_layer_options options;

private:
  const moekern_bank &place(const Experts &experts, Layout layout);
  Table logits_of(const Batch &batch) const;
  void route_stage(const Batch &batch, Staged &staged) const;
  // Writes the rows of `output` whose `ids` name one of its experts.
  Verdict bank_stages(const Experts &experts, const moekern_bank &bank, const Batch &batch,
                      const Table &ids, const Table &route_weights, const Table &output_weights,
                      Table &output) const;

  bool padded_, plain_twins_;
  Frame frame_;
  std::deque<Bank> weights_;
  std::deque<moekern_bank> banks_;
  std::vector<const moekern_bank *> bank_pointers_;
  moekern_matrix router_matrix_;
};

// One call of a mixture's layer, with tensors and a workspace of its own.
class MixtureCall {
public:
  MixtureCall(PlacedMixture &placed, const Device &device, const Layer &layer, Batch tokens,
              const RunStyle &style = {});

  void enqueue(void *stream = nullptr) const;
  // Places another batch of the same shapes, and poisons the outputs.
  void replace(Batch tokens);
  // Waits and fetches the output.
  void fetch(void *stream = nullptr);
  // The same, and judges the counters and masked scores as those of the chosen tokens of `staged`.
  Verdict finish(const Staged &staged, const Indices &tokens, void *stream = nullptr);

  Table output;

private:
  bool is_routed() const { return !batch_.ids.present(); }

  PlacedMixture &placed_;
  const Layer &layer_;
  Batch batch_;
  Table masked_scores_, load_;
  Frame frame_;
  moekern_layer_args args_;
  moekern_token_routing token_routing_;
  Workspace workspace_;
};

// The same bits, unless there is a shared gate, whose sum has an order of its own.
Verdict matches_stages(const Table &output, const Staged &staged);

} // namespace test
