// moekern_linear_args on the host, and the header's rule for it in fp64.
#pragma once

#include "inputs.h"
#include "verdict.h"

#include <optional>

namespace test {

struct PositionScaling {
  size_t columns = 0; // 0: none
  size_t period = 0;
  float scale = 0;
  int dtype = kI32;
};

struct DenseStyle {
  int weights = kBf16;
  int output = kF32;
  bool gated = false;
  std::optional<Activation> activation{};
  int bias = MOEKERN_DTYPE_NONE;
  bool unit_scales = false; // leaves out those of e4m3 input and output
  PositionScaling positions{};
  int input = kBf16;      // unless the weights are e4m3
  int scale_dtype = kF32; // of e4m3 weights
};

// [N, K], [1, 1] and [1, N]. Any may be absent.
struct DenseMatrix {
  Table values{}, scale{}, bias{};
};

struct DenseBatch {
  Table input;
  Values positions; // one per token, or none

  DenseBatch select(const Indices &tokens) const;
};

// Seeded so that products are about kLoud, and e4m3 outputs now and then saturate.
struct Dense {
  Dense(Random &random, size_t outputs, size_t inputs, const DenseStyle &chosen);

  // The positions lie at the edges of periods, and beyond both clamps.
  DenseBatch batch(Random &random, size_t tokens) const;

  DenseStyle style;
  DenseMatrix matrix, up;
  Table input_scale, output_scale;
};

// Each cell is one rounding of a value that fp32 sums could give.
Verdict obeys_linear(const Dense &dense, const DenseBatch &batch, const Table &got);

} // namespace test
