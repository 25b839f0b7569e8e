# Generated from moekern.h by ./dev declarations. Do not edit.
# ruff: noqa: E501, I001
# fmt: off
"""The header's names without their prefix. All kinds of handle are `Handle`."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any, Literal

VERSION = 2000
MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_TOKENS = 131072
MAX_WIDTH = 65536
WIDTH_MULTIPLE = 16
MAX_BLOCK_SIZE = 65536
MAX_ALIGNMENT_LENGTH = 272629760
MAX_THREADS = 1024
MAX_BANKS = 3
MAX_VOCABULARY = 16777216
MAX_BALANCED_LAYERS = 1024
MAX_EXCHANGE_RANKS = 1024
MAX_EXCHANGE_ROWS = 4194304
STACK_BYTES = 32768
MAX_RANK = 4
STATUS_OK = 0
STATUS_INVALID_ARGUMENT = 1
STATUS_INVALID_HANDLE = 2
STATUS_UNSUPPORTED = 3
STATUS_UNAVAILABLE = 4
STATUS_OUT_OF_MEMORY = 5
STATUS_DEVICE_ERROR = 6
STATUS_INTERNAL = 7
STATUS_CAPACITY_EXCEEDED = 8
STATUS_PEER_FAILED = 9
DTYPE_NONE = 0
DTYPE_F32 = 1
DTYPE_BF16 = 2
DTYPE_F16 = 3
DTYPE_F8_E4M3 = 4
DTYPE_I32 = 5
DTYPE_I64 = 6
DTYPE_U32 = 7
DTYPE_U8 = 8
DTYPE_F8_E8M0 = 9
DTYPE_I8 = 10
ENCODING_PLAIN = 0
ENCODING_SCALED = 1
ENCODING_MXFP4 = 2
ENCODING_NVFP4 = 3
ENCODING_INT4 = 4
ENCODING_GPTQ = 5
ENCODING_GPTQ_V2 = 6
ENCODING_AWQ = 7
ENCODING_LOSSLESS = 8
ENCODING_INT8 = 9
ENCODING_MXFP8 = 10
ENCODING_GGUF_Q4_0 = 11
ENCODING_GGUF_Q4_1 = 12
ENCODING_GGUF_Q5_0 = 13
ENCODING_GGUF_Q5_1 = 14
ENCODING_GGUF_Q8_0 = 15
ENCODING_GGUF_Q2_K = 16
ENCODING_GGUF_Q3_K = 17
ENCODING_GGUF_Q4_K = 18
ENCODING_GGUF_Q5_K = 19
ENCODING_GGUF_Q6_K = 20
ENCODING_GGUF_IQ4_NL = 21
ENCODING_GGUF_IQ4_XS = 22
ENCODING_GGUF_MXFP4 = 23
CONTENTS_IN_ORDER = 0
CONTENTS_SETTLED = 1
QUANTIZATION_GROUPS = 0
QUANTIZATION_POWER_OF_TWO = 1
QUANTIZATION_TOKENS = 2
QUANTIZATION_NONE = 3
ACTIVATION_SILU = 0
ACTIVATION_GELU_TANH = 1
ACTIVATION_GELU = 2
ACTIVATION_RELU = 3
ACTIVATION_RELU2 = 4
ACTIVATION_CAPPED_SILU = 5
NORM_WEIGHTS_AFTER = 0
NORM_WEIGHTS_BEFORE = 1
BACKEND_AUTO = 0
BACKEND_CPU = 1
BACKEND_CUDA = 2
KERNELS_BEST = 0
KERNELS_PORTABLE = 1
KERNELS_AVX2 = 2
KERNELS_AVX512 = 3
PDL_ON = 0
PDL_OFF = 1
PINNING_OFF = 0
PINNING_ON = 1
SCORE_SOFTMAX = 0
SCORE_SIGMOID = 1
SCORE_SQRT_SOFTPLUS = 2
SCORE_SPARSEMIXER = 3
SCORE_GIVEN = 4
GROUP_RANK_TOP2_SUM = 0
GROUP_RANK_MAX = 1
RENORMALIZE_SUM = 0
RENORMALIZE_OFF = 1
RENORMALIZE_FLOORED = 2
RANK_BY_SCORE = 0
RANK_BY_LOGIT = 1
TIES_LOWER = 0
TIES_HIGHER = 1
WEIGHTING_OUTPUT = 0
WEIGHTING_INPUT = 1
TAIL_MINUS_ONE = 0
TAIL_ZERO = 1
MAP_BLOCKS = 0
MAP_IDS = 1
WEIGHT_BEFORE_BIAS = 0
WEIGHT_AFTER_BIAS = 1
TRANSPORT_PEER_MEMORY = 0
TRANSPORT_NCCL = 1
TRANSPORT_CALLBACK = 2
EXCHANGE_EXACT = 0
EXCHANGE_LEAN = 1
COUNTS_FIXED = 0
COUNTS_EXACT = 1
LAYOUT_TRANSPOSED = 0
BALANCE_EPLB = 0
BALANCE_REFINED = 1

StatusName = Literal["ok", "invalid_argument", "invalid_handle", "unsupported", "unavailable", "out_of_memory", "device_error", "internal", "capacity_exceeded", "peer_failed"]
STATUS_BY_NAME = {"ok": 0, "invalid_argument": 1, "invalid_handle": 2, "unsupported": 3, "unavailable": 4, "out_of_memory": 5, "device_error": 6, "internal": 7, "capacity_exceeded": 8, "peer_failed": 9}

DtypeName = Literal["none", "f32", "bf16", "f16", "f8_e4m3", "i32", "i64", "u32", "u8", "f8_e8m0", "i8"]
DTYPE_BY_NAME = {"none": 0, "f32": 1, "bf16": 2, "f16": 3, "f8_e4m3": 4, "i32": 5, "i64": 6, "u32": 7, "u8": 8, "f8_e8m0": 9, "i8": 10}

EncodingName = Literal["plain", "scaled", "mxfp4", "nvfp4", "int4", "gptq", "gptq_v2", "awq", "lossless", "int8", "mxfp8", "gguf_q4_0", "gguf_q4_1", "gguf_q5_0", "gguf_q5_1", "gguf_q8_0", "gguf_q2_k", "gguf_q3_k", "gguf_q4_k", "gguf_q5_k", "gguf_q6_k", "gguf_iq4_nl", "gguf_iq4_xs", "gguf_mxfp4"]
ENCODING_BY_NAME = {"plain": 0, "scaled": 1, "mxfp4": 2, "nvfp4": 3, "int4": 4, "gptq": 5, "gptq_v2": 6, "awq": 7, "lossless": 8, "int8": 9, "mxfp8": 10, "gguf_q4_0": 11, "gguf_q4_1": 12, "gguf_q5_0": 13, "gguf_q5_1": 14, "gguf_q8_0": 15, "gguf_q2_k": 16, "gguf_q3_k": 17, "gguf_q4_k": 18, "gguf_q5_k": 19, "gguf_q6_k": 20, "gguf_iq4_nl": 21, "gguf_iq4_xs": 22, "gguf_mxfp4": 23}

ContentsName = Literal["in_order", "settled"]
CONTENTS_BY_NAME = {"in_order": 0, "settled": 1}

QuantizationName = Literal["groups", "power_of_two", "tokens", "none"]
QUANTIZATION_BY_NAME = {"groups": 0, "power_of_two": 1, "tokens": 2, "none": 3}

ActivationName = Literal["silu", "gelu_tanh", "gelu", "relu", "relu2", "capped_silu"]
ACTIVATION_BY_NAME = {"silu": 0, "gelu_tanh": 1, "gelu": 2, "relu": 3, "relu2": 4, "capped_silu": 5}

NormWeightsName = Literal["after", "before"]
NORM_WEIGHTS_BY_NAME = {"after": 0, "before": 1}

BackendName = Literal["auto", "cpu", "cuda"]
BACKEND_BY_NAME = {"auto": 0, "cpu": 1, "cuda": 2}

KernelsName = Literal["best", "portable", "avx2", "avx512"]
KERNELS_BY_NAME = {"best": 0, "portable": 1, "avx2": 2, "avx512": 3}

PdlName = Literal["on", "off"]
PDL_BY_NAME = {"on": 0, "off": 1}

PinningName = Literal["off", "on"]
PINNING_BY_NAME = {"off": 0, "on": 1}

ScoreName = Literal["softmax", "sigmoid", "sqrt_softplus", "sparsemixer", "given"]
SCORE_BY_NAME = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2, "sparsemixer": 3, "given": 4}

GroupRankName = Literal["top2_sum", "max"]
GROUP_RANK_BY_NAME = {"top2_sum": 0, "max": 1}

RenormalizeName = Literal["sum", "off", "floored"]
RENORMALIZE_BY_NAME = {"sum": 0, "off": 1, "floored": 2}

RankByName = Literal["score", "logit"]
RANK_BY_BY_NAME = {"score": 0, "logit": 1}

TiesName = Literal["lower", "higher"]
TIES_BY_NAME = {"lower": 0, "higher": 1}

WeightingName = Literal["output", "input"]
WEIGHTING_BY_NAME = {"output": 0, "input": 1}

TailName = Literal["minus_one", "zero"]
TAIL_BY_NAME = {"minus_one": 0, "zero": 1}

MapName = Literal["blocks", "ids"]
MAP_BY_NAME = {"blocks": 0, "ids": 1}

WeightName = Literal["before_bias", "after_bias"]
WEIGHT_BY_NAME = {"before_bias": 0, "after_bias": 1}

TransportName = Literal["peer_memory", "nccl", "callback"]
TRANSPORT_BY_NAME = {"peer_memory": 0, "nccl": 1, "callback": 2}

ExchangeName = Literal["exact", "lean"]
EXCHANGE_BY_NAME = {"exact": 0, "lean": 1}

CountsName = Literal["fixed", "exact"]
COUNTS_BY_NAME = {"fixed": 0, "exact": 1}

LayoutName = Literal["transposed"]
LAYOUT_BY_NAME = {"transposed": 0}

BalanceName = Literal["eplb", "refined"]
BALANCE_BY_NAME = {"eplb": 0, "refined": 1}

PackedEncodingName = Literal["mxfp4", "nvfp4", "int4", "gptq", "gptq_v2", "awq", "lossless", "int8", "gguf_q4_0", "gguf_q4_1", "gguf_q5_0", "gguf_q5_1", "gguf_q8_0", "gguf_q3_k", "gguf_q4_k", "gguf_q5_k", "gguf_q6_k", "gguf_iq4_nl", "gguf_iq4_xs", "gguf_mxfp4"]
PACKED_ENCODING_BY_NAME = {"mxfp4": 2, "nvfp4": 3, "int4": 4, "gptq": 5, "gptq_v2": 6, "awq": 7, "lossless": 8, "int8": 9, "gguf_q4_0": 11, "gguf_q4_1": 12, "gguf_q5_0": 13, "gguf_q5_1": 14, "gguf_q8_0": 15, "gguf_q3_k": 17, "gguf_q4_k": 18, "gguf_q5_k": 19, "gguf_q6_k": 20, "gguf_iq4_nl": 21, "gguf_iq4_xs": 22, "gguf_mxfp4": 23}

Status = c_int


class Error(Structure):
    _fields_ = (
        ("status", Status),
        ("message", c_char * 508),
    )


class Handle(Structure):
    _fields_ = (
        ("opaque", c_size_t),
    )


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", c_size_t * MAX_RANK),
        ("strides", c_size_t * MAX_RANK),
    )


class Matrix(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("values", Tensor),
        ("scales", Tensor),
        ("block_rows", c_size_t),
        ("block_cols", c_size_t),
        ("encoding", c_int),
        ("contents", c_int),
        ("bias", Tensor),
        ("first_row", c_size_t),
        ("first_col", c_size_t),
        ("zero_points", Tensor),
        ("global_scales", Tensor),
        ("packed", Tensor),
        ("input_dtype", c_int),
        ("reserved", c_int),
    )


class Activation(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("function", c_int),
        ("limit", c_float),
        ("alpha", c_float),
        ("up_offset", c_float),
        ("softcap", c_float),
        ("up_softcap", c_float),
    )


class Norm(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("weights", Tensor),
        ("epsilon", c_float),
        ("order", c_int),
    )


class LibraryInfo(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("backends", c_int),
        ("cuda_version", c_int),
        ("driver_version", c_int),
        ("gpus", c_int),
        ("gpu_architectures", c_char * 256),
    )


class ContextOptions(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("backend", c_int),
        ("kernels", c_int),
        ("threads", c_int),
        ("device", c_int),
        ("pdl", c_int),
        ("max_sms", c_int),
        ("pinning", c_int),
        ("reserved", c_int),
    )


class ContextInfo(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("backend", c_int),
        ("device", c_int),
        ("sm_version", c_int),
        ("workers", c_int),
        ("name", c_char * 128),
        ("kernels", c_char * 32),
    )


class WorkspaceOptions(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("scratch", c_void_p),
        ("scratch_bytes", c_size_t),
    )


class ExpertRange(Structure):
    _fields_ = (
        ("first", c_size_t),
        ("count", c_size_t),
    )


class Routing(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("bias", Tensor),
        ("top_k", c_size_t),
        ("groups", c_size_t),
        ("top_groups", c_size_t),
        ("score", c_int),
        ("group_rank", c_int),
        ("renormalize", c_int),
        ("scale", c_float),
        ("ties", c_int),
        ("sparsemixer_epsilon", c_float),
        ("expert_scales", Tensor),
        ("type_ranges", POINTER(ExpertRange)),
        ("type_count", c_size_t),
        ("token_table", Tensor),
        ("replica_slots", Tensor),
        ("replica_counts", Tensor),
        ("load", Tensor),
        ("renormalize_epsilon", c_float),
        ("rank_by", c_int),
        ("logit_scale", c_float),
        ("logit_softcap", c_float),
    )


class TokenRouting(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("keys", Tensor),
        ("types", Tensor),
        ("token_ids", Tensor),
        ("masked_scores", Tensor),
        ("replica_offset", c_size_t),
    )


class Bank(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("gate", POINTER(Matrix)),
        ("up", POINTER(Matrix)),
        ("down", POINTER(Matrix)),
        ("activation", POINTER(Activation)),
        ("input_scale", Tensor),
        ("down_input_scale", Tensor),
        ("quantization", c_int),
        ("reserved", c_int),
        ("norm", POINTER(Norm)),
    )


class Latent(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("input", POINTER(Matrix)),
        ("output", POINTER(Matrix)),
        ("input_norm", POINTER(Norm)),
        ("output_norm", POINTER(Norm)),
    )


class LayerOptions(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("banks", POINTER(POINTER(Bank))),
        ("bank_count", c_size_t),
        ("routing", POINTER(Routing)),
        ("router", POINTER(Matrix)),
        ("shared", POINTER(Bank)),
        ("shared_gate", Tensor),
        ("expert_map", Tensor),
        ("identity_experts", c_size_t),
        ("weighting", c_int),
        ("reserved", c_int),
        ("ranks", c_size_t),
        ("latent", POINTER(Latent)),
    )


class BatchLimits(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("tokens", c_size_t),
        ("top_k", c_size_t),
        ("exchange", Handle),
    )


class LayerArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("input", Tensor),
        ("output", Tensor),
        ("logits", Tensor),
        ("ids", Tensor),
        ("weights", Tensor),
        ("router_input", Tensor),
        ("input_scales", Tensor),
        ("token_routing", POINTER(TokenRouting)),
        ("exchange", Handle),
        ("chosen_ids", Tensor),
        ("chosen_weights", Tensor),
    )


class Plan(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kernels", c_char * 1024),
    )


class RouteArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("routing", POINTER(Routing)),
        ("logits", Tensor),
        ("ids", Tensor),
        ("weights", Tensor),
        ("token_routing", POINTER(TokenRouting)),
    )


class Alignment(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("sorted_ids", Tensor),
        ("block_experts", Tensor),
        ("padded_count", Tensor),
        ("block_size", c_size_t),
    )


class AlignArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("ids", Tensor),
        ("experts", c_size_t),
        ("alignment", POINTER(Alignment)),
        ("expert_map", Tensor),
        ("map_mode", c_int),
        ("tail", c_int),
        ("counts", Tensor),
        ("capacity", c_size_t),
    )


class QuantizeArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("input", Tensor),
        ("output", Tensor),
        ("scales", Tensor),
        ("scale", Tensor),
        ("quantization", c_int),
        ("reserved", c_int),
    )


class GemmArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("matrix", POINTER(Matrix)),
        ("up", POINTER(Matrix)),
        ("alignment", POINTER(Alignment)),
        ("input", Tensor),
        ("input_scales", Tensor),
        ("output", Tensor),
        ("output_scales", Tensor),
        ("routes_per_row", c_size_t),
        ("activation", POINTER(Activation)),
        ("input_scale", Tensor),
        ("output_scale", Tensor),
        ("route_weights", Tensor),
        ("quantization", c_int),
        ("weight_order", c_int),
    )


class CombineArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("input", Tensor),
        ("weights", Tensor),
        ("ids", Tensor),
        ("experts", c_size_t),
        ("output", Tensor),
        ("identity_experts", c_size_t),
        ("identity_input", Tensor),
        ("shared", Tensor),
        ("shared_weights", Tensor),
    )


class Transfer(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("ranks", c_size_t),
        ("send", c_void_p),
        ("send_offsets", POINTER(c_size_t)),
        ("send_bytes", POINTER(c_size_t)),
        ("receive", c_void_p),
        ("receive_offsets", POINTER(c_size_t)),
        ("receive_bytes", POINTER(c_size_t)),
        ("timeout_ms", c_size_t),
        ("stream", c_void_p),
    )


AllToAll = CFUNCTYPE(c_int, c_void_p, POINTER(Transfer))


class ExchangeOptions(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_size_t),
        ("ranks", c_size_t),
        ("experts", c_size_t),
        ("top_k", c_size_t),
        ("hidden", c_size_t),
        ("capacity", c_size_t),
        ("route_capacity", c_size_t),
        ("payload_scales", c_size_t),
        ("dtype", c_int),
        ("payload", c_int),
        ("mode", c_int),
        ("counts", c_int),
        ("transport", c_int),
        ("reserved", c_int),
        ("timeout_ms", c_size_t),
        ("nccl_comm", c_void_p),
        ("all_to_all", AllToAll),
        ("user", c_void_p),
    )


class ExchangeCard(Structure):
    _fields_ = (
        ("opaque", c_size_t * 64),
    )


class DispatchArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("input", Tensor),
        ("input_scales", Tensor),
        ("ids", Tensor),
        ("weights", Tensor),
        ("received", Tensor),
        ("received_scales", Tensor),
        ("received_ids", Tensor),
        ("received_weights", Tensor),
        ("received_counts", Tensor),
    )


class SumArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("input", Tensor),
        ("output", Tensor),
    )


class LinearArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("matrix", POINTER(Matrix)),
        ("up", POINTER(Matrix)),
        ("activation", POINTER(Activation)),
        ("input", Tensor),
        ("input_scale", Tensor),
        ("output", Tensor),
        ("output_scale", Tensor),
        ("positions", Tensor),
        ("scaled_columns", c_size_t),
        ("position_period", c_size_t),
        ("position_scale", c_float),
        ("reserved", c_int),
    )


class RepackArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("source", Tensor),
        ("destination", Tensor),
        ("layout", c_int),
        ("reserved", c_int),
    )


class RebalanceArgs(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("load", Tensor),
        ("groups", c_size_t),
        ("nodes", c_size_t),
        ("gpus", c_size_t),
        ("slot_experts", Tensor),
        ("replica_slots", Tensor),
        ("replica_counts", Tensor),
        ("previous", Tensor),
        ("slack", c_float),
        ("policy", c_int),
    )


# name: (result, parameters)
FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "version": (c_int, []),
    "status_name": (c_char_p, [Status]),
    "library_describe": (Status, [POINTER(LibraryInfo), POINTER(Error)]),
    "context_create": (Status, [POINTER(ContextOptions), POINTER(Handle), POINTER(Error)]),
    "context_destroy": (Status, [Handle, POINTER(Error)]),
    "context_describe": (Status, [Handle, POINTER(ContextInfo), POINTER(Error)]),
    "buffer_create": (Status, [Handle, c_size_t, POINTER(Handle), POINTER(c_void_p), POINTER(Error)]),
    "buffer_destroy": (Status, [Handle, POINTER(Error)]),
    "context_copy": (Status, [Handle, c_void_p, c_void_p, c_size_t, c_void_p, POINTER(Error)]),
    "context_synchronize": (Status, [Handle, c_void_p, POINTER(Error)]),
    "workspace_create": (Status, [Handle, POINTER(WorkspaceOptions), POINTER(Handle), POINTER(Error)]),
    "workspace_rebind": (Status, [Handle, POINTER(WorkspaceOptions), POINTER(Error)]),
    "workspace_destroy": (Status, [Handle, POINTER(Error)]),
    "layer_create": (Status, [Handle, POINTER(LayerOptions), POINTER(Handle), POINTER(Error)]),
    "layer_check": (Status, [Handle, POINTER(LayerOptions), POINTER(Error)]),
    "layer_destroy": (Status, [Handle, POINTER(Error)]),
    "layer_scratch_size": (Status, [Handle, POINTER(BatchLimits), POINTER(c_size_t), POINTER(Error)]),
    "layer_run": (Status, [Handle, Handle, POINTER(LayerArgs), c_void_p, POINTER(Error)]),
    "layer_plan": (Status, [Handle, POINTER(LayerArgs), POINTER(Plan), POINTER(Error)]),
    "route": (Status, [Handle, POINTER(RouteArgs), c_void_p, POINTER(Error)]),
    "align_lengths": (Status, [POINTER(AlignArgs), POINTER(c_size_t), POINTER(c_size_t), POINTER(Error)]),
    "align_scratch_size": (Status, [Handle, POINTER(AlignArgs), POINTER(c_size_t), POINTER(Error)]),
    "align": (Status, [Handle, POINTER(AlignArgs), c_void_p, POINTER(Error)]),
    "quantize": (Status, [Handle, POINTER(QuantizeArgs), c_void_p, POINTER(Error)]),
    "gemm_scratch_size": (Status, [Handle, POINTER(GemmArgs), POINTER(c_size_t), POINTER(Error)]),
    "gemm": (Status, [Handle, POINTER(GemmArgs), c_void_p, POINTER(Error)]),
    "combine": (Status, [Handle, POINTER(CombineArgs), c_void_p, POINTER(Error)]),
    "exchange_create": (Status, [Handle, POINTER(ExchangeOptions), POINTER(Handle), POINTER(ExchangeCard), POINTER(Error)]),
    "exchange_connect": (Status, [POINTER(Handle), c_size_t, POINTER(ExchangeCard), c_size_t, POINTER(Error)]),
    "exchange_destroy": (Status, [Handle, POINTER(Error)]),
    "exchange_status": (Status, [Handle, POINTER(Error)]),
    "exchange_dispatch": (Status, [Handle, POINTER(DispatchArgs), c_void_p, POINTER(Error)]),
    "exchange_combine": (Status, [Handle, POINTER(CombineArgs), c_void_p, POINTER(Error)]),
    "exchange_sum": (Status, [Handle, POINTER(SumArgs), c_void_p, POINTER(Error)]),
    "linear": (Status, [Handle, POINTER(LinearArgs), c_void_p, POINTER(Error)]),
    "pack_size": (Status, [Handle, POINTER(Matrix), POINTER(c_size_t), POINTER(Error)]),
    "pack_measure": (Status, [Handle, POINTER(Matrix), POINTER(Tensor), c_void_p, POINTER(Error)]),
    "pack": (Status, [Handle, POINTER(Matrix), c_void_p, POINTER(Error)]),
    "repack": (Status, [Handle, POINTER(RepackArgs), c_void_p, POINTER(Error)]),
    "rebalance": (Status, [POINTER(RebalanceArgs), POINTER(Error)]),
}
