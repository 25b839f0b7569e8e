/* The layer of layer.c call by call, and the calls that prepare weights and placements. */
#include "client.h"

#include <string.h>

enum { BLOCK_SIZE = 2 };

static moekern_tensor logits_from_a_transposed_router(void) {
  static const float expected[TOKENS * EXPERTS] = {-1, 0, 1, 2,  0, 1, 2,  3,
                                                   1,  2, 3, -1, 2, 3, -1, 0};
  static float transposed[WIDTH * EXPERTS];
  moekern_repack_args *repack = NEW(moekern_repack_args);
  moekern_linear_args *linear = NEW(moekern_linear_args);
  size_t expert;
  for (expert = 0; expert < EXPERTS; ++expert) {
    transposed[expert * EXPERTS + expert] = 1;
  }
  repack->source = tensor(MOEKERN_DTYPE_BF16, 0, WIDTH, EXPERTS, transposed);
  repack->destination = tensor(MOEKERN_DTYPE_BF16, 0, EXPERTS, WIDTH, NULL);
  WORKS(moekern_repack(context, repack, NULL, error));
  linear->matrix = plain_matrix(repack->destination);
  linear->input = token_tensor();
  linear->output = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, EXPERTS, NULL);
  WORKS(moekern_linear(context, linear, NULL, error));
  EXPECT(holds(linear->output, expected));
  return linear->output;
}

static moekern_route_args *route(moekern_tensor logits, const moekern_routing *routing,
                                 const moekern_token_routing *token_routing) {
  moekern_route_args *args = NEW(moekern_route_args);
  args->routing = routing;
  args->logits = logits;
  args->ids = tensor(MOEKERN_DTYPE_I32, 0, TOKENS, TOP_K, NULL);
  args->weights = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, TOP_K, NULL);
  args->token_routing = token_routing;
  WORKS(moekern_route(context, args, NULL, error));
  return args;
}

static void check_token_types(moekern_tensor logits) {
  static const moekern_expert_range ranges[] = {{0, 2}, {1, 3}};
  static const float types[TOKENS] = {0, 1, 2, 1}, ids[ROUTES] = {1, 0, 3, 2, -1, -1, 1, 3};
  moekern_routing *routing = model_routing();
  moekern_token_routing *token_routing = NEW(moekern_token_routing);
  routing->score = MOEKERN_SCORE_SIGMOID;
  routing->type_ranges = ranges;
  routing->type_count = 2;
  token_routing->types = tensor(MOEKERN_DTYPE_I32, 0, 0, TOKENS, types);
  EXPECT(holds(route(logits, routing, token_routing)->ids, ids));
}

static const moekern_alignment *align(moekern_tensor ids) {
  static const float sorted[] = {7, 8, 5, 6, 1, 3, 4, 8, 0, 2, 8, 8};
  static const float experts[] = {0, 1, 2, 2, 3, -1}, padded_count = 10;
  moekern_alignment *alignment = NEW(moekern_alignment);
  moekern_align_args *args = NEW(moekern_align_args);
  size_t sorted_length = 0, block_count = 0, bytes = 0;
  alignment->block_size = BLOCK_SIZE;
  args->ids = ids;
  args->experts = EXPERTS;
  args->alignment = alignment;
  WORKS(moekern_align_lengths(args, &sorted_length, &block_count, error));
  EXPECT(sorted_length == sizeof sorted / sizeof(float) && block_count == 6);
  alignment->sorted_ids = tensor(MOEKERN_DTYPE_I32, 0, 0, sorted_length, NULL);
  alignment->block_experts = tensor(MOEKERN_DTYPE_I32, 0, 0, block_count, NULL);
  alignment->padded_count = tensor(MOEKERN_DTYPE_I32, 0, 0, 1, NULL);
  WORKS(moekern_align_scratch_size(context, args, &bytes, error));
  WORKS(moekern_align(workspace_of(bytes), args, NULL, error));
  EXPECT(holds(alignment->sorted_ids, sorted));
  EXPECT(holds(alignment->block_experts, experts));
  EXPECT(holds(alignment->padded_count, &padded_count));
  return alignment;
}

static moekern_gemm_args *gemm_of(const moekern_matrix *matrix, const moekern_alignment *alignment,
                                  moekern_tensor input) {
  moekern_gemm_args *args = NEW(moekern_gemm_args);
  args->matrix = matrix;
  args->alignment = alignment;
  args->input = input;
  args->output = tensor(MOEKERN_DTYPE_BF16, 0, ROUTES, WIDTH, NULL);
  args->routes_per_row = input.shape[0] == TOKENS ? TOP_K : 1;
  return args;
}

static moekern_tensor multiply(const moekern_gemm_args *args) {
  size_t bytes = 0;
  WORKS(moekern_gemm_scratch_size(context, args, &bytes, error));
  WORKS(moekern_gemm(workspace_of(bytes), args, NULL, error));
  return args->output;
}

