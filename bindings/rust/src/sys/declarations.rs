// Generated from moekern.h by ./dev declarations. Do not edit.
use std::ffi::{c_char, c_int, c_void};

pub const MOEKERN_VERSION: c_int = 2000;
pub const MOEKERN_MAX_EXPERTS: usize = 4096;
pub const MOEKERN_MAX_TOP_K: usize = 32;
pub const MOEKERN_MAX_TOKENS: usize = 131072;
pub const MOEKERN_MAX_WIDTH: usize = 65536;
pub const MOEKERN_WIDTH_MULTIPLE: usize = 16;
pub const MOEKERN_MAX_BLOCK_SIZE: usize = 65536;
pub const MOEKERN_MAX_ALIGNMENT_LENGTH: usize = 272629760;
pub const MOEKERN_MAX_THREADS: usize = 1024;
pub const MOEKERN_MAX_BANKS: usize = 3;
pub const MOEKERN_MAX_VOCABULARY: usize = 16777216;
pub const MOEKERN_MAX_BALANCED_LAYERS: usize = 1024;
pub const MOEKERN_MAX_EXCHANGE_RANKS: usize = 1024;
pub const MOEKERN_MAX_EXCHANGE_ROWS: usize = 4194304;
pub const MOEKERN_STACK_BYTES: usize = 32768;
pub const MOEKERN_MAX_RANK: usize = 4;
pub const MOEKERN_STATUS_OK: c_int = 0;
pub const MOEKERN_STATUS_INVALID_ARGUMENT: c_int = 1;
pub const MOEKERN_STATUS_INVALID_HANDLE: c_int = 2;
pub const MOEKERN_STATUS_UNSUPPORTED: c_int = 3;
pub const MOEKERN_STATUS_UNAVAILABLE: c_int = 4;
pub const MOEKERN_STATUS_OUT_OF_MEMORY: c_int = 5;
pub const MOEKERN_STATUS_DEVICE_ERROR: c_int = 6;
pub const MOEKERN_STATUS_INTERNAL: c_int = 7;
pub const MOEKERN_STATUS_CAPACITY_EXCEEDED: c_int = 8;
pub const MOEKERN_STATUS_PEER_FAILED: c_int = 9;
pub const MOEKERN_DTYPE_NONE: c_int = 0;
pub const MOEKERN_DTYPE_F32: c_int = 1;
pub const MOEKERN_DTYPE_BF16: c_int = 2;
pub const MOEKERN_DTYPE_F16: c_int = 3;
pub const MOEKERN_DTYPE_F8_E4M3: c_int = 4;
pub const MOEKERN_DTYPE_I32: c_int = 5;
pub const MOEKERN_DTYPE_I64: c_int = 6;
pub const MOEKERN_DTYPE_U32: c_int = 7;
pub const MOEKERN_DTYPE_U8: c_int = 8;
pub const MOEKERN_DTYPE_F8_E8M0: c_int = 9;
pub const MOEKERN_DTYPE_I8: c_int = 10;
pub const MOEKERN_ENCODING_PLAIN: c_int = 0;
pub const MOEKERN_ENCODING_SCALED: c_int = 1;
pub const MOEKERN_ENCODING_MXFP4: c_int = 2;
pub const MOEKERN_ENCODING_NVFP4: c_int = 3;
pub const MOEKERN_ENCODING_INT4: c_int = 4;
pub const MOEKERN_ENCODING_GPTQ: c_int = 5;
pub const MOEKERN_ENCODING_GPTQ_V2: c_int = 6;
pub const MOEKERN_ENCODING_AWQ: c_int = 7;
pub const MOEKERN_ENCODING_LOSSLESS: c_int = 8;
pub const MOEKERN_ENCODING_INT8: c_int = 9;
pub const MOEKERN_ENCODING_MXFP8: c_int = 10;
pub const MOEKERN_ENCODING_GGUF_Q4_0: c_int = 11;
pub const MOEKERN_ENCODING_GGUF_Q4_1: c_int = 12;
pub const MOEKERN_ENCODING_GGUF_Q5_0: c_int = 13;
pub const MOEKERN_ENCODING_GGUF_Q5_1: c_int = 14;
pub const MOEKERN_ENCODING_GGUF_Q8_0: c_int = 15;
pub const MOEKERN_ENCODING_GGUF_Q2_K: c_int = 16;
pub const MOEKERN_ENCODING_GGUF_Q3_K: c_int = 17;
pub const MOEKERN_ENCODING_GGUF_Q4_K: c_int = 18;
pub const MOEKERN_ENCODING_GGUF_Q5_K: c_int = 19;
pub const MOEKERN_ENCODING_GGUF_Q6_K: c_int = 20;
pub const MOEKERN_ENCODING_GGUF_IQ4_NL: c_int = 21;
pub const MOEKERN_ENCODING_GGUF_IQ4_XS: c_int = 22;
pub const MOEKERN_ENCODING_GGUF_MXFP4: c_int = 23;
pub const MOEKERN_CONTENTS_IN_ORDER: c_int = 0;
pub const MOEKERN_CONTENTS_SETTLED: c_int = 1;
pub const MOEKERN_QUANTIZATION_GROUPS: c_int = 0;
pub const MOEKERN_QUANTIZATION_POWER_OF_TWO: c_int = 1;
pub const MOEKERN_QUANTIZATION_TOKENS: c_int = 2;
pub const MOEKERN_QUANTIZATION_NONE: c_int = 3;
pub const MOEKERN_ACTIVATION_SILU: c_int = 0;
pub const MOEKERN_ACTIVATION_GELU_TANH: c_int = 1;
pub const MOEKERN_ACTIVATION_GELU: c_int = 2;
pub const MOEKERN_ACTIVATION_RELU: c_int = 3;
pub const MOEKERN_ACTIVATION_RELU2: c_int = 4;
pub const MOEKERN_ACTIVATION_CAPPED_SILU: c_int = 5;
pub const MOEKERN_NORM_WEIGHTS_AFTER: c_int = 0;
pub const MOEKERN_NORM_WEIGHTS_BEFORE: c_int = 1;
pub const MOEKERN_BACKEND_AUTO: c_int = 0;
pub const MOEKERN_BACKEND_CPU: c_int = 1;
pub const MOEKERN_BACKEND_CUDA: c_int = 2;
pub const MOEKERN_KERNELS_BEST: c_int = 0;
pub const MOEKERN_KERNELS_PORTABLE: c_int = 1;
pub const MOEKERN_KERNELS_AVX2: c_int = 2;
pub const MOEKERN_KERNELS_AVX512: c_int = 3;
pub const MOEKERN_PDL_ON: c_int = 0;
pub const MOEKERN_PDL_OFF: c_int = 1;
pub const MOEKERN_PINNING_OFF: c_int = 0;
pub const MOEKERN_PINNING_ON: c_int = 1;
pub const MOEKERN_SCORE_SOFTMAX: c_int = 0;
pub const MOEKERN_SCORE_SIGMOID: c_int = 1;
pub const MOEKERN_SCORE_SQRT_SOFTPLUS: c_int = 2;
pub const MOEKERN_SCORE_SPARSEMIXER: c_int = 3;
pub const MOEKERN_SCORE_GIVEN: c_int = 4;
pub const MOEKERN_GROUP_RANK_TOP2_SUM: c_int = 0;
pub const MOEKERN_GROUP_RANK_MAX: c_int = 1;
pub const MOEKERN_RENORMALIZE_SUM: c_int = 0;
pub const MOEKERN_RENORMALIZE_OFF: c_int = 1;
pub const MOEKERN_RENORMALIZE_FLOORED: c_int = 2;
pub const MOEKERN_RANK_BY_SCORE: c_int = 0;
pub const MOEKERN_RANK_BY_LOGIT: c_int = 1;
pub const MOEKERN_TIES_LOWER: c_int = 0;
pub const MOEKERN_TIES_HIGHER: c_int = 1;
pub const MOEKERN_WEIGHTING_OUTPUT: c_int = 0;
pub const MOEKERN_WEIGHTING_INPUT: c_int = 1;
pub const MOEKERN_TAIL_MINUS_ONE: c_int = 0;
pub const MOEKERN_TAIL_ZERO: c_int = 1;
pub const MOEKERN_MAP_BLOCKS: c_int = 0;
pub const MOEKERN_MAP_IDS: c_int = 1;
pub const MOEKERN_WEIGHT_BEFORE_BIAS: c_int = 0;
pub const MOEKERN_WEIGHT_AFTER_BIAS: c_int = 1;
pub const MOEKERN_TRANSPORT_PEER_MEMORY: c_int = 0;
pub const MOEKERN_TRANSPORT_NCCL: c_int = 1;
pub const MOEKERN_TRANSPORT_CALLBACK: c_int = 2;
pub const MOEKERN_EXCHANGE_EXACT: c_int = 0;
pub const MOEKERN_EXCHANGE_LEAN: c_int = 1;
pub const MOEKERN_COUNTS_FIXED: c_int = 0;
pub const MOEKERN_COUNTS_EXACT: c_int = 1;
pub const MOEKERN_LAYOUT_TRANSPOSED: c_int = 0;
pub const MOEKERN_BALANCE_EPLB: c_int = 0;
pub const MOEKERN_BALANCE_REFINED: c_int = 1;

