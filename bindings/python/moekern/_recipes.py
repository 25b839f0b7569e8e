"""How each model family routes, as keywords of Layer, for blocks and checkpoints alike.

A recipe asks for its figures by their keys in the model's config. Tensors are the caller's.
"""

from collections.abc import Callable
from typing import Any

from ._errors import Error, Status

Arguments = dict[str, Any]
Figures = Callable[[str], Any]

_ERNIE_FLOOR = 1e-12  # that of renormalize="floored"
_V4_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}


def _unsupported(key: str, value: object, allowed: object) -> Error:
    return Error(f"the model has {key} {value!r}; it must be {allowed}", Status.UNSUPPORTED)


def mixtral(_: Figures) -> Arguments:
    return {}


def qwen(figure: Figures) -> Arguments:
    return {"renormalize": bool(figure("norm_topk_prob"))}


def deepseek_v2(figure: Figures) -> Arguments:
    method = figure("topk_method")
    if method not in ("greedy", "group_limited_greedy"):
        raise _unsupported("topk_method", method, "greedy or group_limited_greedy")
    return {
        "groups": 1 if method == "greedy" else figure("n_group"),
        "top_groups": 1 if method == "greedy" else figure("topk_group"),
        "group_rank": "max",
        "renormalize": False,
        "scale": figure("routed_scaling_factor"),
    }


def deepseek_v3(figure: Figures) -> Arguments:
    return qwen(figure) | {
        "score": "sigmoid",
        "groups": figure("n_group"),
        "top_groups": figure("topk_group"),
        "scale": figure("routed_scaling_factor"),
    }


def deepseek_v4(figure: Figures) -> Arguments:
    if (score := figure("scoring_func")) not in _V4_SCORES:
        raise _unsupported("scoring_func", score, " or ".join(_V4_SCORES))
    return {"score": _V4_SCORES[score], "scale": figure("routed_scaling_factor")}


def llama4(_: Figures) -> Arguments:
    return {"score": "sigmoid", "renormalize": False, "weighting": "input"}


def ernie(figure: Figures) -> Arguments:
    if (floor := figure("moe_norm_min")) != _ERNIE_FLOOR:
        raise _unsupported("moe_norm_min", floor, _ERNIE_FLOOR)
    return {"renormalize": "floored"}


def ernie_modalities(experts: int) -> Arguments:
    """Text takes the first bank of `experts`; images and video take the second."""
    return {"type_ranges": [range(experts)] + 2 * [range(experts, 2 * experts)]}


def phi(figure: Figures) -> Arguments:
    return {
        "top_k": 2,  # whatever the config says
        "score": "sparsemixer",
        "sparsemixer_epsilon": figure("router_jitter_noise"),
        "renormalize": False,
    }


def minimax_m2(_: Figures) -> Arguments:
    return {"score": "sigmoid"}


def longcat(figure: Figures) -> Arguments:
    return {"renormalize": False, "scale": figure("routed_scaling_factor")}
