/* What 0.2 added, on the layer of layer.c. */
#include "client.h"

#if MOEKERN_VERSION >= 2000

enum { WEIGHT_ROWS = EXPERTS * WIDTH, Q8_WEIGHTS = 32, Q8_BYTES = 34 };

/* The workspace gets its memory only after it is made. */
static void check_run(const moekern_layer_options *options, const float *expected) {
  moekern_batch_limits *limits = NEW(moekern_batch_limits);
  moekern_workspace_options *memory = NEW(moekern_workspace_options);
  moekern_layer_args *args = NEW(moekern_layer_args);
  moekern_plan *plan = NEW(moekern_plan);
  const moekern_workspace workspace = workspace_of(1);
  moekern_buffer scratch = {0};
  moekern_layer layer = {0};
  WORKS(moekern_layer_check(context, options, error));
  WORKS(moekern_layer_create(context, options, &layer, error));
  limits->tokens = TOKENS;
  WORKS(moekern_layer_scratch_size(layer, limits, &memory->scratch_bytes, error));
  WORKS(moekern_buffer_create(context, memory->scratch_bytes, &scratch, &memory->scratch, error));
  WORKS(moekern_workspace_rebind(workspace, memory, error));

  args->input = token_tensor();
  args->output = tensor(MOEKERN_DTYPE_BF16, 0, TOKENS, WIDTH, NULL);
  args->chosen_ids = tensor(MOEKERN_DTYPE_I32, 0, TOKENS, TOP_K, NULL);
  args->chosen_weights = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, TOP_K, NULL);
  WORKS(moekern_layer_plan(layer, args, plan, error));
  EXPECT(plan->kernels[0] != '\0');
  WORKS(moekern_layer_run(layer, workspace, args, NULL, error));
  EXPECT(holds(args->output, expected));
  EXPECT(holds(args->chosen_ids, chosen_ids) && holds(args->chosen_weights, chosen_weights));
  WORKS(moekern_layer_destroy(layer, error));
  WORKS(moekern_buffer_destroy(scratch, error));
}

static moekern_layer_options *with_down(const moekern_matrix *down) {
  static const moekern_bank *banks[1];
  moekern_layer_options *options = model_options();
  moekern_bank *bank = model_bank();
  bank->down = down;
  banks[0] = bank;
  options->banks = banks;
  return options;
}

static void check_routing(void) {
  moekern_layer_options *options = model_options();
  moekern_routing *routing = model_routing();
  options->routing = routing;
  routing->rank_by = MOEKERN_RANK_BY_LOGIT;
  routing->renormalize_epsilon = 1e-6F;
  check_run(options, output_rows);
  routing->logit_scale = -1;
  GIVES(MOEKERN_STATUS_INVALID_ARGUMENT, moekern_layer_check(context, options, error));
}

/* The way in changes nothing, and the way out moves each channel one lower. */
static void check_latent(void) {
  static float expected[TOKENS * WIDTH];
  moekern_layer_options *options = model_options();
  moekern_latent *latent = NEW(moekern_latent);
  int i;
  latent->input = diagonal(1, WIDTH, 0, 0);
  latent->output = diagonal(1, WIDTH, 1, 0);
  options->latent = latent;
  for (i = 0; i < TOKENS * WIDTH; ++i) {
    expected[i] = output_rows[i / WIDTH * WIDTH + (i + 1) % WIDTH];
  }
  check_run(options, expected);
}

/* Beside an epsilon of 2^40 the squares vanish, so weights of 2^21 double the rows. */
static void check_norm(void) {
  static float weights[WIDTH], expected[TOKENS * WIDTH];
  moekern_layer_options *options = model_options();
  moekern_latent *latent = NEW(moekern_latent);
  moekern_norm *norm = NEW(moekern_norm);
  int i;
  for (i = 0; i < TOKENS * WIDTH; ++i) {
    weights[i % WIDTH] = 2097152.0F;
    expected[i] = 2 * output_rows[i];
  }
  norm->weights = tensor(MOEKERN_DTYPE_F32, 0, 0, WIDTH, weights);
  norm->epsilon = 1099511627776.0F;
  norm->order = MOEKERN_NORM_WEIGHTS_AFTER;
  latent->input = diagonal(1, WIDTH, 0, 0);
  latent->output = diagonal(1, WIDTH, 0, 0);
  latent->output_norm = norm;
  options->latent = latent;
  check_run(options, expected);
}

static void check_lossless(void) {
  moekern_matrix *down = diagonal(EXPERTS, WIDTH, 1, 0);
  const moekern_tensor needs = tensor(MOEKERN_DTYPE_I64, 0, 0, EXPERTS, NULL);
  size_t bytes[EXPERTS], most = 0;
  int expert;
  down->encoding = MOEKERN_ENCODING_LOSSLESS;
  WORKS(moekern_pack_measure(context, down, &needs, NULL, error));
  WORKS(moekern_context_copy(context, bytes, needs.data, sizeof bytes, NULL, error));
  for (expert = 0; expert < EXPERTS; ++expert) {
    most = bytes[expert] > most ? bytes[expert] : most;
  }
  down->packed = tensor(MOEKERN_DTYPE_U8, 0, EXPERTS, most, NULL);
  WORKS(moekern_pack(context, down, NULL, error));
  down->values.data = NULL;
  check_run(with_down(down), output_rows);
}

/* A block is the f16 scale 0.5, low byte first, and then its codes. */
static void check_gguf(void) {
  enum { BLOCKS = WIDTH / Q8_WEIGHTS };
  static float bytes[WEIGHT_ROWS][BLOCKS][Q8_BYTES];
  moekern_matrix *down;
  int row, block;
  for (row = 0; row < WEIGHT_ROWS; ++row) {
    const int input = (row + 1) % WIDTH;
    for (block = 0; block < BLOCKS; ++block) {
      bytes[row][block][1] = 0x38;
    }
    bytes[row][input / Q8_WEIGHTS][2 + input % Q8_WEIGHTS] = 2;
  }
  down = plain_matrix(
      tensor(MOEKERN_DTYPE_U8, EXPERTS, WIDTH, (size_t)BLOCKS * Q8_BYTES, (const float *)bytes));
  down->encoding = MOEKERN_ENCODING_GGUF_Q8_0;
  check_run(with_down(down), output_rows);
}

void check_since_0_2(void) {
  check_routing();
  check_latent();
  check_norm();
  check_lossless();
  check_gguf();
}

#endif