pub type moekern_status = c_int;

structure!(moekern_error {
    pub status: moekern_status,
    pub message: [c_char; 508],
});

structure!(moekern_context {
    pub opaque: usize,
});

structure!(moekern_buffer {
    pub opaque: usize,
});

structure!(moekern_workspace {
    pub opaque: usize,
});

structure!(moekern_layer {
    pub opaque: usize,
});

structure!(moekern_exchange {
    pub opaque: usize,
});

structure!(moekern_tensor {
    pub data: *mut c_void,
    pub dtype: c_int,
    pub rank: c_int,
    pub shape: [usize; MOEKERN_MAX_RANK],
    pub strides: [usize; MOEKERN_MAX_RANK],
});

structure!(moekern_matrix {
    pub struct_size: usize,
    pub values: moekern_tensor,
    pub scales: moekern_tensor,
    pub block_rows: usize,
    pub block_cols: usize,
    pub encoding: c_int,
    pub contents: c_int,
    pub bias: moekern_tensor,
    pub first_row: usize,
    pub first_col: usize,
    pub zero_points: moekern_tensor,
    pub global_scales: moekern_tensor,
    pub packed: moekern_tensor,
    pub input_dtype: c_int,
    pub reserved: c_int,
});

structure!(moekern_activation {
    pub struct_size: usize,
    pub function: c_int,
    pub limit: f32,
    pub alpha: f32,
    pub up_offset: f32,
    pub softcap: f32,
    pub up_softcap: f32,
});

