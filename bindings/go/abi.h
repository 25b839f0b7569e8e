// Generated from moekern.h by ./dev declarations. Do not edit.
// Its declarations, so that the module builds where the library is not installed.
// clang-format off
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MOEKERN_VERSION 2000
#define MOEKERN_MAX_EXPERTS 4096
#define MOEKERN_MAX_TOP_K 32
#define MOEKERN_MAX_TOKENS 131072
#define MOEKERN_MAX_WIDTH 65536
#define MOEKERN_WIDTH_MULTIPLE 16
#define MOEKERN_MAX_BLOCK_SIZE 65536
#define MOEKERN_MAX_ALIGNMENT_LENGTH 272629760
#define MOEKERN_MAX_THREADS 1024
#define MOEKERN_MAX_BANKS 3
#define MOEKERN_MAX_VOCABULARY 16777216
#define MOEKERN_MAX_BALANCED_LAYERS 1024
#define MOEKERN_MAX_EXCHANGE_RANKS 1024
#define MOEKERN_MAX_EXCHANGE_ROWS 4194304
#define MOEKERN_STACK_BYTES 32768
#define MOEKERN_MAX_RANK 4
#define MOEKERN_STATUS_OK 0
#define MOEKERN_STATUS_INVALID_ARGUMENT 1
#define MOEKERN_STATUS_INVALID_HANDLE 2
#define MOEKERN_STATUS_UNSUPPORTED 3
#define MOEKERN_STATUS_UNAVAILABLE 4
#define MOEKERN_STATUS_OUT_OF_MEMORY 5
#define MOEKERN_STATUS_DEVICE_ERROR 6
#define MOEKERN_STATUS_INTERNAL 7
#define MOEKERN_STATUS_CAPACITY_EXCEEDED 8
#define MOEKERN_STATUS_PEER_FAILED 9
#define MOEKERN_DTYPE_NONE 0
#define MOEKERN_DTYPE_F32 1
#define MOEKERN_DTYPE_BF16 2
#define MOEKERN_DTYPE_F16 3
#define MOEKERN_DTYPE_F8_E4M3 4
#define MOEKERN_DTYPE_I32 5
#define MOEKERN_DTYPE_I64 6
#define MOEKERN_DTYPE_U32 7
#define MOEKERN_DTYPE_U8 8
#define MOEKERN_DTYPE_F8_E8M0 9
#define MOEKERN_DTYPE_I8 10
#define MOEKERN_ENCODING_PLAIN 0
#define MOEKERN_ENCODING_SCALED 1
#define MOEKERN_ENCODING_MXFP4 2
#define MOEKERN_ENCODING_NVFP4 3
#define MOEKERN_ENCODING_INT4 4
#define MOEKERN_ENCODING_GPTQ 5
#define MOEKERN_ENCODING_GPTQ_V2 6
#define MOEKERN_ENCODING_AWQ 7
#define MOEKERN_ENCODING_LOSSLESS 8
#define MOEKERN_ENCODING_INT8 9
#define MOEKERN_ENCODING_MXFP8 10
#define MOEKERN_ENCODING_GGUF_Q4_0 11
#define MOEKERN_ENCODING_GGUF_Q4_1 12
#define MOEKERN_ENCODING_GGUF_Q5_0 13
#define MOEKERN_ENCODING_GGUF_Q5_1 14
#define MOEKERN_ENCODING_GGUF_Q8_0 15
#define MOEKERN_ENCODING_GGUF_Q2_K 16
#define MOEKERN_ENCODING_GGUF_Q3_K 17
#define MOEKERN_ENCODING_GGUF_Q4_K 18
#define MOEKERN_ENCODING_GGUF_Q5_K 19
#define MOEKERN_ENCODING_GGUF_Q6_K 20
#define MOEKERN_ENCODING_GGUF_IQ4_NL 21
#define MOEKERN_ENCODING_GGUF_IQ4_XS 22
#define MOEKERN_ENCODING_GGUF_MXFP4 23
#define MOEKERN_CONTENTS_IN_ORDER 0
#define MOEKERN_CONTENTS_SETTLED 1
#define MOEKERN_QUANTIZATION_GROUPS 0
#define MOEKERN_QUANTIZATION_POWER_OF_TWO 1
#define MOEKERN_QUANTIZATION_TOKENS 2
#define MOEKERN_QUANTIZATION_NONE 3
#define MOEKERN_ACTIVATION_SILU 0
#define MOEKERN_ACTIVATION_GELU_TANH 1
#define MOEKERN_ACTIVATION_GELU 2
#define MOEKERN_ACTIVATION_RELU 3
#define MOEKERN_ACTIVATION_RELU2 4
#define MOEKERN_ACTIVATION_CAPPED_SILU 5
#define MOEKERN_NORM_WEIGHTS_AFTER 0
#define MOEKERN_NORM_WEIGHTS_BEFORE 1
#define MOEKERN_BACKEND_AUTO 0
#define MOEKERN_BACKEND_CPU 1
#define MOEKERN_BACKEND_CUDA 2
#define MOEKERN_KERNELS_BEST 0
#define MOEKERN_KERNELS_PORTABLE 1
#define MOEKERN_KERNELS_AVX2 2
#define MOEKERN_KERNELS_AVX512 3
#define MOEKERN_PDL_ON 0
#define MOEKERN_PDL_OFF 1
#define MOEKERN_PINNING_OFF 0
#define MOEKERN_PINNING_ON 1
#define MOEKERN_SCORE_SOFTMAX 0
#define MOEKERN_SCORE_SIGMOID 1
#define MOEKERN_SCORE_SQRT_SOFTPLUS 2
#define MOEKERN_SCORE_SPARSEMIXER 3
#define MOEKERN_SCORE_GIVEN 4
#define MOEKERN_GROUP_RANK_TOP2_SUM 0
#define MOEKERN_GROUP_RANK_MAX 1
#define MOEKERN_RENORMALIZE_SUM 0
#define MOEKERN_RENORMALIZE_OFF 1
#define MOEKERN_RENORMALIZE_FLOORED 2
#define MOEKERN_RANK_BY_SCORE 0
#define MOEKERN_RANK_BY_LOGIT 1
#define MOEKERN_TIES_LOWER 0
#define MOEKERN_TIES_HIGHER 1
#define MOEKERN_WEIGHTING_OUTPUT 0
#define MOEKERN_WEIGHTING_INPUT 1
#define MOEKERN_TAIL_MINUS_ONE 0
#define MOEKERN_TAIL_ZERO 1
#define MOEKERN_MAP_BLOCKS 0
#define MOEKERN_MAP_IDS 1
#define MOEKERN_WEIGHT_BEFORE_BIAS 0
#define MOEKERN_WEIGHT_AFTER_BIAS 1
#define MOEKERN_TRANSPORT_PEER_MEMORY 0
#define MOEKERN_TRANSPORT_NCCL 1
#define MOEKERN_TRANSPORT_CALLBACK 2
#define MOEKERN_EXCHANGE_EXACT 0
#define MOEKERN_EXCHANGE_LEAN 1
#define MOEKERN_COUNTS_FIXED 0
#define MOEKERN_COUNTS_EXACT 1
#define MOEKERN_LAYOUT_TRANSPOSED 0
#define MOEKERN_BALANCE_EPLB 0
#define MOEKERN_BALANCE_REFINED 1

