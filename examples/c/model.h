/* A layer shaped like those of Qwen3-30B-A3B, with seeded weights and a reference for its output.
 * Nothing here uses moekern. */
#ifndef MODEL_H
#define MODEL_H

#ifdef SMALL_MODEL /* a few megabytes in place of a gigabyte */
enum { HIDDEN = 512, WIDTH = 256, EXPERTS = 16, TOP_K = 4, TOKENS = 32 };
#else
enum { HIDDEN = 2048, WIDTH = 768, EXPERTS = 128, TOP_K = 8, TOKENS = 32 };
#endif

#define LARGEST_ERROR 0.0045 /* the library's bound for bf16 */

typedef unsigned short bf16;

/* Matrices are [outputs][inputs], as checkpoints store them. */
struct expert {
  bf16 gate[WIDTH][HIDDEN];
  bf16 up[WIDTH][HIDDEN];
  bf16 down[HIDDEN][WIDTH];
};

struct batch {
  bf16 input[TOKENS][HIDDEN];
  float logits[TOKENS][EXPERTS];
  bf16 output[TOKENS][HIDDEN];
};

/* The same id always gives the same weights. The result is valid until the next call. */
const struct expert *seeded_expert(int id);

/* Fills in the input and the logits. */
void seed_batch(struct batch *batch, unsigned long seed);

/* The relative L2 error of the batch's output against the layer computed in double precision. */
double error_against_reference(const struct batch *batch);

#endif