structure!(moekern_norm {
    pub struct_size: usize,
    pub weights: moekern_tensor,
    pub epsilon: f32,
    pub order: c_int,
});

structure!(moekern_library_info {
    pub struct_size: usize,
    pub backends: c_int,
    pub cuda_version: c_int,
    pub driver_version: c_int,
    pub gpus: c_int,
    pub gpu_architectures: [c_char; 256],
});

structure!(moekern_context_options {
    pub struct_size: usize,
    pub backend: c_int,
    pub kernels: c_int,
    pub threads: c_int,
    pub device: c_int,
    pub pdl: c_int,
    pub max_sms: c_int,
    pub pinning: c_int,
    pub reserved: c_int,
});

structure!(moekern_context_info {
    pub struct_size: usize,
    pub backend: c_int,
    pub device: c_int,
    pub sm_version: c_int,
    pub workers: c_int,
    pub name: [c_char; 128],
    pub kernels: [c_char; 32],
});

structure!(moekern_workspace_options {
    pub struct_size: usize,
    pub scratch: *mut c_void,
    pub scratch_bytes: usize,
});

structure!(moekern_expert_range {
    pub first: usize,
    pub count: usize,
});

structure!(moekern_routing {
    pub struct_size: usize,
    pub bias: moekern_tensor,
    pub top_k: usize,
    pub groups: usize,
    pub top_groups: usize,
    pub score: c_int,
    pub group_rank: c_int,
    pub renormalize: c_int,
    pub scale: f32,
    pub ties: c_int,
    pub sparsemixer_epsilon: f32,
    pub expert_scales: moekern_tensor,
    pub type_ranges: *const moekern_expert_range,
    pub type_count: usize,
    pub token_table: moekern_tensor,
    pub replica_slots: moekern_tensor,
    pub replica_counts: moekern_tensor,
    pub load: moekern_tensor,
    pub renormalize_epsilon: f32,
    pub rank_by: c_int,
    pub logit_scale: f32,
    pub logit_softcap: f32,
});

