// The numerical contract: what each stage's output, and the layer's, must satisfy.
#pragma once

#include "inputs.h"
#include "routing_oracle.h"

#include <optional>

namespace test {

// A row per token or route. e4m3 values have either `scales` or a static `scale`.
struct Activations {
  Activations() = default;
  explicit Activations(Table plain) : values(std::move(plain)) {}
  // All poison.
  Activations(int dtype, size_t rows, size_t cols, Table static_scale = {},
              int chosen = MOEKERN_QUANTIZATION_GROUPS, size_t first = 0);

  Values dequantized(size_t row) const;

  Table values, scales, scale;
  int quantization = MOEKERN_QUANTIZATION_GROUPS; // of `scales`
  size_t first_col = 0;                           // where a row starts in its first group
};

// What a GEMM does to its products, as in moekern_gemm_args.
struct Epilogue {
  std::optional<Activation> activation{};
  Table route_weights{};
  int weight_order = MOEKERN_WEIGHT_BEFORE_BIAS;
};

// The operands of moekern_combine_args, under the same names.
struct Terms {
  Table input, weights, ids{};
  size_t experts = 0, identity_experts = 0;
  Table identity_input{};
  Table shared{}, shared_weights{}; // the weights are one row
};

struct AlignmentTables {
  Table sorted_ids, block_experts, padded_count; // one row each
  size_t block_size = 0;
};

// About kLoud in size, and of the dtype that `matrix` meets.
Activations draw_activations(Random &random, const Weights &matrix, size_t rows,
                             const Table &static_scale = {},
                             int quantization = MOEKERN_QUANTIZATION_GROUPS);

Verdict obeys_quantize(const Table &input, const Activations &got);

// `up` may be null. Rows of routes with no expert must still be poison.
Verdict obeys_gemm(const Weights &matrix, const Weights *up, const Table &ids,
                   const Activations &input, const Activations &got, const Epilogue &epilogue = {});

Verdict obeys_combine(const Terms &terms, const Table &got);

// Whether an oracle starts from the input that fp8 weights meet, or from the caller's.
enum class OracleInput { exact, quantized };

// For a whole layer whose coarsest format and narrowest expert are these.
Bounds layer_bounds(int format, size_t width, size_t tokens, OracleInput input);

// Against exact arithmetic on the dequantised weights, by the batch's ids and weights.
Verdict obeys_layer(const Experts &experts, const Batch &batch, const Table &got);

} // namespace test