typedef int moekern_status;

typedef struct moekern_error {
  moekern_status status;
  char message[508];
} moekern_error;

typedef struct moekern_context {
  size_t opaque;
} moekern_context;

typedef struct moekern_buffer {
  size_t opaque;
} moekern_buffer;

typedef struct moekern_workspace {
  size_t opaque;
} moekern_workspace;

typedef struct moekern_layer {
  size_t opaque;
} moekern_layer;

typedef struct moekern_exchange {
  size_t opaque;
} moekern_exchange;

typedef struct moekern_tensor {
  void *data;
  int dtype;
  int rank;
  size_t shape[MOEKERN_MAX_RANK];
  size_t strides[MOEKERN_MAX_RANK];
} moekern_tensor;

typedef struct moekern_matrix {
  size_t struct_size;
  moekern_tensor values;
  moekern_tensor scales;
  size_t block_rows;
  size_t block_cols;
  int encoding;
  int contents;
  moekern_tensor bias;
  size_t first_row;
  size_t first_col;
  moekern_tensor zero_points;
  moekern_tensor global_scales;
  moekern_tensor packed;
  int input_dtype;
  int reserved;
} moekern_matrix;

typedef struct moekern_activation {
  size_t struct_size;
  int function;
  float limit;
  float alpha;
  float up_offset;
  float softcap;
  float up_softcap;
} moekern_activation;

