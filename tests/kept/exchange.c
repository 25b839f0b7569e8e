/* An exchange of one rank, whose transport is a copy. */
#include "client.h"

static int copy_to_self(void *user, const moekern_transfer *transfer) {
  EXPECT(user == &context && transfer->struct_size >= sizeof *transfer);
  EXPECT(transfer->ranks == 1 && transfer->timeout_ms == 20000);
  EXPECT(transfer->send_bytes[0] == transfer->receive_bytes[0]);
  return moekern_context_copy(context, (char *)transfer->receive + transfer->receive_offsets[0],
                              (const char *)transfer->send + transfer->send_offsets[0],
                              transfer->send_bytes[0], transfer->stream, NULL);
}

static moekern_exchange connected(size_t route_capacity) {
  moekern_exchange_options *options = NEW(moekern_exchange_options);
  moekern_exchange_card *card = guarded(sizeof *card);
  moekern_exchange exchange = {0};
  options->ranks = 1;
  options->experts = EXPERTS;
  options->top_k = TOP_K;
  options->hidden = WIDTH;
  options->capacity = TOKENS;
  options->route_capacity = route_capacity;
  options->dtype = MOEKERN_DTYPE_BF16;
  options->transport = MOEKERN_TRANSPORT_CALLBACK;
  options->timeout_ms = 20000;
  options->all_to_all = copy_to_self;
  options->user = &context;
  WORKS(moekern_exchange_create(context, options, &exchange, card, error));
  WORKS(moekern_exchange_connect(&exchange, 1, card, 1, error));
  return exchange;
}

static moekern_dispatch_args *dispatch_args(void) {
  moekern_dispatch_args *args = NEW(moekern_dispatch_args);
  args->input = token_tensor();
  args->ids = tensor(MOEKERN_DTYPE_I32, 0, TOKENS, TOP_K, chosen_ids);
  args->weights = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, TOP_K, chosen_weights);
  args->received = tensor(MOEKERN_DTYPE_BF16, 0, TOKENS, WIDTH, NULL);
  args->received_ids = tensor(MOEKERN_DTYPE_I32, 0, TOKENS, TOP_K, NULL);
  args->received_weights = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, TOP_K, NULL);
  args->received_counts = tensor(MOEKERN_DTYPE_I32, 0, 0, 1, NULL);
  return args;
}

static void check_steps(moekern_exchange exchange) {
  static const float rows = TOKENS;
  const moekern_dispatch_args *dispatch = dispatch_args();
  moekern_combine_args *combine = NEW(moekern_combine_args);
  moekern_sum_args *sum = NEW(moekern_sum_args);
  WORKS(moekern_exchange_dispatch(exchange, dispatch, NULL, error));
  EXPECT(holds(dispatch->received, token_rows));
  EXPECT(holds(dispatch->received_ids, chosen_ids));
  EXPECT(holds(dispatch->received_weights, chosen_weights));
  EXPECT(holds(dispatch->received_counts, &rows));

  combine->input = tensor(MOEKERN_DTYPE_BF16, 0, ROUTES, WIDTH, route_rows);
  combine->weights = dispatch->weights;
  combine->ids = dispatch->ids;
  combine->experts = EXPERTS;
  combine->output = tensor(MOEKERN_DTYPE_BF16, 0, TOKENS, WIDTH, NULL);
  WORKS(moekern_exchange_combine(exchange, combine, NULL, error));
  EXPECT(holds(combine->output, output_rows));

  sum->input = tensor(MOEKERN_DTYPE_I32, 0, 0, EXPERTS, chosen_counts);
  sum->output = tensor(MOEKERN_DTYPE_I32, 0, 0, EXPERTS, NULL);
  WORKS(moekern_exchange_sum(exchange, sum, NULL, error));
  EXPECT(holds(sum->output, chosen_counts));
}

static void check_too_many_routes(void) {
  static const float no_rows = 0;
  const moekern_exchange exchange = connected(ROUTES - 1);
  const moekern_dispatch_args *dispatch = dispatch_args();
  const moekern_status status = moekern_exchange_dispatch(exchange, dispatch, NULL, error);
  EXPECT(status == MOEKERN_STATUS_OK || status == MOEKERN_STATUS_CAPACITY_EXCEEDED);
  WORKS(moekern_context_synchronize(context, NULL, error));
  GIVES(MOEKERN_STATUS_CAPACITY_EXCEEDED, moekern_exchange_status(exchange, error));
  EXPECT(holds(dispatch->received_counts, &no_rows));
  WORKS(moekern_exchange_destroy(exchange, error));
}

void check_exchange(void) {
  const moekern_exchange exchange = connected(0);
  check_steps(exchange);
  check_layer(exchange);
  WORKS(moekern_exchange_status(exchange, error));
  WORKS(moekern_exchange_destroy(exchange, error));
  check_too_many_routes();
}