static void check_experts(const moekern_route_args *routed, const moekern_alignment *alignment) {
  const moekern_bank *bank = model_bank();
  moekern_gemm_args *gate_up = gemm_of(bank->gate, alignment, token_tensor());
  moekern_combine_args *combine = NEW(moekern_combine_args);
  gate_up->up = bank->up;
  gate_up->activation = bank->activation;
  combine->input = multiply(gemm_of(bank->down, alignment, multiply(gate_up)));
  EXPECT(holds(combine->input, route_rows));
  combine->weights = routed->weights;
  combine->ids = routed->ids;
  combine->experts = EXPERTS;
  combine->output = tensor(MOEKERN_DTYPE_BF16, 0, TOKENS, WIDTH, NULL);
  WORKS(moekern_combine(context, combine, NULL, error));
  EXPECT(holds(combine->output, output_rows));
}

static moekern_tensor bytes_of(int dtype, size_t columns, float byte) {
  static float values[EXPERTS * WIDTH * WIDTH];
  size_t i;
  for (i = 0; i < sizeof values / sizeof(float); ++i) {
    values[i] = byte;
  }
  return tensor(dtype, EXPERTS, WIDTH, columns, values);
}

/* The weights of even inputs are 1 and those of odd ones 2, all with the scale 2. */
static void check_four_bit_weights(const moekern_alignment *alignment) {
  static float expected[ROUTES * WIDTH];
  moekern_matrix *matrix = plain_matrix(bytes_of(MOEKERN_DTYPE_U8, WIDTH / 2, 0x42));
  size_t bytes = 0, i, input;
  matrix->scales = bytes_of(MOEKERN_DTYPE_F8_E8M0, WIDTH / 32, 128);
  matrix->encoding = MOEKERN_ENCODING_MXFP4;
  WORKS(moekern_pack_size(context, matrix, &bytes, error));
  matrix->packed = tensor(MOEKERN_DTYPE_U8, 0, EXPERTS, bytes, NULL);
  WORKS(moekern_pack(context, matrix, NULL, error));
  matrix->values.data = matrix->scales.data = NULL;
  for (i = 0; i < sizeof expected / sizeof(float); ++i) {
    for (input = 0; input < WIDTH; ++input) {
      expected[i] += token_rows[i / WIDTH / TOP_K * WIDTH + input] * (input % 2 ? 4.0F : 2.0F);
    }
  }
  EXPECT(holds(multiply(gemm_of(matrix, alignment, token_tensor())), expected));
}

/* The scale 3 / 448 takes -1, 0, 1, 2 and 3 to -144, 0, 144, 288 and 448. */
static void check_quantize(void) {
  static const float codes[] = {0xF1, 0, 0x71, 0x79, 0x7E};
  static const float scales[TOKENS] = {3.0F / 448, 3.0F / 448, 3.0F / 448, 3.0F / 448};
  float expected[TOKENS * WIDTH];
  moekern_quantize_args *args = NEW(moekern_quantize_args);
  int i;
  for (i = 0; i < TOKENS * WIDTH; ++i) {
    expected[i] = codes[(int)token_rows[i] + 1];
  }
  args->input = token_tensor();
  args->output = tensor(MOEKERN_DTYPE_F8_E4M3, 0, TOKENS, WIDTH, NULL);
  args->scales = tensor(MOEKERN_DTYPE_F32, 0, TOKENS, 1, NULL);
  args->quantization = MOEKERN_QUANTIZATION_TOKENS;
  WORKS(moekern_quantize(context, args, NULL, error));
  EXPECT(holds(args->output, expected));
  EXPECT(holds(args->scales, scales));
}

static moekern_tensor on_host(int *values, size_t rows, size_t columns) {
  moekern_tensor view;
  memset(&view, 0, sizeof view);
  view.data = values;
  view.dtype = MOEKERN_DTYPE_I32;
  view.rank = columns == 0 ? 1 : 2;
  view.shape[0] = rows;
  view.shape[1] = columns;
  return view;
}

static void check_rebalance(void) {
  int load[EXPERTS] = {1, 2, 9, 3}, slots[EXPERTS + 1] = {0}, counts[EXPERTS] = {0};
  int replicas[EXPERTS][2] = {{0}};
  moekern_rebalance_args *args = NEW(moekern_rebalance_args);
  args->load = on_host(load, EXPERTS, 0);
  args->gpus = 1;
  args->slot_experts = on_host(slots, EXPERTS + 1, 0);
  args->replica_slots = on_host(replicas[0], EXPERTS, 2);
  args->replica_counts = on_host(counts, EXPERTS, 0);
  WORKS(moekern_rebalance(args, error));
  EXPECT(counts[0] == 1 && counts[1] == 1 && counts[2] == 2 && counts[3] == 1);
  EXPECT(slots[replicas[2][0]] == 2 && slots[replicas[2][1]] == 2 && replicas[3][1] == -1);
}

void check_stages(void) {
  const moekern_tensor logits = logits_from_a_transposed_router();
  const moekern_route_args *routed = route(logits, model_routing(), NULL);
  const moekern_alignment *alignment;
  EXPECT(holds(routed->ids, chosen_ids));
  EXPECT(holds(routed->weights, chosen_weights));
  alignment = align(routed->ids);
  check_experts(routed, alignment);
  check_four_bit_weights(alignment);
  check_token_types(logits);
  check_quantize();
  check_rebalance();
}
