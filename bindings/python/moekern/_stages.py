"""The layer's stages as calls of their own: route, align, quantize, gemm and combine."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from . import _abi, _align, _routing
from ._activation import ActivationLike, describe_activation
from ._align import MAX_ROUTES, describe_alignment
from ._arrays import (
    Array,
    ArrayT,
    activation_scales,
    dtype_name,
    empty,
    extended_view,
    optional_view,
    output_view,
    view,
    zeros,
)
from ._context import Context, context_for
from ._devices import Device, is_traced
from ._errors import Error, choice, integer
from ._foreign import takes_dlpack
from ._library import call, sized
from ._routing import KeywordRecipe, Renormalize, Score
from ._weights import (
    Quantization,
    Weights,
    block_offset,
    matrix,
    quantization_code,
    scale_count,
    up_matrix,
)
from ._workspace import run_with_scratch

WeightOrder = Literal["before_bias", "after_bias"]

_WEIGHT_ORDERS = {"before_bias": _abi.WEIGHT_BEFORE_BIAS, "after_bias": _abi.WEIGHT_AFTER_BIAS}


def _traced() -> Any:
    """The calls for torch.compile. Only a trace imports them, since they need torch."""
    from . import _compiled

    return _compiled


@takes_dlpack
def route(
    logits: ArrayT,
    top_k: int,
    score: Score = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: Renormalize = True,
    scale: float = 1.0,
    *,
    keys: Array | None = None,
    token_types: Array | None = None,
    token_ids: Array | None = None,
    masked_scores: Array | None = None,
    replica_offset: int = 0,
    ids_dtype: object = None,
    context: Context | None = None,
    **recipe: Unpack[KeywordRecipe],
) -> tuple[ArrayT, ArrayT]:
    """Chooses experts from `logits` [T, E]: float32 weights and ids, each [T, top_k].

    `bias` (float32 [E]) is added to the scores for the choice only. With `score="given"`, `logits`
    are the scores and `keys` [T, E] may be the biased ones. Of `groups` equal runs of experts, only
    the `top_groups` best compete. A token of type `token_types[t]` sees only the experts of that
    entry of `type_ranges`; or row `token_ids[t]` of `token_table` [vocabulary, top_k] names them.
    Logits are first multiplied by `logit_scale`, and `logit_softcap` c makes them c * tanh(x / c).
    With `rank_by="logit"` the bias is added to those, and not to the scores.

    Weights are renormalised, with `renormalize_epsilon` added to their sum or as its floor. They
    are then multiplied by `scale` and `expert_scales` (float32 [E]), and scattered into
    `masked_scores` (float32 [T, E]). Each choice adds 1 to `load` [E], and gives way to a replica,
    by the tables `replica_slots` and `replica_counts` that `rebalance` returns.
    The replica goes by a hash of the token's row, plus `replica_offset`: a rank gives its number.
    `ids_dtype` is int32 (the default), uint32 or int64.
    """
    run = _traced().route if is_traced() else _routing.route
    tokens = keys, token_types, token_ids, masked_scores
    options: dict[str, Any] = {"score": score, "bias": bias, "renormalize": renormalize, **recipe}
    options.update(groups=groups, top_groups=top_groups, scale=scale)
    return run(logits, top_k, tokens, replica_offset, ids_dtype, context, **options)


@takes_dlpack
def align(
    ids: ArrayT,
    num_experts: int,
    block_size: int,
    *,
    expert_map: Array | None = None,
    map_mode: Literal["blocks", "ids"] = "blocks",
    tail: Literal[-1, 0] = -1,
    length: int | None = None,
    out: Sequence[ArrayT] | None = None,
    context: Context | None = None,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """Sorts the routes of `ids` [T, k] by expert, into blocks that each belong to one expert.

    Returns int32 `sorted_ids` (padded with T*k), `expert_ids` (one per block, `tail` past the last)
    and `padded_count` [1]. Ids outside [0, num_experts) are left out. `expert_map` (int32 [E])
    renames the "blocks" after the sort, or the "ids" before it. For more than `align_lengths`
    gives, pass the `length` of `sorted_ids`, or all three arrays as `out`.
    """
    run = _traced().align if is_traced() else _align.align
    sizes = num_experts, block_size, length
    return run(ids, *sizes, out, context, expert_map=expert_map, map_mode=map_mode, tail=tail)


@takes_dlpack
def quantize(
    x: ArrayT,
    scale: ArrayT | None = None,
    *,
    quantization: Quantization = "groups",
    context: Context | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Turns `x` [R, K] into e4m3 values and float32 scales [R, ceil(K/128)].

    `quantization` "power_of_two" rounds those up, and "tokens" makes them [R, 1].
    A static `scale`, of one float32, is used and returned in their place.
    """
    context = context_for("x", x, context)
    device = context._device
    args = sized(_abi.QuantizeArgs, input=view("x", x, 2, device))
    values = empty(x, x.shape, "float8_e4m3fn")
    args.output = view("values", values, 2, device)
    if quantization != "groups":
        args.quantization = quantization_code(quantization)
    if scale is None:
        groups = 1 if quantization == "tokens" else scale_count(x.shape[1])
        scale = empty(x, (x.shape[0], groups), "float32")
        args.scales = view("scales", scale, 2, device)
    else:
        args.scale = extended_view("scale", scale, 1, device)
    call("quantize", context._handle, args, device.current_stream())
    return values, scale


