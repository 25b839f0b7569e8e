// Draws valid weights and routings.
#pragma once

#include "scene.h"

namespace sanitized {

// What the matrices of a bank agree in.
struct Format {
  int encoding = MOEKERN_ENCODING_PLAIN;
  int dtype = kF32; // of the values
  int scales = MOEKERN_DTYPE_NONE;
  size_t block_rows = 0;
  size_t block_cols = 0;
  bool zero_points = false;
  size_t first = 0;      // where a shard may start, along K or with scaled weights along N too
  bool for_e4m3 = false; // of four-bit weights
  bool eight_bit_inputs = false;
  bool packs_blocks = false;
  size_t stored_cols = 1, stored_bytes = 1; // of a block of int8 or GGUF weights

  bool is_scaled() const { return encoding == MOEKERN_ENCODING_SCALED; }
  bool is_lossless() const { return encoding == MOEKERN_ENCODING_LOSSLESS; }
  bool is_four_bit() const {
    return encoding > MOEKERN_ENCODING_SCALED && encoding <= MOEKERN_ENCODING_AWQ;
  }
  // The next K that it can have.
  size_t fit(size_t cols) const { return ceil_div(cols, stored_cols) * stored_cols; }
};

struct MatrixShape {
  size_t experts, rows, cols;
  size_t first_row = 0, first_col = 0;
};

// One that suits activations of `dtype`.
Format draw_format(Choices &choices, int dtype);
// Four-bit and lossless weights come packed.
const moekern_matrix *draw_matrix(Scene &scene, const Format &format, const MatrixShape &shape);
const moekern_activation *draw_activation(Scene &scene, bool gated);

// With `slots`, the experts have replicas in so many.
moekern_routing draw_routing(Scene &scene, size_t experts, size_t top_k, size_t slots);
const moekern_token_routing *draw_token_routing(Scene &scene, const moekern_routing &routing,
                                                size_t tokens, size_t experts);

// One with exactly so much scratch, from the start or once rebound, or null if that failed.
moekern_workspace make_workspace(Scene &scene, size_t bytes);

inline moekern_tensor tensor_if(Scene &scene, bool wanted, int dtype, Shape shape, Fill fill = {}) {
  return wanted ? scene.tensor(dtype, shape, fill) : moekern_tensor{};
}

inline bool present(const moekern_tensor &view) { return view.dtype != MOEKERN_DTYPE_NONE; }

constexpr size_t kScaleBlock = 128;

} // namespace sanitized
