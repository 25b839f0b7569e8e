/* Token t holds (t + c) % 5 - 1 in channel c, and its first channels are its logits. Expert e's
 * gate passes it on, its up multiplies it by e + 1, and its down moves it one channel lower. */
#include "client.h"

#include <string.h>

/* The two winners' logits are always 1 apart, and the routing's scale is 2. */
#define FIRST 1.4621172F
#define SECOND 0.5378828F

const float chosen_ids[ROUTES] = {3, 2, 3, 2, 2, 1, 1, 0};
const float chosen_weights[ROUTES] = {FIRST, SECOND, FIRST, SECOND, FIRST, SECOND, FIRST, SECOND};
const float chosen_counts[EXPERTS] = {1, 2, 3, 2};
float token_rows[TOKENS * WIDTH], route_rows[ROUTES * WIDTH], output_rows[TOKENS * WIDTH];

void work_out_answers(void) {
  int i;
  for (i = 0; i < TOKENS * WIDTH; ++i) {
    token_rows[i] = (float)((i / WIDTH + i % WIDTH) % 5 - 1);
  }
  for (i = 0; i < ROUTES * WIDTH; ++i) {
    const int route = i / WIDTH, row = route / TOP_K * WIDTH;
    const float x = token_rows[row + (i + 1) % WIDTH];
    route_rows[i] = (x > 0 ? x : 0) * ((chosen_ids[route] + 1) * x + 1);
    output_rows[row + i % WIDTH] += chosen_weights[route] * route_rows[i];
  }
}

moekern_tensor token_tensor(void) {
  return tensor(MOEKERN_DTYPE_BF16, 0, TOKENS, WIDTH, token_rows);
}

moekern_matrix *plain_matrix(moekern_tensor values) {
  moekern_matrix *matrix = NEW(moekern_matrix);
  matrix->values = values;
  return matrix;
}

/* Output n of expert e is input n + shift, times 1 + e * growth. */
moekern_matrix *diagonal(int experts, int outputs, int shift, int growth) {
  static float values[EXPERTS * WIDTH * WIDTH];
  int row;
  memset(values, 0, sizeof values);
  for (row = 0; row < experts * outputs; ++row) {
    const int factor = 1 + row / outputs * growth;
    values[row * WIDTH + (row + shift) % WIDTH] = (float)factor;
  }
  return plain_matrix(tensor(MOEKERN_DTYPE_BF16, experts, outputs, WIDTH, values));
}

moekern_bank *model_bank(void) {
  moekern_activation *activation = NEW(moekern_activation);
  moekern_bank *bank = NEW(moekern_bank);
  activation->function = MOEKERN_ACTIVATION_RELU;
  activation->up_offset = 1;
  bank->gate = diagonal(EXPERTS, WIDTH, 0, 0);
  bank->up = diagonal(EXPERTS, WIDTH, 0, 1);
  bank->down = diagonal(EXPERTS, WIDTH, 1, 0);
  bank->activation = activation;
  return bank;
}

moekern_routing *model_routing(void) {
  static const float zeros[EXPERTS];
  moekern_routing *routing = NEW(moekern_routing);
  routing->top_k = TOP_K;
  routing->scale = 2;
  routing->load = tensor(MOEKERN_DTYPE_I32, 0, 0, EXPERTS, zeros);
  return routing;
}

moekern_layer_options *model_options(void) {
  static const moekern_bank *banks[1];
  moekern_layer_options *options = NEW(moekern_layer_options);
  banks[0] = model_bank();
  options->banks = banks;
  options->bank_count = 1;
  options->routing = model_routing();
  options->router = diagonal(1, EXPERTS, 0, 0);
  options->ranks = 1;
  return options;
}

static moekern_workspace workspace_for(moekern_layer layer, moekern_exchange exchange) {
  moekern_batch_limits *limits = NEW(moekern_batch_limits);
  size_t bytes = 0;
  limits->tokens = TOKENS;
  limits->exchange = exchange;
  WORKS(moekern_layer_scratch_size(layer, limits, &bytes, error));
  return workspace_of(bytes);
}

void check_layer(moekern_exchange exchange) {
  const moekern_layer_options *options = model_options();
  moekern_layer_args *args = NEW(moekern_layer_args);
  moekern_layer layer = {0};
  moekern_workspace workspace;
  WORKS(moekern_layer_create(context, options, &layer, error));
  workspace = workspace_for(layer, exchange);
  args->input = token_tensor();
  args->output = tensor(MOEKERN_DTYPE_BF16, 0, TOKENS, WIDTH, NULL);
  args->exchange = exchange;
  WORKS(moekern_layer_run(layer, workspace, args, NULL, error));
  EXPECT(holds(args->output, output_rows));
  EXPECT(holds(options->routing->load, chosen_counts));

  args->ids = tensor(MOEKERN_DTYPE_I32, 0, TOKENS, TOP_K, chosen_ids);
  args->weights = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, TOP_K, chosen_weights);
  args->output = args->input;
  WORKS(moekern_layer_run(layer, workspace, args, NULL, error));
  EXPECT(holds(args->output, output_rows));
  WORKS(moekern_layer_destroy(layer, error));
}

/* Only what no release could give a meaning. */
void check_layer_refusals(void) {
  moekern_layer_options *options = model_options();
  moekern_routing *routing = model_routing();
  moekern_layer_args *args = NEW(moekern_layer_args);
  moekern_exchange no_exchange = {0};
  moekern_layer layer = {77};
  moekern_workspace workspace;
  options->routing = routing;
  routing->top_k = EXPERTS + 1;
  GIVES(MOEKERN_STATUS_INVALID_ARGUMENT, moekern_layer_create(context, options, &layer, error));
  EXPECT(layer.opaque == 77 && strstr(error->message, "top_k") != NULL);
  routing->top_k = TOP_K;
  WORKS(moekern_layer_create(context, options, &layer, error));
  EXPECT(error->message[0] == '\0');

  workspace = workspace_for(layer, no_exchange);
  GIVES(MOEKERN_STATUS_INVALID_ARGUMENT, moekern_layer_run(layer, workspace, NULL, NULL, error));
  args->input = token_tensor();
  args->output = token_tensor();
  args->input.shape[0] = TOKENS - 1;
  GIVES(MOEKERN_STATUS_INVALID_ARGUMENT, moekern_layer_run(layer, workspace, args, NULL, error));
  EXPECT(holds(args->output, token_rows));
  args->input.shape[0] = TOKENS;
  WORKS(moekern_layer_run(layer, workspace, args, NULL, error));
  EXPECT(holds(args->output, output_rows));

  WORKS(moekern_layer_destroy(layer, error));
  GIVES(MOEKERN_STATUS_INVALID_HANDLE, moekern_layer_run(layer, workspace, args, NULL, error));
}