typedef struct moekern_norm {
  size_t struct_size;
  moekern_tensor weights;
  float epsilon;
  int order;
} moekern_norm;

typedef struct moekern_library_info {
  size_t struct_size;
  int backends;
  int cuda_version;
  int driver_version;
  int gpus;
  char gpu_architectures[256];
} moekern_library_info;

typedef struct moekern_context_options {
  size_t struct_size;
  int backend;
  int kernels;
  int threads;
  int device;
  int pdl;
  int max_sms;
  int pinning;
  int reserved;
} moekern_context_options;

typedef struct moekern_context_info {
  size_t struct_size;
  int backend;
  int device;
  int sm_version;
  int workers;
  char name[128];
  char kernels[32];
} moekern_context_info;

typedef struct moekern_workspace_options {
  size_t struct_size;
  void *scratch;
  size_t scratch_bytes;
} moekern_workspace_options;

typedef struct moekern_expert_range {
  size_t first;
  size_t count;
} moekern_expert_range;

typedef struct moekern_routing {
  size_t struct_size;
  moekern_tensor bias;
  size_t top_k;
  size_t groups;
  size_t top_groups;
  int score;
  int group_rank;
  int renormalize;
  float scale;
  int ties;
  float sparsemixer_epsilon;
  moekern_tensor expert_scales;
  const moekern_expert_range *type_ranges;
  size_t type_count;
  moekern_tensor token_table;
  moekern_tensor replica_slots;
  moekern_tensor replica_counts;
  moekern_tensor load;
  float renormalize_epsilon;
  int rank_by;
  float logit_scale;
  float logit_softcap;
} moekern_routing;

typedef struct moekern_token_routing {
  size_t struct_size;
  moekern_tensor keys;
  moekern_tensor types;
  moekern_tensor token_ids;
  moekern_tensor masked_scores;
  size_t replica_offset;
} moekern_token_routing;

typedef struct moekern_bank {
  size_t struct_size;
  const moekern_matrix *gate;
  const moekern_matrix *up;
  const moekern_matrix *down;
  const moekern_activation *activation;
  moekern_tensor input_scale;
  moekern_tensor down_input_scale;
  int quantization;
  int reserved;
  const moekern_norm *norm;
} moekern_bank;

typedef struct moekern_latent {
  size_t struct_size;
  const moekern_matrix *input;
  const moekern_matrix *output;
  const moekern_norm *input_norm;
  const moekern_norm *output_norm;
} moekern_latent;

typedef struct moekern_layer_options {
  size_t struct_size;
  const moekern_bank *const *banks;
  size_t bank_count;
  const moekern_routing *routing;
  const moekern_matrix *router;
  const moekern_bank *shared;
  moekern_tensor shared_gate;
  moekern_tensor expert_map;
  size_t identity_experts;
  int weighting;
  int reserved;
  size_t ranks;
  const moekern_latent *latent;
} moekern_layer_options;

typedef struct moekern_batch_limits {
  size_t struct_size;
  size_t tokens;
  size_t top_k;
  moekern_exchange exchange;
} moekern_batch_limits;

typedef struct moekern_layer_args {
  size_t struct_size;
  moekern_tensor input;
  moekern_tensor output;
  moekern_tensor logits;
  moekern_tensor ids;
  moekern_tensor weights;
  moekern_tensor router_input;
  moekern_tensor input_scales;
  const moekern_token_routing *token_routing;
  moekern_exchange exchange;
  moekern_tensor chosen_ids;
  moekern_tensor chosen_weights;
} moekern_layer_args;

typedef struct moekern_plan {
  size_t struct_size;
  char kernels[1024];
} moekern_plan;

