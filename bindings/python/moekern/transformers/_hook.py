"""Runs the routed experts of a Hugging Face transformers model on moekern.

Routers and shared experts stay with the model, as transformers' experts interface has it.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._compiled import outside_graph
from .._errors import Error, Status
from .._workspace import temporary_scratch
from ._banks import Form
from ._form import form_of, weights_of
from ._layers import run_experts
from ._refusals import TracedRefusal, checked_tensor, unsupported

IMPLEMENTATION = "moekern"
_NO_GRADIENTS = "moekern is for inference; it computes no gradients"


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    given = hidden_states, top_k_index, top_k_weights
    if torch.compiler.is_dynamo_compiling():
        try:
            if (form := form_of(module, traced=True)) is not None:
                return _forward(module, form, *given, as_operator=True)
        except TracedRefusal as refusal:
            return _refusal_op(hidden_states, refusal.args[0])
    return _untraced(module, *given)


def _eager_forward(module: Any, *given: Tensor) -> Tensor:
    form = form_of(module)
    assert form is not None
    is_recorded = bool(torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())
    return _forward(module, form, *given, as_operator=is_recorded)


# Where the compiler gives up on a frame, it would still enter those that the frame calls.
_untraced = outside_graph(_eager_forward, "moekern can read these experts only when they are run")


def _forward(module: Any, form: Form, *given: Tensor, as_operator: bool) -> Tensor:
    tensors = weights_of(module, form)
    x, ids = _input("hidden_states", given[0]), _input("top_k_index", given[1])
    weights = _input("top_k_weights", given[2]).float()
    if (dtype := _autocast_dtype(tensors[0])) is not None:
        x = x.to(dtype)
    elif x.dtype != tensors[0].dtype:
        rule = f"outside autocast they must be in {x.dtype}, as hidden_states is"
        raise unsupported(type(module).__name__, f"weights in {tensors[0].dtype}", rule)
    arguments = form, tensors, x, ids, weights, dtype
    output: Tensor
    if as_operator:
        output = _experts_op(x, ids, weights, tensors, dtype, *form)
    elif _is_differentiated(x, weights, *tensors):
        output = _WithoutGradients.apply(arguments, x, weights, *tensors)  # type: ignore[no-untyped-call]
    else:
        output = run_experts(*arguments)
    return output if dtype is None else output.to(given[0].dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)  # to say why they cannot run


def _input(name: str, tensor: Any) -> Tensor:
    if type(tensor) is not Tensor or tensor.is_meta:
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.wait()
        checked_tensor("the experts' call", name, tensor)
    return tensor.contiguous()  # type: ignore[no-any-return]


def _autocast_dtype(weight: Tensor) -> torch.dtype | None:
    device = "cuda" if weight.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return None
    if device == "cpu" and weight.dtype == torch.float32:
        return torch.float32  # closer than torch's result, and needs no copy
    return torch.get_autocast_dtype(device)


def _is_differentiated(*sources: Tensor) -> bool:
    if forward_ad._current_level >= 0:  # dual tensors need not require a gradient
        return True
    return torch.is_grad_enabled() and any(source.requires_grad for source in sources)


class _WithoutGradients(torch.autograd.Function):
    """Links the output to its sources, so that no gradient can pass the experts by unnoticed."""

    @staticmethod
    def forward(ctx: Any, arguments: Any, *sources: Tensor) -> Tensor:
        return run_experts(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Error(_NO_GRADIENTS, Status.UNSUPPORTED)

    jvp = backward


@torch.library.custom_op("moekern::experts", mutates_args=[])
def _experts_op(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    tensors: list[Tensor],
    dtype: torch.dtype | None,
    layout: str,
    transposed: bool,
    biased: bool,
    function: str,
    limit: float | None,
    alpha: float,
    up_offset: float,
) -> Tensor:
    """It names no module or layer, so one graph serves all layers of a model."""
    form = Form._make((layout, transposed, biased, function, limit, alpha, up_offset))
    with temporary_scratch():
        return run_experts(form, tensors, x, ids, weights, dtype)


@torch.library.custom_op("moekern::refuse", mutates_args=[])
def _refusal_op(x: Tensor, message: str) -> Tensor:
    """Fails when the graph is run, and not when it is traced."""
    raise Error(message, Status.UNSUPPORTED)


def _remember_inputs(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, _, weights, tensors, *_ = inputs
    ctx.sources = [(source.shape, source.dtype) for source in (x, weights, *tensors)]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    refusal = _refusal_op(gradient, _NO_GRADIENTS).sum()
    x, weights, *tensors = (refusal.to(dtype).expand(shape) for shape, dtype in ctx.sources)
    return x, None, weights, tensors, None, *[None] * len(Form._fields)


_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
_experts_op.register_autograd(_backward, setup_context=_remember_inputs)
_refusal_op.register_fake(lambda x, _: x.new_empty(x.shape))
_refusal_op.register_autograd(lambda _, gradient: (gradient, None))