structure!(moekern_token_routing {
    pub struct_size: usize,
    pub keys: moekern_tensor,
    pub types: moekern_tensor,
    pub token_ids: moekern_tensor,
    pub masked_scores: moekern_tensor,
    pub replica_offset: usize,
});

structure!(moekern_bank {
    pub struct_size: usize,
    pub gate: *const moekern_matrix,
    pub up: *const moekern_matrix,
    pub down: *const moekern_matrix,
    pub activation: *const moekern_activation,
    pub input_scale: moekern_tensor,
    pub down_input_scale: moekern_tensor,
    pub quantization: c_int,
    pub reserved: c_int,
    pub norm: *const moekern_norm,
});

structure!(moekern_latent {
    pub struct_size: usize,
    pub input: *const moekern_matrix,
    pub output: *const moekern_matrix,
    pub input_norm: *const moekern_norm,
    pub output_norm: *const moekern_norm,
});

structure!(moekern_layer_options {
    pub struct_size: usize,
    pub banks: *const *const moekern_bank,
    pub bank_count: usize,
    pub routing: *const moekern_routing,
    pub router: *const moekern_matrix,
    pub shared: *const moekern_bank,
    pub shared_gate: moekern_tensor,
    pub expert_map: moekern_tensor,
    pub identity_experts: usize,
    pub weighting: c_int,
    pub reserved: c_int,
    pub ranks: usize,
    pub latent: *const moekern_latent,
});

structure!(moekern_batch_limits {
    pub struct_size: usize,
    pub tokens: usize,
    pub top_k: usize,
    pub exchange: moekern_exchange,
});

structure!(moekern_layer_args {
    pub struct_size: usize,
    pub input: moekern_tensor,
    pub output: moekern_tensor,
    pub logits: moekern_tensor,
    pub ids: moekern_tensor,
    pub weights: moekern_tensor,
    pub router_input: moekern_tensor,
    pub input_scales: moekern_tensor,
    pub token_routing: *const moekern_token_routing,
    pub exchange: moekern_exchange,
    pub chosen_ids: moekern_tensor,
    pub chosen_weights: moekern_tensor,
});

structure!(moekern_plan {
    pub struct_size: usize,
    pub kernels: [c_char; 1024],
});

structure!(moekern_route_args {
    pub struct_size: usize,
    pub routing: *const moekern_routing,
    pub logits: moekern_tensor,
    pub ids: moekern_tensor,
    pub weights: moekern_tensor,
    pub token_routing: *const moekern_token_routing,
});

structure!(moekern_alignment {
    pub struct_size: usize,
    pub sorted_ids: moekern_tensor,
    pub block_experts: moekern_tensor,
    pub padded_count: moekern_tensor,
    pub block_size: usize,
});

structure!(moekern_align_args {
    pub struct_size: usize,
    pub ids: moekern_tensor,
    pub experts: usize,
    pub alignment: *const moekern_alignment,
    pub expert_map: moekern_tensor,
    pub map_mode: c_int,
    pub tail: c_int,
    pub counts: moekern_tensor,
    pub capacity: usize,
});

structure!(moekern_quantize_args {
    pub struct_size: usize,
    pub input: moekern_tensor,
    pub output: moekern_tensor,
    pub scales: moekern_tensor,
    pub scale: moekern_tensor,
    pub quantization: c_int,
    pub reserved: c_int,
});

