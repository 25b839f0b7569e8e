// GGUF's blocks, read one weight at a time and apart from the library's decoders.
#pragma once

#include "table.h"

namespace test {

class Random;

struct GgufType {
  int encoding;
  const char *name;
  size_t cols, bytes; // of a block
  size_t scale_at;    // the byte where its f16, or MXFP4's e8m0, lies
  double minimum;     // if the next f16 is one: the multiple of the scale that centres the weights
  double (*weight)(const uint8_t *block, size_t col);
};

std::span<const GgufType> gguf_types();
// Null for any other encoding.
const GgufType *gguf_type(int encoding);

// One row of blocks, with every bit but those of their scales at random.
Table draw_blocks(Random &random, const GgufType &type, size_t cols, double deviation);

Values weights_of(const GgufType &type, std::span<const uint8_t> blocks);

} // namespace test