class _GemmOptions(TypedDict, total=False):
    up: Weights | None
    x_scale: Array | None
    weight_scale: Array | None
    up_scale: Array | None
    bias: Array | None
    up_bias: Array | None
    activation: ActivationLike | None
    route_weights: Array | None
    weight_order: WeightOrder
    routes_per_row: int
    routes: int | None
    output_scale: Array | None
    quantization: Quantization
    dtype: object
    first_row: int
    first_col: int
    out: Any
    context: Context | None


@overload
def gemm(
    x: ArrayT,
    weights: Weights,
    alignment: Sequence[Array],
    block_size: int,
    *,
    quantize_output: Literal[False] = ...,
    **options: Unpack[_GemmOptions],
) -> ArrayT: ...


@overload
def gemm(
    x: ArrayT,
    weights: Weights,
    alignment: Sequence[Array],
    block_size: int,
    *,
    quantize_output: bool,
    **options: Unpack[_GemmOptions],
) -> Any: ...


@takes_dlpack
def gemm(
    x: ArrayT,
    weights: Weights,
    alignment: Sequence[Array],
    block_size: int,
    *,
    up: Weights | None = None,
    x_scale: Array | None = None,
    weight_scale: Array | None = None,
    up_scale: Array | None = None,
    bias: Array | None = None,
    up_bias: Array | None = None,
    activation: ActivationLike | None = None,
    route_weights: Array | None = None,
    weight_order: WeightOrder = "before_bias",
    routes_per_row: int = 1,
    routes: int | None = None,
    quantize_output: bool = False,
    output_scale: Array | None = None,
    quantization: Quantization = "groups",
    dtype: object = None,
    first_row: int = 0,
    first_col: int = 0,
    out: Any = None,
    context: Context | None = None,
) -> ArrayT | tuple[ArrayT, Array]:
    """Multiplies row r // routes_per_row of `x` by the matrix of route r's expert.

    `weights` is [E, N, K]; with `up` it is the gate, and `activation` defaults to SwiGLU.
    `route_weights` [len(x), routes_per_row] multiply the products "before_bias", or "after_bias".
    Returns [routes, N], where `routes` defaults to len(x) * routes_per_row, or with
    `quantize_output` a pair like `quantize`'s, by its `quantization` or a static `output_scale`.
    Rows that `alignment` leaves out are zeros. `out` is your own result, whose rows then stay.

    e4m3 weights take a 16-bit `x`, or an e4m3 one with its `x_scale`; the result then has `dtype`,
    by default bfloat16. `first_row` and `first_col` are where a shard starts in its first block of
    scales. The groups of `x_scale` and of the output's scales end where those blocks do.
    Four-bit weights take an e4m3 `x` if they are packed for it, and otherwise a 16-bit one.
    """
    context = context_for("x", x, context)
    device = context._device
    if first_row != 0 or first_col != 0:
        first_row = block_offset("first_row", first_row)
        first_col = block_offset("first_col", first_col)
    names = ("weights", "weight_scale", "bias")
    args = sized(
        _abi.GemmArgs,
        input=view("x", x, 2, device),
        matrix=matrix(names, weights, weight_scale, bias, device, 3, first_row, first_col),
        up=up_matrix(up, up_scale, up_bias, device, 3, first_row, first_col),
        alignment=describe_alignment(alignment, block_size, device),
        routes_per_row=integer("routes_per_row", routes_per_row, 1, _abi.MAX_TOP_K),
    )
    if x_scale is not None:
        args.input_scales, args.input_scale = activation_scales("x_scale", x_scale, device)
    if activation is not None:
        args.activation = describe_activation(activation)
    if route_weights is not None:
        args.route_weights = view("route_weights", route_weights, 2, device)
    args.weight_order = choice("weight_order", weight_order, _WEIGHT_ORDERS)
    rows = x.shape[0] * args.routes_per_row if routes is None else routes
    shape = (integer("routes", rows, 0, MAX_ROUTES), weights.shape[-2])
    if quantization != "groups":
        args.quantization = quantization_code(quantization)
    if dtype is not None and (quantize_output or out is not None):
        other = "quantize_output" if quantize_output else "out"
        raise Error(f"dtype is given with {other}; give at most one of them")
    output, scales, kind = out, None, None
    if quantize_output:
        if not (out is None or (isinstance(out, tuple) and len(out) == 2)):
            raise Error(f"out has type {type(out).__name__}; it must be a pair, as the result is")
        output, scales = out or (None, None)
        kind = "float8_e4m3fn"
        if output_scale is None:
            groups = (shape[0], scale_count(first_row + shape[1]))
            output_scale = zeros(x, groups, "float32") if scales is None else scales
            args.output_scales = output_view("output scales", output_scale, 2, device)
        else:
            args.output_scale = extended_view("output_scale", output_scale, 1, device)
    elif output_scale is not None:
        raise Error("output_scale is given; it needs quantize_output")
    elif dtype is not None:
        kind = dtype_name("dtype", dtype, "float32", "bfloat16", "float16")
    elif args.input.dtype == _abi.DTYPE_F8_E4M3:
        kind = "bfloat16"
    if output is None:
        output = zeros(x, shape, kind)
    args.output = output_view("out", output, 2, device)
    run_with_scratch("gemm", context, args)
    result: ArrayT = output
    return result if output_scale is None else (result, output_scale)