structure!(moekern_gemm_args {
    pub struct_size: usize,
    pub matrix: *const moekern_matrix,
    pub up: *const moekern_matrix,
    pub alignment: *const moekern_alignment,
    pub input: moekern_tensor,
    pub input_scales: moekern_tensor,
    pub output: moekern_tensor,
    pub output_scales: moekern_tensor,
    pub routes_per_row: usize,
    pub activation: *const moekern_activation,
    pub input_scale: moekern_tensor,
    pub output_scale: moekern_tensor,
    pub route_weights: moekern_tensor,
    pub quantization: c_int,
    pub weight_order: c_int,
});

structure!(moekern_combine_args {
    pub struct_size: usize,
    pub input: moekern_tensor,
    pub weights: moekern_tensor,
    pub ids: moekern_tensor,
    pub experts: usize,
    pub output: moekern_tensor,
    pub identity_experts: usize,
    pub identity_input: moekern_tensor,
    pub shared: moekern_tensor,
    pub shared_weights: moekern_tensor,
});

structure!(moekern_transfer {
    pub struct_size: usize,
    pub ranks: usize,
    pub send: *const c_void,
    pub send_offsets: *const usize,
    pub send_bytes: *const usize,
    pub receive: *mut c_void,
    pub receive_offsets: *const usize,
    pub receive_bytes: *const usize,
    pub timeout_ms: usize,
    pub stream: *mut c_void,
});

pub type moekern_all_to_all = Option<unsafe extern "C" fn(user: *mut c_void, transfer: *const moekern_transfer) -> c_int>;

structure!(moekern_exchange_options {
    pub struct_size: usize,
    pub rank: usize,
    pub ranks: usize,
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub capacity: usize,
    pub route_capacity: usize,
    pub payload_scales: usize,
    pub dtype: c_int,
    pub payload: c_int,
    pub mode: c_int,
    pub counts: c_int,
    pub transport: c_int,
    pub reserved: c_int,
    pub timeout_ms: usize,
    pub nccl_comm: *mut c_void,
    pub all_to_all: moekern_all_to_all,
    pub user: *mut c_void,
});

structure!(moekern_exchange_card {
    pub opaque: [usize; 64],
});

structure!(moekern_dispatch_args {
    pub struct_size: usize,
    pub input: moekern_tensor,
    pub input_scales: moekern_tensor,
    pub ids: moekern_tensor,
    pub weights: moekern_tensor,
    pub received: moekern_tensor,
    pub received_scales: moekern_tensor,
    pub received_ids: moekern_tensor,
    pub received_weights: moekern_tensor,
    pub received_counts: moekern_tensor,
});

structure!(moekern_sum_args {
    pub struct_size: usize,
    pub input: moekern_tensor,
    pub output: moekern_tensor,
});

structure!(moekern_linear_args {
    pub struct_size: usize,
    pub matrix: *const moekern_matrix,
    pub up: *const moekern_matrix,
    pub activation: *const moekern_activation,
    pub input: moekern_tensor,
    pub input_scale: moekern_tensor,
    pub output: moekern_tensor,
    pub output_scale: moekern_tensor,
    pub positions: moekern_tensor,
    pub scaled_columns: usize,
    pub position_period: usize,
    pub position_scale: f32,
    pub reserved: c_int,
});

structure!(moekern_repack_args {
    pub struct_size: usize,
    pub source: moekern_tensor,
    pub destination: moekern_tensor,
    pub layout: c_int,
    pub reserved: c_int,
});

structure!(moekern_rebalance_args {
    pub struct_size: usize,
    pub load: moekern_tensor,
    pub groups: usize,
    pub nodes: usize,
    pub gpus: usize,
    pub slot_experts: moekern_tensor,
    pub replica_slots: moekern_tensor,
    pub replica_counts: moekern_tensor,
    pub previous: moekern_tensor,
    pub slack: f32,
    pub policy: c_int,
});

