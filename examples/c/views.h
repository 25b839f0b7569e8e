/* Describes the model's weights and batches to moekern, in whichever memory they lie. Nothing here
 * calls the library, so it also serves a program that loads it at run time. */
#ifndef VIEWS_H
#define VIEWS_H

#include "model.h"

#include <moekern.h>

#include <string.h>

/* Zero is the default of every field but the size. */
#define INIT(value) (memset(&(value), 0, sizeof(value)), (value).struct_size = sizeof(value))

/* A layer's options and all that they point to. It is needed only until the layer is created. */
struct layer_view {
  moekern_matrix gate, up, down;
  moekern_bank bank;
  const moekern_bank *banks[1];
  moekern_routing routing;
  moekern_layer_options options;
};

/* Fills in `view` for an array of EXPERTS experts, and returns its options. */
const moekern_layer_options *view_layer(struct expert *experts, struct layer_view *view);

moekern_layer_args view_batch(struct batch *batch);

#endif
