"""Runs the routed experts of a Hugging Face transformers model on moekern.

Routers and shared experts stay with the model, as transformers' experts interface has it.
"""

import weakref
from typing import Any, NoReturn

import torch
from transformers.activations import SiLUActivation
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from ._errors import Error, Status
from ._layer import Layer

__all__ = ["install"]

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
    sources = (hidden_states, top_k_weights, module.gate_up_proj, module.down_proj)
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
    if features := _unsupported_features(module):
        raise Error(
            f"{type(module).__name__} has {', '.join(features)}; this release runs only SwiGLU "
            "experts without biases, from gate_up_proj [E, 2I, H] and down_proj [E, H, I] "
            "in bfloat16 or, on the CPU, float32",
            Status.UNSUPPORTED,
        )
    layer = Layer(module.gate_up_proj, module.down_proj)
    _layers[module] = (_fingerprint(module), layer)
    return layer


def _fingerprint(module: Any) -> object:
    """Changes when the model is moved, cast or given other weights."""
    return [(w.data_ptr(), w.dtype, w.shape) for w in (module.gate_up_proj, module.down_proj)]


def _unsupported_features(module: Any) -> list[str]:
    activation = getattr(module, "act_fn", None)
    is_silu = (
        activation is None  # then the gate is overridden
        or activation is torch.nn.functional.silu
        or isinstance(activation, SiLUActivation | torch.nn.SiLU)
    )
    activation_name = getattr(activation, "__name__", type(activation).__name__)
    dtype = getattr(getattr(module, "down_proj", None), "dtype", None)
    present = {
        "biases": module.has_bias,
        "no gate matrix": not module.has_gate,
        "transposed weights": module.is_transposed,
        "interleaved gate and up rows": not module.is_concatenated,
        "its own gate function": getattr(module._apply_gate, "__func__", None)
        is not _default_apply_gate,
        f"the activation {activation_name}": not is_silu,
        f"weights in {dtype}": dtype not in (torch.bfloat16, torch.float32),
    }
    return [feature for feature, found in present.items() if found]
