// Dense weights in a context's memory, and calls of moekern_linear.
#pragma once

#include "device.h"
#include "linear_oracle.h"

namespace test {

// Narrow padding leaves a tensor aligned to no more than its element.
struct Arrangement {
  const char *name = "dense";
  Padding input = Padding::none, matrix = Padding::none, up = Padding::none;
  Padding output = Padding::none;
  // Gate and up, and their biases, alternate in one tensor, whose views have a dimension of
  // experts.
  bool interleaved = false;
  int contents = MOEKERN_CONTENTS_IN_ORDER;
};

// `dense` must outlive it.
class PlacedDense {
public:
  PlacedDense(const Device &device, const Dense &dense, const Arrangement &arrangement = {});

  // With no input, output or positions.
  moekern_linear_args args() const;
  Table run(const DenseBatch &batch) const;
  Table run(const DenseBatch &batch, const Device &twin) const;

  moekern_matrix matrix{}, up{};

private:
  void interleave();

  const Device &device_;
  const Dense &dense_;
  Arrangement arrangement_;
  DenseMatrix fused_;
  Frame frame_;
  moekern_activation activation_;
  moekern_tensor input_scale_, output_scale_;
};

} // namespace test
