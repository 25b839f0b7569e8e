// The numerical contract: what each stage's output, and the layer's, must satisfy.
#pragma once

#include "inputs.h"
#include "routing_oracle.h"

namespace test {

// A row per token or route; `scales` is present exactly with e4m3 values.
struct Activations {
  Activations() = default;
  explicit Activations(Table plain) : values(std::move(plain)) {}
  Activations(int dtype, size_t rows, size_t cols); // all poison

  Table values, scales;
};

struct AlignmentTables {
  Table sorted_ids, block_experts, padded_count; // one row each
  size_t block_size = 0;
};

Verdict obeys_align(const Table &ids, size_t experts, const AlignmentTables &got);

Verdict obeys_quantize(const Table &input, const Activations &got);

// `up` may be null. Rows of routes with no expert must still be poison.
Verdict obeys_gemm(const Weights &matrix, const Weights *up, const Table &ids,
                   const Activations &input, const Activations &got);

// `ids` may be absent.
Verdict obeys_combine(const Table &input, const Table &weights, const Table &ids, size_t experts,
                      const Table &got);

// Against exact arithmetic on the dequantised weights, by the batch's ids and weights.
Verdict obeys_layer(const Experts &experts, const Batch &batch, const Table &got);

} // namespace test
