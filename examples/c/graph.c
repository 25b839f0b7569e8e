/* Shares one layer between two CUDA streams, in the program's own memory. Each stream captures its
 * very first run in a graph, and replays it with new tokens and new routing. */
#include "model.h"
#include "views.h"

#include <moekern.h>

#include <cuda_runtime_api.h>

#include <stdio.h>
#include <stdlib.h>

enum { LANES = 2, STEPS = 4, EXIT_SKIPPED = 77 };

static moekern_error error;

static void check(moekern_status status) {
  if (status != MOEKERN_STATUS_OK) {
    fprintf(stderr, "moekern: %s\n", error.message);
    exit(EXIT_FAILURE);
  }
}

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
    exit(EXIT_FAILURE);
  }
}

static void *allocate(size_t bytes) {
  void *data;
  check_cuda(cudaMalloc(&data, bytes));
  return data;
}

/* What each stream needs for itself. */
struct lane {
  cudaStream_t stream;
  cudaGraphExec_t step;
  moekern_workspace workspace;
  void *scratch;
  struct batch *host, *device;
};

static struct lane create_lane(moekern_context context, moekern_layer layer) {
  struct lane lane = {.device = allocate(sizeof(struct batch))};
  check_cuda(cudaMallocHost((void **)&lane.host, sizeof(struct batch)));
  check_cuda(cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));

  const moekern_batch_limits limits = {.struct_size = sizeof limits, .tokens = TOKENS};
  moekern_workspace_options options = {.struct_size = sizeof options};
  check(moekern_layer_scratch_size(layer, &limits, &options.scratch_bytes, &error));
  options.scratch = lane.scratch = allocate(options.scratch_bytes);
  check(moekern_workspace_create(context, &options, &lane.workspace, &error));
  return lane;
}

/* The graph fixes addresses and shapes. The values there may change between replays. */
static void capture_step(struct lane *lane, moekern_layer layer) {
  const moekern_layer_args args = view_batch(lane->device);
  const size_t bytes = sizeof(struct batch);
  cudaGraph_t graph;
  check_cuda(cudaStreamBeginCapture(lane->stream, cudaStreamCaptureModeGlobal));
  check_cuda(cudaMemcpyAsync(lane->device, lane->host, bytes, cudaMemcpyDefault, lane->stream));
  check(moekern_layer_run(layer, lane->workspace, &args, lane->stream, &error));
  check_cuda(cudaMemcpyAsync(lane->host, lane->device, bytes, cudaMemcpyDefault, lane->stream));
  check_cuda(cudaStreamEndCapture(lane->stream, &graph));
  check_cuda(cudaGraphInstantiateWithFlags(&lane->step, graph, 0));
  check_cuda(cudaGraphDestroy(graph));
}

static void destroy_lane(const struct lane *lane) {
  check_cuda(cudaGraphExecDestroy(lane->step));
  check_cuda(cudaStreamDestroy(lane->stream));
  check(moekern_workspace_destroy(lane->workspace, &error));
  check_cuda(cudaFree(lane->scratch));
  check_cuda(cudaFree(lane->device));
  check_cuda(cudaFreeHost(lane->host));
}

/* Returns the number of outputs that miss the bound. */
static int run_step(const struct lane *lanes, int step) {
  for (int i = 0; i < LANES; ++i) {
    seed_batch(lanes[i].host, step * LANES + i);
  }
  for (int i = 0; i < LANES; ++i) {
    check_cuda(cudaGraphLaunch(lanes[i].step, lanes[i].stream));
  }
  int wrong = 0;
  for (int i = 0; i < LANES; ++i) {
    check_cuda(cudaStreamSynchronize(lanes[i].stream));
    const double relative_error = error_against_reference(lanes[i].host);
    printf("step %d, stream %d: error %.3f%% (bound: %.2f%%)\n", step, i, relative_error * 100,
           LARGEST_ERROR * 100);
    wrong += !(relative_error <= LARGEST_ERROR);
  }
  return wrong;
}

int main(void) {
  /* It binds device 0's primary context, which this program's CUDA runtime uses too. */
  const moekern_context_options gpu = {.struct_size = sizeof gpu, .backend = MOEKERN_BACKEND_CUDA};
  moekern_context context;
  const moekern_status status = moekern_context_create(&gpu, &context, &error);
  if (status == MOEKERN_STATUS_UNAVAILABLE) {
    printf("this example needs a GPU: %s\n", error.message);
    return EXIT_SKIPPED;
  }
  check(status);

  struct expert *experts = allocate(EXPERTS * sizeof *experts);
  for (int id = 0; id < EXPERTS; ++id) {
    check_cuda(cudaMemcpy(&experts[id], seeded_expert(id), sizeof *experts, cudaMemcpyDefault));
  }
  check_cuda(cudaDeviceSynchronize()); /* non-blocking streams would not wait for those copies */
  struct layer_view view;
  moekern_layer layer;
  check(moekern_layer_create(context, view_layer(experts, &view), &layer, &error));

  struct lane lanes[LANES];
  for (int i = 0; i < LANES; ++i) {
    lanes[i] = create_lane(context, layer);
    capture_step(&lanes[i], layer);
  }
  int wrong = 0;
  for (int step = 0; step < STEPS; ++step) {
    wrong += run_step(lanes, step);
  }

  for (int i = 0; i < LANES; ++i) {
    destroy_lane(&lanes[i]);
  }
  check(moekern_layer_destroy(layer, &error));
  check_cuda(cudaFree(experts));
  check(moekern_context_destroy(context, &error));
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
