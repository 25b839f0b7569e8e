/* Runs one MoE layer through moekern, on the GPU if there is one and else on the CPU, and checks
 * its output. It is strict C89 and needs no CUDA header: the library lends it device memory. */
#include "model.h"
#include "views.h"

#include <moekern.h>

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define TIMED_RUNS 10

static moekern_error error;

static void check(moekern_status status) {
  if (status != MOEKERN_STATUS_OK) {
    fprintf(stderr, "moekern: %s: %s\n", moekern_status_name(status), error.message);
    exit(EXIT_FAILURE);
  }
}

static void *allocate(moekern_context context, size_t bytes, moekern_buffer *buffer) {
  void *data;
  check(moekern_buffer_create(context, bytes, buffer, &data, &error));
  return data;
}

/* A workspace wraps scratch memory, sized once for the largest batch. */
static moekern_workspace create_workspace(moekern_context context, moekern_layer layer,
                                          moekern_buffer *scratch) {
  moekern_batch_limits limits;
  moekern_workspace_options options;
  moekern_workspace workspace;

  INIT(limits);
  limits.tokens = TOKENS;
  INIT(options);
  check(moekern_layer_scratch_size(layer, &limits, &options.scratch_bytes, &error));
  options.scratch = allocate(context, options.scratch_bytes, scratch);
  check(moekern_workspace_create(context, &options, &workspace, &error));
  return workspace;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Returns the seconds that a run takes. On a GPU a run only enqueues its work, here on the NULL
 * stream, so the clock stops after a synchronize. */
static double run_layer(moekern_context context, moekern_layer layer, moekern_workspace workspace,
                        struct batch *batch, int runs) {
  const double start = now();
  const moekern_layer_args args = view_batch(batch);
  int run;

  for (run = 0; run < runs; ++run) {
    check(moekern_layer_run(layer, workspace, &args, NULL, &error));
  }
  check(moekern_context_synchronize(context, NULL, &error));
  return (now() - start) / runs;
}

int main(void) {
  static struct batch batch;
  struct batch *device_batch;
  struct expert *device_experts;
  struct layer_view view;
  moekern_buffer batch_memory, expert_memory, scratch_memory;
  moekern_context context;
  moekern_context_info info;
  moekern_layer layer;
  moekern_workspace workspace;
  double seconds, relative_error;
  int id;

  check(moekern_context_create(NULL, &context, &error));
  INIT(info);
  check(moekern_context_describe(context, &info, &error));
  printf("layer:  Qwen3-30B-A3B in bf16 (%d experts, top-%d, hidden %d, width %d), %d tokens\n",
         EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS);
  printf("device: %s (%s kernels, %d %s)\n", info.name, info.kernels, info.workers,
         info.backend == MOEKERN_BACKEND_CUDA ? "SMs" : "threads");

  device_experts = allocate(context, EXPERTS * sizeof(struct expert), &expert_memory);
  for (id = 0; id < EXPERTS; ++id) {
    check(moekern_context_copy(context, &device_experts[id], seeded_expert(id),
                               sizeof(struct expert), NULL, &error));
  }
  check(moekern_layer_create(context, view_layer(device_experts, &view), &layer, &error));
  workspace = create_workspace(context, layer, &scratch_memory);

  seed_batch(&batch, 1);
  device_batch = allocate(context, sizeof batch, &batch_memory);
  check(moekern_context_copy(context, device_batch, &batch, sizeof batch, NULL, &error));
  run_layer(context, layer, workspace, device_batch, 1); /* a warm-up */
  seconds = run_layer(context, layer, workspace, device_batch, TIMED_RUNS);
  check(moekern_context_copy(context, &batch, device_batch, sizeof batch, NULL, &error));
  printf("time:   %.3f ms a run (mean of %d)\n", seconds * 1e3, TIMED_RUNS);

  /* Any order will do: each handle keeps alive what it was made from. */
  check(moekern_context_destroy(context, &error));
  check(moekern_layer_destroy(layer, &error));
  check(moekern_workspace_destroy(workspace, &error));
  check(moekern_buffer_destroy(scratch_memory, &error));
  check(moekern_buffer_destroy(expert_memory, &error));
  check(moekern_buffer_destroy(batch_memory, &error));

  relative_error = error_against_reference(&batch);
  printf("error:  %.3f%% against a double-precision reference (bound: %.2f%%)\n",
         relative_error * 100, LARGEST_ERROR * 100);
  return relative_error <= LARGEST_ERROR ? EXIT_SUCCESS : EXIT_FAILURE;
}
