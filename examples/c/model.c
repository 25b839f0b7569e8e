#include "model.h"

#include <math.h>
#include <string.h>

static bf16 to_bf16(float value) {
  unsigned int bits;
  memcpy(&bits, &value, sizeof bits);
  return (bf16)(bits >> 16);
}

static double from_bf16(bf16 value) {
  const unsigned int bits = (unsigned int)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

/* Uniform, with mean 0 and variance 1. */
static float next_random(unsigned long *state) {
  *state = (*state * 1664525UL + 1013904223UL) & 0xFFFFFFFFUL;
  return ((float)(*state >> 8) / 8388608.0F - 1.0F) * 1.7320508F;
}

static void fill_row(bf16 *row, int count, double deviation, unsigned long *state) {
  int i;
  for (i = 0; i < count; ++i) {
    row[i] = to_bf16(next_random(state) * (float)deviation);
  }
}

const struct expert *seeded_expert(int id) {
  static struct expert expert;
  unsigned long state = 2654435761UL * (unsigned long)(id + 1);
  int row;
  for (row = 0; row < WIDTH; ++row) {
    fill_row(expert.gate[row], HIDDEN, 1 / sqrt(HIDDEN), &state);
    fill_row(expert.up[row], HIDDEN, 1 / sqrt(HIDDEN), &state);
  }
  for (row = 0; row < HIDDEN; ++row) {
    fill_row(expert.down[row], WIDTH, 1 / sqrt(WIDTH), &state);
  }
  return &expert;
}

void seed_batch(struct batch *batch, unsigned long seed) {
  unsigned long state = seed;
  int token, id;
  for (token = 0; token < TOKENS; ++token) {
    fill_row(batch->input[token], HIDDEN, 1, &state);
    for (id = 0; id < EXPERTS; ++id) {
      batch->logits[token][id] = next_random(&state);
    }
  }
}

/* Softmax over the TOP_K largest logits; every other expert gets weight 0. */
static void route(const float *logits, double *weights) {
  double sum = 0;
  int id, other;
  for (id = 0; id < EXPERTS; ++id) {
    int better = 0;
    for (other = 0; other < EXPERTS; ++other) {
      better += logits[other] > logits[id] || (logits[other] == logits[id] && other < id);
    }
    weights[id] = better < TOP_K ? exp((double)logits[id]) : 0;
    sum += weights[id];
  }
  for (id = 0; id < EXPERTS; ++id) {
    weights[id] /= sum;
  }
}

static double dot(const bf16 *row, const double *vector, int count) {
  double sum = 0;
  int i;
  for (i = 0; i < count; ++i) {
    sum += from_bf16(row[i]) * vector[i];
  }
  return sum;
}

/* output += weight * down(silu(gate input) * up input) */
static void add_expert(const struct expert *expert, const bf16 *input, double weight,
                       double *output) {
  double x[HIDDEN], activation[WIDTH];
  int i;
  for (i = 0; i < HIDDEN; ++i) {
    x[i] = from_bf16(input[i]);
  }
  for (i = 0; i < WIDTH; ++i) {
    const double gate = dot(expert->gate[i], x, HIDDEN);
    activation[i] = gate / (1 + exp(-gate)) * dot(expert->up[i], x, HIDDEN);
  }
  for (i = 0; i < HIDDEN; ++i) {
    output[i] += weight * dot(expert->down[i], activation, WIDTH);
  }
}

double error_against_reference(const struct batch *batch) {
  static double weights[TOKENS][EXPERTS], expected[TOKENS][HIDDEN];
  double error = 0, norm = 0;
  int token, id, i;

  memset(expected, 0, sizeof expected);
  for (token = 0; token < TOKENS; ++token) {
    route(batch->logits[token], weights[token]);
  }
  for (id = 0; id < EXPERTS; ++id) {
    const struct expert *expert = seeded_expert(id);
    for (token = 0; token < TOKENS; ++token) {
      if (weights[token][id] != 0) {
        add_expert(expert, batch->input[token], weights[token][id], expected[token]);
      }
    }
  }
  for (token = 0; token < TOKENS; ++token) {
    for (i = 0; i < HIDDEN; ++i) {
      error += pow(from_bf16(batch->output[token][i]) - expected[token][i], 2);
      norm += pow(expected[token][i], 2);
    }
  }
  return sqrt(error / norm);
}
