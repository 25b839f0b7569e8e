"""The declarations of moekern.h, under the header's names without their prefix."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_void_p,
)
from typing import Any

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

ENCODING_PLAIN = 0
ENCODING_SCALED = 1
ENCODING_MXFP4 = 2
ENCODING_NVFP4 = 3
ENCODING_INT4 = 4
ENCODING_GPTQ = 5
ENCODING_GPTQ_V2 = 6
ENCODING_AWQ = 7
QUANTIZATION_GROUPS = 0
QUANTIZATION_POWER_OF_TWO = 1
QUANTIZATION_TOKENS = 2
QUANTIZATION_NONE = 3
CONTENTS_IN_ORDER = 0
CONTENTS_SETTLED = 1
BACKEND_AUTO = 0
BACKEND_CPU = 1
BACKEND_CUDA = 2
KERNELS_BEST = 0
KERNELS_PORTABLE = 1
PDL_ON = 0
PDL_OFF = 1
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
TIES_LOWER = 0
TIES_HIGHER = 1
ACTIVATION_SILU = 0
ACTIVATION_GELU_TANH = 1
ACTIVATION_GELU = 2
ACTIVATION_RELU = 3
ACTIVATION_RELU2 = 4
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


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Error(Structure):
    _fields_ = _fields(status=c_int, message=c_char * 508)


class Handle(Structure):
    """All kinds of handle have this layout."""

    _fields_ = _fields(opaque=c_size_t)


class Tensor(Structure):
    _fields_ = _fields(
        data=c_void_p,
        dtype=c_int,
        rank=c_int,
        shape=c_size_t * MAX_RANK,
        strides=c_size_t * MAX_RANK,
    )


class Matrix(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        values=Tensor,
        scales=Tensor,
        block_rows=c_size_t,
        block_cols=c_size_t,
        encoding=c_int,
        contents=c_int,
        bias=Tensor,
        first_row=c_size_t,
        first_col=c_size_t,
        zero_points=Tensor,
        global_scales=Tensor,
        packed=Tensor,
    )


class Activation(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        function=c_int,
        limit=c_float,
        alpha=c_float,
        up_offset=c_float,
    )


class LibraryInfo(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        backends=c_int,
        cuda_version=c_int,
        driver_version=c_int,
        gpus=c_int,
        gpu_architectures=c_char * 256,
    )


class ContextOptions(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        backend=c_int,
        kernels=c_int,
        threads=c_int,
        device=c_int,
        pdl=c_int,
        max_sms=c_int,
    )


class ContextInfo(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        backend=c_int,
        device=c_int,
        sm_version=c_int,
        workers=c_int,
        name=c_char * 128,
        kernels=c_char * 32,
    )


class WorkspaceOptions(Structure):
    _fields_ = _fields(struct_size=c_size_t, scratch=c_void_p, scratch_bytes=c_size_t)


class ExpertRange(Structure):
    _fields_ = _fields(first=c_size_t, count=c_size_t)


class Routing(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        bias=Tensor,
        top_k=c_size_t,
        groups=c_size_t,
        top_groups=c_size_t,
        score=c_int,
        group_rank=c_int,
        renormalize=c_int,
        scale=c_float,
        ties=c_int,
        sparsemixer_epsilon=c_float,
        expert_scales=Tensor,
        type_ranges=POINTER(ExpertRange),
        type_count=c_size_t,
        token_table=Tensor,
        replica_slots=Tensor,
        replica_counts=Tensor,
        load=Tensor,
    )


class TokenRouting(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        keys=Tensor,
        types=Tensor,
        token_ids=Tensor,
        masked_scores=Tensor,
        replica_offset=c_size_t,
    )


class Bank(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        gate=POINTER(Matrix),
        up=POINTER(Matrix),
        down=POINTER(Matrix),
        activation=POINTER(Activation),
        input_scale=Tensor,
        down_input_scale=Tensor,
        quantization=c_int,
        reserved=c_int,
    )


class LayerOptions(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        banks=POINTER(POINTER(Bank)),
        bank_count=c_size_t,
        routing=POINTER(Routing),
        router=POINTER(Matrix),
        shared=POINTER(Bank),
        shared_gate=Tensor,
        expert_map=Tensor,
        identity_experts=c_size_t,
        weighting=c_int,
        reserved=c_int,
        ranks=c_size_t,
    )


class BatchLimits(Structure):
    _fields_ = _fields(struct_size=c_size_t, tokens=c_size_t, top_k=c_size_t, exchange=Handle)


class LayerArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        input=Tensor,
        output=Tensor,
        logits=Tensor,
        ids=Tensor,
        weights=Tensor,
        router_input=Tensor,
        input_scales=Tensor,
        token_routing=POINTER(TokenRouting),
        exchange=Handle,
    )


class RouteArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        routing=POINTER(Routing),
        logits=Tensor,
        ids=Tensor,
        weights=Tensor,
        token_routing=POINTER(TokenRouting),
    )


class Alignment(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        sorted_ids=Tensor,
        block_experts=Tensor,
        padded_count=Tensor,
        block_size=c_size_t,
    )


class AlignArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        ids=Tensor,
        experts=c_size_t,
        alignment=POINTER(Alignment),
        expert_map=Tensor,
        map_mode=c_int,
        tail=c_int,
        counts=Tensor,
        capacity=c_size_t,
    )


class QuantizeArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        input=Tensor,
        output=Tensor,
        scales=Tensor,
        scale=Tensor,
        quantization=c_int,
        reserved=c_int,
    )


class GemmArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        matrix=POINTER(Matrix),
        up=POINTER(Matrix),
        alignment=POINTER(Alignment),
        input=Tensor,
        input_scales=Tensor,
        output=Tensor,
        output_scales=Tensor,
        routes_per_row=c_size_t,
        activation=POINTER(Activation),
        input_scale=Tensor,
        output_scale=Tensor,
        route_weights=Tensor,
        quantization=c_int,
        weight_order=c_int,
    )


class CombineArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        input=Tensor,
        weights=Tensor,
        ids=Tensor,
        experts=c_size_t,
        output=Tensor,
        identity_experts=c_size_t,
        identity_input=Tensor,
        shared=Tensor,
        shared_weights=Tensor,
    )


class Transfer(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        ranks=c_size_t,
        send=c_void_p,
        send_offsets=POINTER(c_size_t),
        send_bytes=POINTER(c_size_t),
        receive=c_void_p,
        receive_offsets=POINTER(c_size_t),
        receive_bytes=POINTER(c_size_t),
        timeout_ms=c_size_t,
        stream=c_void_p,
    )


AllToAll = CFUNCTYPE(c_int, c_void_p, POINTER(Transfer))


class ExchangeOptions(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        rank=c_size_t,
        ranks=c_size_t,
        experts=c_size_t,
        top_k=c_size_t,
        hidden=c_size_t,
        capacity=c_size_t,
        route_capacity=c_size_t,
        payload_scales=c_size_t,
        dtype=c_int,
        payload=c_int,
        mode=c_int,
        counts=c_int,
        transport=c_int,
        reserved=c_int,
        timeout_ms=c_size_t,
        nccl_comm=c_void_p,
        all_to_all=AllToAll,
        user=c_void_p,
    )


class ExchangeCard(Structure):
    _fields_ = _fields(opaque=c_size_t * 64)


class DispatchArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        input=Tensor,
        input_scales=Tensor,
        ids=Tensor,
        weights=Tensor,
        received=Tensor,
        received_scales=Tensor,
        received_ids=Tensor,
        received_weights=Tensor,
        received_counts=Tensor,
    )


class SumArgs(Structure):
    _fields_ = _fields(struct_size=c_size_t, input=Tensor, output=Tensor)


class LinearArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        matrix=POINTER(Matrix),
        up=POINTER(Matrix),
        activation=POINTER(Activation),
        input=Tensor,
        input_scale=Tensor,
        output=Tensor,
        output_scale=Tensor,
        positions=Tensor,
        scaled_columns=c_size_t,
        position_period=c_size_t,
        position_scale=c_float,
        reserved=c_int,
    )


class RepackArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        source=Tensor,
        destination=Tensor,
        layout=c_int,
        reserved=c_int,
    )


class RebalanceArgs(Structure):
    _fields_ = _fields(
        struct_size=c_size_t,
        load=Tensor,
        groups=c_size_t,
        nodes=c_size_t,
        gpus=c_size_t,
        slot_experts=Tensor,
        replica_slots=Tensor,
        replica_counts=Tensor,
        previous=Tensor,
        slack=c_float,
        policy=c_int,
    )


def _fallible(*parameters: Any) -> tuple[Any, list[Any]]:
    return c_int, [*parameters, POINTER(Error)]


_Stream = c_void_p
_SizeOut = POINTER(c_size_t)
_HandleOut = POINTER(Handle)

# name: (result, parameters)
FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "version": (c_int, []),
    "status_name": (c_char_p, [c_int]),
    "library_describe": _fallible(POINTER(LibraryInfo)),
    "context_create": _fallible(POINTER(ContextOptions), _HandleOut),
    "context_destroy": _fallible(Handle),
    "context_describe": _fallible(Handle, POINTER(ContextInfo)),
    "buffer_create": _fallible(Handle, c_size_t, _HandleOut, POINTER(c_void_p)),
    "buffer_destroy": _fallible(Handle),
    "context_copy": _fallible(Handle, c_void_p, c_void_p, c_size_t, _Stream),
    "context_synchronize": _fallible(Handle, _Stream),
    "workspace_create": _fallible(Handle, POINTER(WorkspaceOptions), _HandleOut),
    "workspace_rebind": _fallible(Handle, POINTER(WorkspaceOptions)),
    "workspace_destroy": _fallible(Handle),
    "layer_create": _fallible(Handle, POINTER(LayerOptions), _HandleOut),
    "layer_destroy": _fallible(Handle),
    "layer_scratch_size": _fallible(Handle, POINTER(BatchLimits), _SizeOut),
    "layer_run": _fallible(Handle, Handle, POINTER(LayerArgs), _Stream),
    "route": _fallible(Handle, POINTER(RouteArgs), _Stream),
    "align_lengths": _fallible(POINTER(AlignArgs), _SizeOut, _SizeOut),
    "align_scratch_size": _fallible(Handle, POINTER(AlignArgs), _SizeOut),
    "align": _fallible(Handle, POINTER(AlignArgs), _Stream),
    "quantize": _fallible(Handle, POINTER(QuantizeArgs), _Stream),
    "gemm_scratch_size": _fallible(Handle, POINTER(GemmArgs), _SizeOut),
    "gemm": _fallible(Handle, POINTER(GemmArgs), _Stream),
    "combine": _fallible(Handle, POINTER(CombineArgs), _Stream),
    "exchange_create": _fallible(
        Handle, POINTER(ExchangeOptions), _HandleOut, POINTER(ExchangeCard)
    ),
    "exchange_connect": _fallible(POINTER(Handle), c_size_t, POINTER(ExchangeCard), c_size_t),
    "exchange_destroy": _fallible(Handle),
    "exchange_status": _fallible(Handle),
    "exchange_dispatch": _fallible(Handle, POINTER(DispatchArgs), _Stream),
    "exchange_combine": _fallible(Handle, POINTER(CombineArgs), _Stream),
    "exchange_sum": _fallible(Handle, POINTER(SumArgs), _Stream),
    "linear": _fallible(Handle, POINTER(LinearArgs), _Stream),
    "pack_size": _fallible(Handle, POINTER(Matrix), _SizeOut),
    "pack": _fallible(Handle, POINTER(Matrix), _Stream),
    "repack": _fallible(Handle, POINTER(RepackArgs), _Stream),
    "rebalance": _fallible(POINTER(RebalanceArgs)),
}