typedef struct moekern_route_args {
  size_t struct_size;
  const moekern_routing *routing;
  moekern_tensor logits;
  moekern_tensor ids;
  moekern_tensor weights;
  const moekern_token_routing *token_routing;
} moekern_route_args;

typedef struct moekern_alignment {
  size_t struct_size;
  moekern_tensor sorted_ids;
  moekern_tensor block_experts;
  moekern_tensor padded_count;
  size_t block_size;
} moekern_alignment;

typedef struct moekern_align_args {
  size_t struct_size;
  moekern_tensor ids;
  size_t experts;
  const moekern_alignment *alignment;
  moekern_tensor expert_map;
  int map_mode;
  int tail;
  moekern_tensor counts;
  size_t capacity;
} moekern_align_args;

typedef struct moekern_quantize_args {
  size_t struct_size;
  moekern_tensor input;
  moekern_tensor output;
  moekern_tensor scales;
  moekern_tensor scale;
  int quantization;
  int reserved;
} moekern_quantize_args;

typedef struct moekern_gemm_args {
  size_t struct_size;
  const moekern_matrix *matrix;
  const moekern_matrix *up;
  const moekern_alignment *alignment;
  moekern_tensor input;
  moekern_tensor input_scales;
  moekern_tensor output;
  moekern_tensor output_scales;
  size_t routes_per_row;
  const moekern_activation *activation;
  moekern_tensor input_scale;
  moekern_tensor output_scale;
  moekern_tensor route_weights;
  int quantization;
  int weight_order;
} moekern_gemm_args;

typedef struct moekern_combine_args {
  size_t struct_size;
  moekern_tensor input;
  moekern_tensor weights;
  moekern_tensor ids;
  size_t experts;
  moekern_tensor output;
  size_t identity_experts;
  moekern_tensor identity_input;
  moekern_tensor shared;
  moekern_tensor shared_weights;
} moekern_combine_args;

typedef struct moekern_transfer {
  size_t struct_size;
  size_t ranks;
  const void *send;
  const size_t *send_offsets;
  const size_t *send_bytes;
  void *receive;
  const size_t *receive_offsets;
  const size_t *receive_bytes;
  size_t timeout_ms;
  void *stream;
} moekern_transfer;

typedef int (*moekern_all_to_all)(void *user, const moekern_transfer *transfer);

typedef struct moekern_exchange_options {
  size_t struct_size;
  size_t rank;
  size_t ranks;
  size_t experts;
  size_t top_k;
  size_t hidden;
  size_t capacity;
  size_t route_capacity;
  size_t payload_scales;
  int dtype;
  int payload;
  int mode;
  int counts;
  int transport;
  int reserved;
  size_t timeout_ms;
  void *nccl_comm;
  moekern_all_to_all all_to_all;
  void *user;
} moekern_exchange_options;

typedef struct moekern_exchange_card {
  size_t opaque[64];
} moekern_exchange_card;

typedef struct moekern_dispatch_args {
  size_t struct_size;
  moekern_tensor input;
  moekern_tensor input_scales;
  moekern_tensor ids;
  moekern_tensor weights;
  moekern_tensor received;
  moekern_tensor received_scales;
  moekern_tensor received_ids;
  moekern_tensor received_weights;
  moekern_tensor received_counts;
} moekern_dispatch_args;

typedef struct moekern_sum_args {
  size_t struct_size;
  moekern_tensor input;
  moekern_tensor output;
} moekern_sum_args;

typedef struct moekern_linear_args {
  size_t struct_size;
  const moekern_matrix *matrix;
  const moekern_matrix *up;
  const moekern_activation *activation;
  moekern_tensor input;
  moekern_tensor input_scale;
  moekern_tensor output;
  moekern_tensor output_scale;
  moekern_tensor positions;
  size_t scaled_columns;
  size_t position_period;
  float position_scale;
  int reserved;
} moekern_linear_args;

typedef struct moekern_repack_args {
  size_t struct_size;
  moekern_tensor source;
  moekern_tensor destination;
  int layout;
  int reserved;
} moekern_repack_args;

