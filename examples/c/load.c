/* Loads moekern at run time, so that the program starts without it, and runs a layer on the GPU if
 * there is one and else on the CPU.  Usage: load [path of libmoekern.so.0] */
#include "model.h"
#include "views.h"

#include <moekern.h>

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define FUNCTIONS(X)                                                                               \
  X(version)                                                                                       \
  X(context_create)                                                                                \
  X(context_describe)                                                                              \
  X(context_copy)                                                                                  \
  X(context_destroy)                                                                               \
  X(buffer_create)                                                                                 \
  X(buffer_destroy)                                                                                \
  X(layer_create)                                                                                  \
  X(layer_scratch_size)                                                                            \
  X(layer_run)                                                                                     \
  X(layer_destroy)                                                                                 \
  X(workspace_create)                                                                              \
  X(workspace_destroy)

/* The header gives each pointer its type, and nothing is linked. */
#define DECLARE(name) __typeof__(moekern_##name) *(name);
static struct { FUNCTIONS(DECLARE) } moekern;

/* Returns NULL, or why the library cannot be used. */
static const char *load_library(const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) {
    return dlerror();
  }
#define FIND(name)                                                                                 \
  moekern.name = (__typeof__(moekern.name))dlsym(library, "moekern_" #name);                       \
  if (moekern.name == NULL) {                                                                      \
    return dlerror();                                                                              \
  }
  FUNCTIONS(FIND)
  return moekern.version() / 1000000 == MOEKERN_VERSION / 1000000 ? NULL
                                                                  : "it has another major version";
}

static moekern_error error;

static void check(moekern_status status) {
  if (status != MOEKERN_STATUS_OK) {
    fprintf(stderr, "moekern: %s\n", error.message);
    exit(EXIT_FAILURE);
  }
}

static void run_layer(moekern_context context, struct batch *batch) {
  struct memory {
    struct expert experts[EXPERTS];
    struct batch batch;
  };
  moekern_buffer buffer;
  void *data;
  check(moekern.buffer_create(context, sizeof(struct memory), &buffer, &data, &error));
  struct memory *device = data;
  for (int id = 0; id < EXPERTS; ++id) {
    check(moekern.context_copy(context, &device->experts[id], seeded_expert(id),
                               sizeof(struct expert), NULL, &error));
  }
  struct layer_view view;
  moekern_layer layer;
  check(moekern.layer_create(context, view_layer(device->experts, &view), &layer, &error));

  const moekern_batch_limits limits = {.struct_size = sizeof limits, .tokens = TOKENS};
  moekern_workspace_options options = {.struct_size = sizeof options};
  moekern_buffer scratch;
  moekern_workspace workspace;
  check(moekern.layer_scratch_size(layer, &limits, &options.scratch_bytes, &error));
  check(moekern.buffer_create(context, options.scratch_bytes, &scratch, &options.scratch, &error));
  check(moekern.workspace_create(context, &options, &workspace, &error));

  const moekern_layer_args args = view_batch(&device->batch);
  check(moekern.context_copy(context, &device->batch, batch, sizeof *batch, NULL, &error));
  check(moekern.layer_run(layer, workspace, &args, NULL, &error));
  check(moekern.context_copy(context, batch, &device->batch, sizeof *batch, NULL, &error));

  check(moekern.workspace_destroy(workspace, &error));
  check(moekern.layer_destroy(layer, &error));
  check(moekern.buffer_destroy(scratch, &error));
  check(moekern.buffer_destroy(buffer, &error));
}

int main(int argc, char **argv) {
  const char *obstacle = load_library(argc > 1 ? argv[1] : "libmoekern.so.0");
  if (obstacle != NULL) {
    /* A server would go on with kernels of its own. */
    printf("moekern is not available: %s\n", obstacle);
    return EXIT_FAILURE;
  }

  moekern_context context;
  moekern_context_info info = {.struct_size = sizeof info};
  check(moekern.context_create(NULL, &context, &error));
  check(moekern.context_describe(context, &info, &error));
  static struct batch batch;
  seed_batch(&batch, 1);
  run_layer(context, &batch);
  check(moekern.context_destroy(context, &error));

  const double relative_error = error_against_reference(&batch);
  printf("%s (%s kernels): error %.3f%% (bound: %.2f%%)\n", info.name, info.kernels,
         relative_error * 100, LARGEST_ERROR * 100);
  return relative_error <= LARGEST_ERROR ? EXIT_SUCCESS : EXIT_FAILURE;
}