@takes_dlpack
def combine(
    rows: ArrayT,
    weights: Array,
    ids: Array | None = None,
    num_experts: int | None = None,
    *,
    identity_experts: int = 0,
    x: Array | None = None,
    shared: Array | None = None,
    shared_weights: Array | None = None,
    context: Context | None = None,
) -> ArrayT:
    """Sums `rows` [T*k, H] into [T, H] by float32 `weights` [T, k].

    With `ids` and `num_experts`, a route whose id is outside [0, num_experts) adds nothing,
    except that the next `identity_experts` ids take the token's row of `x` [T, H].
    `shared` [T, H] is a last term, by float32 `shared_weights` [T] if there are any.
    """
    context = context_for("rows", rows, context)
    device = context._device
    terms = (identity_experts, x, shared, shared_weights)
    args, output = describe_combine(device, rows, weights, ids, num_experts, *terms, None)
    call("combine", context._handle, args, device.current_stream())
    return output


def describe_combine(
    device: Device,
    rows: ArrayT,
    weights: Array,
    ids: Array | None,
    num_experts: int | None,
    identity_experts: int,
    x: Array | None,
    shared: Array | None,
    shared_weights: Array | None,
    out: ArrayT | None,
) -> tuple[_abi.CombineArgs, ArrayT]:
    args = sized(
        _abi.CombineArgs,
        input=view("rows", rows, 2, device),
        weights=view("weights", weights, 2, device),
    )
    if ids is not None or num_experts is not None:
        args.ids = view("ids", ids, 2, device)
        args.experts = integer("num_experts", num_experts, 1, _abi.MAX_EXPERTS)
    if identity_experts != 0 or x is not None:
        args.identity_experts = integer("identity_experts", identity_experts, 1, _abi.MAX_EXPERTS)
        args.identity_input = view("x", x, 2, device)
    if shared is not None or shared_weights is not None:
        args.shared = view("shared", shared, 2, device)
        args.shared_weights = optional_view("shared_weights", shared_weights, 1, device)
    if out is None:
        out = empty(rows, (weights.shape[0], rows.shape[1]))
    args.output = output_view("out", out, 2, device)
    return args, out
