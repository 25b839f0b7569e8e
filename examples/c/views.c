#include "views.h"

/* One matrix of each expert, given the first one's. Strides describe the weights where they lie,
 * here in an array of structs, so nothing is converted or copied. */
static moekern_matrix expert_matrix(void *first, size_t outputs, size_t inputs) {
  moekern_matrix matrix;
  INIT(matrix);
  matrix.values.data = first;
  matrix.values.dtype = MOEKERN_DTYPE_BF16;
  matrix.values.rank = 3;
  matrix.values.shape[0] = EXPERTS;
  matrix.values.shape[1] = outputs;
  matrix.values.shape[2] = inputs;
  matrix.values.strides[0] = sizeof(struct expert) / sizeof(bf16);
  matrix.values.strides[1] = inputs;
  matrix.values.strides[2] = 1;
  return matrix;
}

const moekern_layer_options *view_layer(struct expert *experts, struct layer_view *view) {
  view->gate = expert_matrix(experts->gate, WIDTH, HIDDEN);
  view->up = expert_matrix(experts->up, WIDTH, HIDDEN);
  view->down = expert_matrix(experts->down, HIDDEN, WIDTH);

  INIT(view->bank);
  view->bank.gate = &view->gate;
  view->bank.up = &view->up;
  view->bank.down = &view->down;
  view->banks[0] = &view->bank;

  INIT(view->routing); /* softmax, renormalised over the chosen experts */
  view->routing.top_k = TOP_K;

  INIT(view->options);
  view->options.banks = view->banks;
  view->options.bank_count = 1;
  view->options.routing = &view->routing;
  return &view->options;
}

/* A dense [TOKENS, columns] tensor. */
static moekern_tensor token_rows(void *data, int dtype, size_t columns) {
  moekern_tensor tensor;
  memset(&tensor, 0, sizeof tensor);
  tensor.data = data;
  tensor.dtype = dtype;
  tensor.rank = 2;
  tensor.shape[0] = TOKENS;
  tensor.shape[1] = columns;
  return tensor;
}

moekern_layer_args view_batch(struct batch *batch) {
  moekern_layer_args args;
  INIT(args);
  args.input = token_rows(batch->input, MOEKERN_DTYPE_BF16, HIDDEN);
  args.logits = token_rows(batch->logits, MOEKERN_DTYPE_F32, EXPERTS);
  args.output = token_rows(batch->output, MOEKERN_DTYPE_BF16, HIDDEN);
  return args;
}
