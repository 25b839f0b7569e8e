/* Built as strict C89, so that the header stays usable from it. */
#include "moekern.h"

#include <string.h>

int best_expert_from_c89(float *logits, size_t experts, moekern_expert_range allowed);

static moekern_tensor one_row(void *data, int dtype, size_t length) {
  moekern_tensor row;
  memset(&row, 0, sizeof row);
  row.data = data;
  row.dtype = dtype;
  row.rank = 2;
  row.shape[0] = 1;
  row.shape[1] = length;
  return row;
}

/* Gives -1 if a call fails. */
int best_expert_from_c89(float *logits, size_t experts, moekern_expert_range allowed) {
  moekern_context_options options;
  moekern_context context;
  moekern_routing routing;
  moekern_route_args args;
  int id = -1;
  float weight;

  memset(&options, 0, sizeof options);
  options.struct_size = sizeof options;
  options.backend = MOEKERN_BACKEND_CPU;
  memset(&routing, 0, sizeof routing);
  routing.struct_size = sizeof routing;
  routing.top_k = 1;
  routing.type_ranges = &allowed;
  routing.type_count = 1;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.routing = &routing;
  args.logits = one_row(logits, MOEKERN_DTYPE_F32, experts);
  args.ids = one_row(&id, MOEKERN_DTYPE_I32, 1);
  args.weights = one_row(&weight, MOEKERN_DTYPE_F32, 1);

  if (moekern_context_create(&options, &context, NULL) == MOEKERN_STATUS_OK) {
    moekern_route(context, &args, NULL, NULL);
    moekern_context_destroy(context, NULL);
  }
  return id;
}