typedef struct moekern_rebalance_args {
  size_t struct_size;
  moekern_tensor load;
  size_t groups;
  size_t nodes;
  size_t gpus;
  moekern_tensor slot_experts;
  moekern_tensor replica_slots;
  moekern_tensor replica_counts;
  moekern_tensor previous;
  float slack;
  int policy;
} moekern_rebalance_args;

// library.go fills the table with the functions of these names.
#define GO_NAMES \
  "moekern_version " \
  "moekern_status_name " \
  "moekern_library_describe " \
  "moekern_context_create " \
  "moekern_context_destroy " \
  "moekern_context_describe " \
  "moekern_buffer_create " \
  "moekern_buffer_destroy " \
  "moekern_context_copy " \
  "moekern_context_synchronize " \
  "moekern_workspace_create " \
  "moekern_workspace_rebind " \
  "moekern_workspace_destroy " \
  "moekern_layer_create " \
  "moekern_layer_check " \
  "moekern_layer_destroy " \
  "moekern_layer_scratch_size " \
  "moekern_layer_run " \
  "moekern_layer_plan " \
  "moekern_route " \
  "moekern_align_lengths " \
  "moekern_align_scratch_size " \
  "moekern_align " \
  "moekern_quantize " \
  "moekern_gemm_scratch_size " \
  "moekern_gemm " \
  "moekern_combine " \
  "moekern_exchange_create " \
  "moekern_exchange_connect " \
  "moekern_exchange_destroy " \
  "moekern_exchange_status " \
  "moekern_exchange_dispatch " \
  "moekern_exchange_combine " \
  "moekern_exchange_sum " \
  "moekern_linear " \
  "moekern_pack_size " \
  "moekern_pack_measure " \
  "moekern_pack " \
  "moekern_repack " \
  "moekern_rebalance "
extern void *moekern_go_functions[40];

