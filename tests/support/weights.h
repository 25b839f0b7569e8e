// Seeded weights in every encoding, and what they stand for.
#pragma once

#include "gguf.h"

#include <memory>
#include <string_view>

namespace test {

// The weights that share a scale.
struct ScaleBlock {
  size_t rows = kGroup, cols = kGroup;
};

enum class GlobalScales { none, powers_of_two, any };

struct Storage {
  int encoding = MOEKERN_ENCODING_PLAIN;
  int dtype = kBf16;   // of the values; a four-bit code has a u8 to itself
  int operand = kBf16; // of the activations that they meet
  ScaleBlock block{kWhole, kWhole};
  int scale_dtype = kF32;
  bool has_zero_points = false;
  GlobalScales globals = GlobalScales::none;
  size_t first_row = 0, first_col = 0;
  bool eight_bit_inputs = false; // of integer blocks
  bool packs_blocks = false;     // likewise

  const GgufType *gguf() const { return gguf_type(encoding); }
  bool is_in_integer_blocks() const {
    return encoding == MOEKERN_ENCODING_INT8 || gguf() != nullptr;
  }
  bool is_four_bit() const {
    return encoding >= MOEKERN_ENCODING_MXFP4 && encoding <= MOEKERN_ENCODING_AWQ;
  }
  bool is_lossless() const { return encoding == MOEKERN_ENCODING_LOSSLESS; }
  bool is_packed() const { return is_four_bit() || is_lossless() || packs_blocks; }
  // Packing gives them scales that are not quite the same.
  bool is_refitted() const {
    return packs_blocks && encoding != MOEKERN_ENCODING_GGUF_Q4_0 &&
           encoding != MOEKERN_ENCODING_GGUF_MXFP4;
  }
  bool is_int4() const {
    return is_four_bit() && encoding != MOEKERN_ENCODING_MXFP4 &&
           encoding != MOEKERN_ENCODING_NVFP4;
  }
  bool is_per_channel() const { return encoding == MOEKERN_ENCODING_SCALED && block.rows == 1; }
};

// The tensors of four-bit weights as the header lays them out, with each expert's rows in turn.
struct Checkpoint {
  Table values, scales, zero_points;
};

// One matrix per expert. A weight is (unscaled - zero_point) * scale * factor. Each row is a window
// on a small pool of values, so that a gigabyte of weights costs no host memory and no time to
// draw.
class Weights : public Storage {
public:
  Weights(Random &random, const Storage &storage, size_t expert_count, size_t row_count,
          size_t col_count, int bias_dtype = MOEKERN_DTYPE_NONE);

  std::vector<Group> groups() const { return groups_of(cols, block.cols, first_col); }
  size_t row_blocks() const { return blocks_of(first_row + rows, block.rows); }

  std::span<const uint8_t> raw(size_t expert, size_t row) const;
  size_t bytes_of(size_t weights) const;
  const float *unscaled(size_t expert, size_t row) const;
  double zero_point(size_t expert, size_t row, size_t group) const;
  double scale(size_t expert, size_t row, size_t group) const;
  double factor(size_t expert, size_t row) const; // the channel's scale, or the global one
  // A row, but for its factor, rounded to the operand's dtype. Null if it is not worked out so.
  const float *rounded(size_t expert, size_t row) const;

  // Takes these values, [experts * rows, cols], and the scales as they now are.
  void assign(Table values);
  // From now on the weights stand for their exact values.
  void forget_rounding() { rounded_.reset(); }
  // From now on they are exact or rounded as these kernels have them: see docs/numerics.md.
  void suit(std::string_view kernels);
  // From now on they stand for these, which have a row for each input of each expert.
  void take_rounded(const Table &columns);

  // Whether plain weights can stand for them: they are lossless, or rounded with factors that are
  // powers of two.
  bool has_plain_twin() const;
  Weights plain_twin() const;
  // Copies of the chosen experts, which may repeat. For weights that are used as they were drawn.
  Weights select(const Indices &chosen) const;
  Weights shard(size_t top, size_t height, size_t left, size_t width) const;
  Checkpoint checkpoint() const;

  size_t experts, rows, cols;
  Table scales;        // [experts * row blocks, groups], or absent
  Table zero_points;   // u8, like the scales, or absent
  Table global_scales; // [1, experts], or absent
  Table bias;          // [experts, rows], or absent

private:
  // Rows are windows on one long row, or have a row each.
  struct Pool {
    Pool(Table table, int encoding);

    Table stored;
    std::vector<float> decoded;
  };

  void draw_four_bit_scales(Random &random, double deviation);
  size_t scale_row(size_t expert, size_t row) const;
  size_t window(size_t expert, size_t row) const;
  std::shared_ptr<const Pool> round_to_operand(bool with_factors) const;

  Indices seeds_; // of each expert
  std::shared_ptr<const Pool> pool_, rounded_;
  bool rounds_as_plain_ = false; // of integer blocks: every weight has just the bits of `rounded_`
};

} // namespace test
