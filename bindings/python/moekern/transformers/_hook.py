"""Runs the routed experts of a Hugging Face transformers model on moekern.

Routers and shared experts stay with the model, as transformers' experts interface has it.
"""

import weakref
from typing import Any, NoReturn

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._errors import Error, Status
from .._layer import Layer
from ._banks import experts_bank

_IMPLEMENTATION = "moekern"

# Each experts module's layer, with the fingerprint of the weights it was made from.
_layers: weakref.WeakKeyDictionary[object, tuple[object, Layer]] = weakref.WeakKeyDictionary()


def install(model: Any) -> int:
    """Puts moekern in place of every MoE layer's experts, and returns how many layers that is.

    Raises `Error`, leaving the model as it was, unless moekern can run them all.
    `model.set_experts_implementation` switches back.
    """
    modules = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    if not modules:
        raise Error(
            f"{type(model).__name__} has no MoE layer, or none that uses transformers' "
            "experts interface",
            Status.UNSUPPORTED,
        )
    for module in modules:
        _layer_of(module)
    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _run_experts)
    previous = model.get_experts_implementation()
    model.set_experts_implementation(_IMPLEMENTATION)
    if any(module.config._experts_implementation != _IMPLEMENTATION for module in modules):
        model.set_experts_implementation(previous)
        raise Error(f"{type(model).__name__} does not let its experts be replaced")
    return len(modules)


def _run_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    output = _layer_of(module)(
        hidden_states.contiguous(),
        ids=top_k_index.contiguous(),
        weights=top_k_weights.float().contiguous(),
    )
    sources = (hidden_states, top_k_weights, *_weights(module))
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        # Otherwise a backward pass would skip the experts and give wrong gradients.
        output.requires_grad_().register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
        return output.clone()
    return output


def _refuse_gradient(_: torch.Tensor) -> NoReturn:
    raise Error("moekern is for inference; it computes no gradients", Status.UNSUPPORTED)


def _layer_of(module: Any) -> Layer:
    if module in _layers:
        fingerprint, layer = _layers[module]
        if fingerprint == _fingerprint(module):
            return layer
    layer = Layer(experts_bank(module))
    _layers[module] = (_fingerprint(module), layer)
    return layer


def _fingerprint(module: Any) -> object:
    """Changes when the model is moved, cast or given other weights."""
    return [(w.data_ptr(), w.dtype, w.shape) for w in _weights(module)]


def _weights(module: Any) -> list[torch.Tensor]:
    return [weight for weight in module._parameters.values() if weight is not None]
