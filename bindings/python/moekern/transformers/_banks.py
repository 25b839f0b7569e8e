"""transformers' experts modules and MLPs as banks, on the modules' own weights."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._activation import Activation, Function
from .._bank import Bank, Layout
from .._errors import Error, Status
from .._weights import repack

_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def unsupported(module: Any, feature: str, rule: str) -> Error:
    return Error(f"{type(module).__name__} has {feature}; {rule}", Status.UNSUPPORTED)


def experts_bank(module: Any, transposed: bool = False) -> Bank:
    """A module with `gate_up_proj`, or ungated `up_proj`, and `down_proj`, for all its experts."""
    layout: Layout = "gate_first" if getattr(module, "is_concatenated", True) else "interleaved"
    if not getattr(module, "has_gate", True):
        layout = "ungated"
    names = ("up_proj" if layout == "ungated" else "gate_up_proj", "down_proj")
    first, down = (_checked_weight(module, getattr(module, name, None)) for name in names)
    if layout != "ungated" and hasattr(module, "_apply_gate"):
        activation = _identify(module, lambda *pair: module._apply_gate(_fuse(layout, *pair)))
    else:
        activation = _identify_function(module, module.act_fn)
    if getattr(module, "is_transposed", transposed):
        first, down = _untransposed(first), _untransposed(down)
    has_bias = getattr(module, "has_bias", False)
    first_bias, down_bias = (getattr(module, f"{n}_bias") if has_bias else None for n in names)
    return Bank(
        first[: len(down)],  # LongCat has unused rows for its identity experts
        down,
        layout=layout,
        activation=activation,
        gate_up_bias=first_bias,
        down_bias=down_bias,
    )


def mlp_bank(mlp: Any, function: Any, *first: Any, down: Any, limit: float | None = None) -> Bank:
    """One expert from Linear modules. `first` is gate and up, both fused, or up alone."""
    for linear in (*first, down):
        if type(linear) is not torch.nn.Linear:  # an adapter's or quantiser's weight is not all
            raise unsupported(mlp, f"a {type(linear).__name__}", "it must be a torch.nn.Linear")
        _checked_weight(mlp, linear.weight)
    weights, biases = tuple(each.weight for each in first), tuple(each.bias for each in first)
    separate = len(first) == 2
    ungated = not separate and first[0].out_features == down.in_features
    return Bank(
        weights if separate else weights[0],
        down.weight,
        layout="ungated" if ungated else "gate_first",
        activation=dataclasses.replace(_identify_function(mlp, function), limit=limit),
        gate_up_bias=biases if separate else biases[0],
        down_bias=down.bias,
    )


def _checked_weight(module: Any, weight: Any) -> Tensor:
    if not isinstance(weight, Tensor):
        raise unsupported(module, "no weights under the usual names", "it may be quantised")
    if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        rule = "they must be in bfloat16, float16 or, on the CPU, float32"
        raise unsupported(module, f"weights in {weight.dtype}", rule)
    return weight


def _untransposed(parameter: Tensor) -> Tensor:
    """The parameter keeps its shape and values, and becomes a view of the repacked weights: so
    they are held once, and later writes to it take effect."""
    if not parameter.mT.is_contiguous():
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = repack(parameter.detach()).mT
    return parameter.detach().mT


def _fuse(layout: Layout, gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], -1 if layout == "interleaved" else -2).flatten(-2)


def _identify_function(module: Any, function: Callable[[Tensor], Tensor]) -> Activation:
    return _identify(module, lambda gate, up: function(gate) * up)


def _identify(module: Any, theirs: Callable[[Tensor, Tensor], Tensor]) -> Activation:
    """The activation that gives what `theirs` gives. Modules state theirs only as code."""
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")
    rule = f"moekern has {', '.join(_FUNCTIONS)}, with clamps and in gpt-oss's form"
    try:
        expected = theirs(gate.clone(), up.clone())
    except RuntimeError as reason:  # it has parameters, or is tied to the layer's shape
        raise unsupported(module, "an activation that is not a plain function", rule) from reason
    limits = (None, *_figures(module, "limit", "swiglu_limit"))
    alphas = (1.0, *_figures(module, "alpha", "swiglu_alpha"))
    for limit, offset, alpha, function in itertools.product(limits, (0, 1), alphas, _FUNCTIONS):
        if alpha != 1 and function != "silu":
            continue
        bound = limit or torch.inf
        gated = _FUNCTIONS[function](gate.clamp(max=bound) * alpha) / alpha
        ours = gated * (up.clamp(-bound, bound) + offset)
        if ours.shape == expected.shape and torch.allclose(ours, expected.double(), 1e-6, 1e-6):
            return Activation(function, limit=limit, alpha=alpha, up_offset=offset)
    raise unsupported(module, "an activation or gate function that moekern lacks", rule)


def _figures(module: Any, *names: str) -> list[float]:
    found = (getattr(module, name, None) for name in names)
    return [value for value in found if isinstance(value, int | float) and value > 0]
