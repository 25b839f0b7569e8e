/* The least that runs a layer: one token through four tiny experts, on the CPU. It is C99 and
 * stands alone:  cc minimal.c $(pkg-config --cflags --libs moekern) */
#include <moekern.h>

#include <stdio.h>
#include <stdlib.h>

enum { HIDDEN = 16, WIDTH = 16, EXPERTS = 4 };

static float gate[EXPERTS][WIDTH][HIDDEN], up[EXPERTS][WIDTH][HIDDEN], down[EXPERTS][HIDDEN][WIDTH];
static moekern_error error;

static void check(moekern_status status) {
  if (status != MOEKERN_STATUS_OK) {
    fprintf(stderr, "moekern: %s\n", error.message);
    exit(EXIT_FAILURE);
  }
}

static moekern_matrix matrix(void *values, size_t outputs, size_t inputs) {
  return (moekern_matrix){
      .struct_size = sizeof(moekern_matrix),
      .values = {values, MOEKERN_DTYPE_F32, .rank = 3, .shape = {EXPERTS, outputs, inputs}}};
}

static moekern_tensor row(float *values, size_t columns) {
  return (moekern_tensor){values, MOEKERN_DTYPE_F32, .rank = 2, .shape = {1, columns}};
}

int main(void) {
  /* Expert e gives e * silu(x[0]) * x[0] as its first output. */
  for (int e = 0; e < EXPERTS; ++e) {
    gate[e][0][0] = up[e][0][0] = 1;
    down[e][0][0] = (float)e;
  }

  moekern_context context;
  const moekern_context_options cpu = {.struct_size = sizeof cpu, .backend = MOEKERN_BACKEND_CPU};
  check(moekern_context_create(&cpu, &context, &error));

  moekern_layer layer;
  const moekern_matrix matrices[] = {matrix(gate, WIDTH, HIDDEN), matrix(up, WIDTH, HIDDEN),
                                     matrix(down, HIDDEN, WIDTH)};
  const moekern_bank bank = {
      .struct_size = sizeof bank, .gate = &matrices[0], .up = &matrices[1], .down = &matrices[2]};
  const moekern_bank *const banks[] = {&bank};
  const moekern_routing routing = {.struct_size = sizeof routing, .top_k = 2};
  const moekern_layer_options options = {
      .struct_size = sizeof options, .banks = banks, .bank_count = 1, .routing = &routing};
  check(moekern_layer_create(context, &options, &layer, &error));

  moekern_workspace workspace;
  const moekern_batch_limits limits = {.struct_size = sizeof limits, .tokens = 1};
  moekern_workspace_options memory = {.struct_size = sizeof memory};
  check(moekern_layer_scratch_size(layer, &limits, &memory.scratch_bytes, &error));
  memory.scratch = malloc(memory.scratch_bytes);
  check(moekern_workspace_create(context, &memory, &workspace, &error));

  float x[HIDDEN] = {1}, logits[EXPERTS] = {0, 0, 1, 1}, y[HIDDEN] = {0};
  const moekern_layer_args args = {.struct_size = sizeof args,
                                   .input = row(x, HIDDEN),
                                   .logits = row(logits, EXPERTS),
                                   .output = row(y, HIDDEN)};
  check(moekern_layer_run(layer, workspace, &args, NULL, &error));
  printf("y[0] = %.4f\n", y[0]); /* experts 2 and 3 share the token: 2.5 * silu(1) = 1.8276 */

  check(moekern_workspace_destroy(workspace, &error));
  check(moekern_layer_destroy(layer, &error));
  check(moekern_context_destroy(context, &error));
  free(memory.scratch);
  return EXIT_SUCCESS;
}
