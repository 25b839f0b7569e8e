"""Routing recipes, and the routing stage."""

import ctypes
import numbers
from typing import Literal

from . import _abi
from ._arrays import Array, ArrayT, empty, optional_view, view
from ._context import Context, context_for
from ._devices import Device
from ._errors import Error, choice, integer
from ._library import call, sized

Score = Literal["softmax", "sigmoid"]
GroupRank = Literal["top2_sum", "max"]

_SCORES = {"softmax": _abi.SCORE_SOFTMAX, "sigmoid": _abi.SCORE_SIGMOID}
_GROUP_RANKS = {"top2_sum": _abi.GROUP_RANK_TOP2_SUM, "max": _abi.GROUP_RANK_MAX}
_FLOAT32_SMALLEST = 2.0**-149
_FLOAT32_LARGEST = (2 - 2.0**-23) * 2.0**127


def recipe(
    device: Device,
    top_k: int,
    score: Score,
    bias: Array | None,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    group_rank: GroupRank,
) -> _abi.Routing:
    # To the library a zero means "the default", which is not what a caller here would mean.
    real = isinstance(scale, numbers.Real)
    if not (real and _FLOAT32_SMALLEST <= abs(scale) <= _FLOAT32_LARGEST):
        raise Error(f"scale is {scale!r}; it must be a number, finite and not zero in float32")
    return sized(
        _abi.Routing,
        bias=optional_view("bias", bias, 1, device),
        top_k=integer("top_k", top_k, 1, _abi.MAX_TOP_K),
        score=choice("score", score, _SCORES),
        groups=integer("groups", groups, 1, _abi.MAX_EXPERTS),
        top_groups=integer("top_groups", top_groups, 1, _abi.MAX_EXPERTS),
        group_rank=choice("group_rank", group_rank, _GROUP_RANKS),
        renormalize=_abi.RENORMALIZE_SUM if renormalize else _abi.RENORMALIZE_OFF,
        scale=scale,
    )


def route(
    logits: ArrayT,
    top_k: int,
    score: Score = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    *,
    group_rank: GroupRank = "top2_sum",
    context: Context | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Chooses experts from `logits` [T, E]: float32 weights and int32 ids, each [T, top_k].

    `bias` (float32 [E]) is added to the scores for the choice only. Of `groups` equal runs of
    experts, only the `top_groups` best compete. Weights are renormalised, then scaled.
    """
    context = context_for("logits", logits, context)
    device = context._device
    routing = recipe(device, top_k, score, bias, groups, top_groups, renormalize, scale, group_rank)
    args = sized(
        _abi.RouteArgs, routing=ctypes.pointer(routing), logits=view("logits", logits, 2, device)
    )
    shape = (logits.shape[0], routing.top_k)
    weights, ids = empty(logits, shape, "float32"), empty(logits, shape, "int32")
    args.weights = view("weights", weights, 2, device)
    args.ids = view("ids", ids, 2, device)
    call("route", context._handle, args, device.current_stream())
    return weights, ids