// A stream is an integer here: Go aborts if it finds a pointer as small as CUDA's 0x1 or 0x2 on a
// goroutine's stack. Memory is a char *: for a void *, cgo checks all of the object around it.
static inline int moekern_version(void) {
  int (*function)(void) = moekern_go_functions[0];
  return function();
}
static inline const char *moekern_status_name(moekern_status status) {
  const char *(*function)(moekern_status status) = moekern_go_functions[1];
  return function(status);
}
static inline moekern_status moekern_library_describe(moekern_library_info *info, moekern_error *error) {
  moekern_status (*function)(moekern_library_info *info, moekern_error *error) = moekern_go_functions[2];
  return function(info, error);
}
static inline moekern_status moekern_context_create(const moekern_context_options *options, moekern_context *context, moekern_error *error) {
  moekern_status (*function)(const moekern_context_options *options, moekern_context *context, moekern_error *error) = moekern_go_functions[3];
  return function(options, context, error);
}
static inline moekern_status moekern_context_destroy(moekern_context context, moekern_error *error) {
  moekern_status (*function)(moekern_context context, moekern_error *error) = moekern_go_functions[4];
  return function(context, error);
}
static inline moekern_status moekern_context_describe(moekern_context context, moekern_context_info *info, moekern_error *error) {
  moekern_status (*function)(moekern_context context, moekern_context_info *info, moekern_error *error) = moekern_go_functions[5];
  return function(context, info, error);
}
static inline moekern_status moekern_buffer_create(moekern_context context, size_t bytes, moekern_buffer *buffer, void **data, moekern_error *error) {
  moekern_status (*function)(moekern_context context, size_t bytes, moekern_buffer *buffer, void **data, moekern_error *error) = moekern_go_functions[6];
  return function(context, bytes, buffer, data, error);
}
static inline moekern_status moekern_buffer_destroy(moekern_buffer buffer, moekern_error *error) {
  moekern_status (*function)(moekern_buffer buffer, moekern_error *error) = moekern_go_functions[7];
  return function(buffer, error);
}
static inline moekern_status moekern_context_copy(moekern_context context, char *destination, const char *source, size_t bytes, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, void *destination, const void *source, size_t bytes, void *stream, moekern_error *error) = moekern_go_functions[8];
  return function(context, (void *)destination, (void *)source, bytes, (void *)stream, error);
}
static inline moekern_status moekern_context_synchronize(moekern_context context, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, void *stream, moekern_error *error) = moekern_go_functions[9];
  return function(context, (void *)stream, error);
}
static inline moekern_status moekern_workspace_create(moekern_context context, const moekern_workspace_options *options, moekern_workspace *workspace, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_workspace_options *options, moekern_workspace *workspace, moekern_error *error) = moekern_go_functions[10];
  return function(context, options, workspace, error);
}
static inline moekern_status moekern_workspace_rebind(moekern_workspace workspace, const moekern_workspace_options *options, moekern_error *error) {
  moekern_status (*function)(moekern_workspace workspace, const moekern_workspace_options *options, moekern_error *error) = moekern_go_functions[11];
  return function(workspace, options, error);
}
static inline moekern_status moekern_workspace_destroy(moekern_workspace workspace, moekern_error *error) {
  moekern_status (*function)(moekern_workspace workspace, moekern_error *error) = moekern_go_functions[12];
  return function(workspace, error);
}
static inline moekern_status moekern_layer_create(moekern_context context, const moekern_layer_options *options, moekern_layer *layer, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_layer_options *options, moekern_layer *layer, moekern_error *error) = moekern_go_functions[13];
  return function(context, options, layer, error);
}
static inline moekern_status moekern_layer_check(moekern_context context, const moekern_layer_options *options, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_layer_options *options, moekern_error *error) = moekern_go_functions[14];
  return function(context, options, error);
}
static inline moekern_status moekern_layer_destroy(moekern_layer layer, moekern_error *error) {
  moekern_status (*function)(moekern_layer layer, moekern_error *error) = moekern_go_functions[15];
  return function(layer, error);
}
static inline moekern_status moekern_layer_scratch_size(moekern_layer layer, const moekern_batch_limits *limits, size_t *bytes, moekern_error *error) {
  moekern_status (*function)(moekern_layer layer, const moekern_batch_limits *limits, size_t *bytes, moekern_error *error) = moekern_go_functions[16];
  return function(layer, limits, bytes, error);
}
static inline moekern_status moekern_layer_run(moekern_layer layer, moekern_workspace workspace, const moekern_layer_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_layer layer, moekern_workspace workspace, const moekern_layer_args *args, void *stream, moekern_error *error) = moekern_go_functions[17];
  return function(layer, workspace, args, (void *)stream, error);
}
static inline moekern_status moekern_layer_plan(moekern_layer layer, const moekern_layer_args *args, moekern_plan *plan, moekern_error *error) {
  moekern_status (*function)(moekern_layer layer, const moekern_layer_args *args, moekern_plan *plan, moekern_error *error) = moekern_go_functions[18];
  return function(layer, args, plan, error);
}
static inline moekern_status moekern_route(moekern_context context, const moekern_route_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_route_args *args, void *stream, moekern_error *error) = moekern_go_functions[19];
  return function(context, args, (void *)stream, error);
}
static inline moekern_status moekern_align_lengths(const moekern_align_args *args, size_t *sorted_length, size_t *block_count, moekern_error *error) {
  moekern_status (*function)(const moekern_align_args *args, size_t *sorted_length, size_t *block_count, moekern_error *error) = moekern_go_functions[20];
  return function(args, sorted_length, block_count, error);
}
static inline moekern_status moekern_align_scratch_size(moekern_context context, const moekern_align_args *args, size_t *bytes, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_align_args *args, size_t *bytes, moekern_error *error) = moekern_go_functions[21];
  return function(context, args, bytes, error);
}
static inline moekern_status moekern_align(moekern_workspace workspace, const moekern_align_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_workspace workspace, const moekern_align_args *args, void *stream, moekern_error *error) = moekern_go_functions[22];
  return function(workspace, args, (void *)stream, error);
}
static inline moekern_status moekern_quantize(moekern_context context, const moekern_quantize_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_quantize_args *args, void *stream, moekern_error *error) = moekern_go_functions[23];
  return function(context, args, (void *)stream, error);
}
static inline moekern_status moekern_gemm_scratch_size(moekern_context context, const moekern_gemm_args *args, size_t *bytes, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_gemm_args *args, size_t *bytes, moekern_error *error) = moekern_go_functions[24];
  return function(context, args, bytes, error);
}
static inline moekern_status moekern_gemm(moekern_workspace workspace, const moekern_gemm_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_workspace workspace, const moekern_gemm_args *args, void *stream, moekern_error *error) = moekern_go_functions[25];
  return function(workspace, args, (void *)stream, error);
}
static inline moekern_status moekern_combine(moekern_context context, const moekern_combine_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_combine_args *args, void *stream, moekern_error *error) = moekern_go_functions[26];
  return function(context, args, (void *)stream, error);
}
static inline moekern_status moekern_exchange_create(moekern_context context, const moekern_exchange_options *options, moekern_exchange *exchange, moekern_exchange_card *card, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_exchange_options *options, moekern_exchange *exchange, moekern_exchange_card *card, moekern_error *error) = moekern_go_functions[27];
  return function(context, options, exchange, card, error);
}
static inline moekern_status moekern_exchange_connect(const moekern_exchange *exchanges, size_t exchange_count, const moekern_exchange_card *cards, size_t card_count, moekern_error *error) {
  moekern_status (*function)(const moekern_exchange *exchanges, size_t exchange_count, const moekern_exchange_card *cards, size_t card_count, moekern_error *error) = moekern_go_functions[28];
  return function(exchanges, exchange_count, cards, card_count, error);
}
static inline moekern_status moekern_exchange_destroy(moekern_exchange exchange, moekern_error *error) {
  moekern_status (*function)(moekern_exchange exchange, moekern_error *error) = moekern_go_functions[29];
  return function(exchange, error);
}
static inline moekern_status moekern_exchange_status(moekern_exchange exchange, moekern_error *error) {
  moekern_status (*function)(moekern_exchange exchange, moekern_error *error) = moekern_go_functions[30];
  return function(exchange, error);
}
static inline moekern_status moekern_exchange_dispatch(moekern_exchange exchange, const moekern_dispatch_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_exchange exchange, const moekern_dispatch_args *args, void *stream, moekern_error *error) = moekern_go_functions[31];
  return function(exchange, args, (void *)stream, error);
}
static inline moekern_status moekern_exchange_combine(moekern_exchange exchange, const moekern_combine_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_exchange exchange, const moekern_combine_args *args, void *stream, moekern_error *error) = moekern_go_functions[32];
  return function(exchange, args, (void *)stream, error);
}
static inline moekern_status moekern_exchange_sum(moekern_exchange exchange, const moekern_sum_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_exchange exchange, const moekern_sum_args *args, void *stream, moekern_error *error) = moekern_go_functions[33];
  return function(exchange, args, (void *)stream, error);
}
static inline moekern_status moekern_linear(moekern_context context, const moekern_linear_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_linear_args *args, void *stream, moekern_error *error) = moekern_go_functions[34];
  return function(context, args, (void *)stream, error);
}
static inline moekern_status moekern_pack_size(moekern_context context, const moekern_matrix *matrix, size_t *bytes, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_matrix *matrix, size_t *bytes, moekern_error *error) = moekern_go_functions[35];
  return function(context, matrix, bytes, error);
}
static inline moekern_status moekern_pack_measure(moekern_context context, const moekern_matrix *matrix, const moekern_tensor *bytes, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_matrix *matrix, const moekern_tensor *bytes, void *stream, moekern_error *error) = moekern_go_functions[36];
  return function(context, matrix, bytes, (void *)stream, error);
}
static inline moekern_status moekern_pack(moekern_context context, const moekern_matrix *matrix, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_matrix *matrix, void *stream, moekern_error *error) = moekern_go_functions[37];
  return function(context, matrix, (void *)stream, error);
}
static inline moekern_status moekern_repack(moekern_context context, const moekern_repack_args *args, uintptr_t stream, moekern_error *error) {
  moekern_status (*function)(moekern_context context, const moekern_repack_args *args, void *stream, moekern_error *error) = moekern_go_functions[38];
  return function(context, args, (void *)stream, error);
}
static inline moekern_status moekern_rebalance(const moekern_rebalance_args *args, moekern_error *error) {
  moekern_status (*function)(const moekern_rebalance_args *args, moekern_error *error) = moekern_go_functions[39];
  return function(args, error);
}