functions! {
    fn moekern_version() -> c_int;
    fn moekern_status_name(status: moekern_status) -> *const c_char;
    fn moekern_library_describe(info: *mut moekern_library_info, error: *mut moekern_error) -> moekern_status;
    fn moekern_context_create(options: *const moekern_context_options, context: *mut moekern_context, error: *mut moekern_error) -> moekern_status;
    fn moekern_context_destroy(context: moekern_context, error: *mut moekern_error) -> moekern_status;
    fn moekern_context_describe(context: moekern_context, info: *mut moekern_context_info, error: *mut moekern_error) -> moekern_status;
    fn moekern_buffer_create(context: moekern_context, bytes: usize, buffer: *mut moekern_buffer, data: *mut *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_buffer_destroy(buffer: moekern_buffer, error: *mut moekern_error) -> moekern_status;
    fn moekern_context_copy(context: moekern_context, destination: *mut c_void, source: *const c_void, bytes: usize, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_context_synchronize(context: moekern_context, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_workspace_create(context: moekern_context, options: *const moekern_workspace_options, workspace: *mut moekern_workspace, error: *mut moekern_error) -> moekern_status;
    fn moekern_workspace_rebind(workspace: moekern_workspace, options: *const moekern_workspace_options, error: *mut moekern_error) -> moekern_status;
    fn moekern_workspace_destroy(workspace: moekern_workspace, error: *mut moekern_error) -> moekern_status;
    fn moekern_layer_create(context: moekern_context, options: *const moekern_layer_options, layer: *mut moekern_layer, error: *mut moekern_error) -> moekern_status;
    fn moekern_layer_check(context: moekern_context, options: *const moekern_layer_options, error: *mut moekern_error) -> moekern_status;
    fn moekern_layer_destroy(layer: moekern_layer, error: *mut moekern_error) -> moekern_status;
    fn moekern_layer_scratch_size(layer: moekern_layer, limits: *const moekern_batch_limits, bytes: *mut usize, error: *mut moekern_error) -> moekern_status;
    fn moekern_layer_run(layer: moekern_layer, workspace: moekern_workspace, args: *const moekern_layer_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_layer_plan(layer: moekern_layer, args: *const moekern_layer_args, plan: *mut moekern_plan, error: *mut moekern_error) -> moekern_status;
    fn moekern_route(context: moekern_context, args: *const moekern_route_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_align_lengths(args: *const moekern_align_args, sorted_length: *mut usize, block_count: *mut usize, error: *mut moekern_error) -> moekern_status;
    fn moekern_align_scratch_size(context: moekern_context, args: *const moekern_align_args, bytes: *mut usize, error: *mut moekern_error) -> moekern_status;
    fn moekern_align(workspace: moekern_workspace, args: *const moekern_align_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_quantize(context: moekern_context, args: *const moekern_quantize_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_gemm_scratch_size(context: moekern_context, args: *const moekern_gemm_args, bytes: *mut usize, error: *mut moekern_error) -> moekern_status;
    fn moekern_gemm(workspace: moekern_workspace, args: *const moekern_gemm_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_combine(context: moekern_context, args: *const moekern_combine_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_create(context: moekern_context, options: *const moekern_exchange_options, exchange: *mut moekern_exchange, card: *mut moekern_exchange_card, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_connect(exchanges: *const moekern_exchange, exchange_count: usize, cards: *const moekern_exchange_card, card_count: usize, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_destroy(exchange: moekern_exchange, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_status(exchange: moekern_exchange, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_dispatch(exchange: moekern_exchange, args: *const moekern_dispatch_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_combine(exchange: moekern_exchange, args: *const moekern_combine_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_exchange_sum(exchange: moekern_exchange, args: *const moekern_sum_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_linear(context: moekern_context, args: *const moekern_linear_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_pack_size(context: moekern_context, matrix: *const moekern_matrix, bytes: *mut usize, error: *mut moekern_error) -> moekern_status;
    fn moekern_pack_measure(context: moekern_context, matrix: *const moekern_matrix, bytes: *const moekern_tensor, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_pack(context: moekern_context, matrix: *const moekern_matrix, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_repack(context: moekern_context, args: *const moekern_repack_args, stream: *mut c_void, error: *mut moekern_error) -> moekern_status;
    fn moekern_rebalance(args: *const moekern_rebalance_args, error: *mut moekern_error) -> moekern_status;
}
