"""Runs the routed experts of a Hugging Face transformers model on moekern.

Routers and shared experts stay with the model, as transformers' experts interface has it.
"""

import gc
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._compiled import outside_graph
from .._errors import Error, Status
from .._layer import Layer
from .._workspace import apart_from_torch
from ._banks import experts_bank

_IMPLEMENTATION = "moekern"

# Each experts module's layer, with the fingerprint of the weights it was made from.
_layers: weakref.WeakKeyDictionary[object, tuple[object, Layer]] = weakref.WeakKeyDictionary()
_modules: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()  # by fingerprint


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
    previous = model.get_experts_implementation()
    model.set_experts_implementation(_IMPLEMENTATION)
    if any(module.config._experts_implementation != _IMPLEMENTATION for module in modules):
        model.set_experts_implementation(previous)
        raise Error(f"{type(model).__name__} does not let its experts be replaced")
    return len(modules)


def _run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, ids = hidden_states.contiguous(), top_k_index.contiguous()
    weights = top_k_weights.float().contiguous()
    if torch.compiler.is_dynamo_compiling():
        if module.is_transposed and not module.down_proj.mT.is_contiguous():
            return _run_and_repack(module, x, ids, weights)  # type: ignore[no-any-return]
        return _experts_op(x, ids, weights, _weights(module))  # type: ignore[no-any-return]
    output = _layer_of(module)(x, ids=ids, weights=weights)
    sources = (hidden_states, top_k_weights, *_weights(module))
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        # Otherwise a backward pass would skip the experts and give wrong gradients.
        output.requires_grad_().register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
        return output.clone()
    return output


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _run_experts)
_run_and_repack = outside_graph(
    _run_experts, "transposed experts must be repacked: call moekern.transformers.install first"
)


@torch.library.custom_op("moekern::experts", mutates_args=[])
def _experts_op(x: Tensor, ids: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
    """The parameters say which module this is, so one graph serves all layers of a model."""
    layer = _layer_of(_module_with(parameters))
    with apart_from_torch(layer.context):
        output = layer(x, ids=ids, weights=weights)
    # torch replays a graph for any model whose weights come to lie at the same addresses.
    layer.context._captured |= layer._captured
    return output


@torch.library.custom_op("moekern::refuse_gradient", mutates_args=[])
def _gradient_op(gradient: Tensor) -> Tensor:
    """Backward passes are traced with the forward one, and must fail only if they are run."""
    _refuse_gradient(gradient)


def _remember_inputs(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, _, weights, parameters = inputs
    ctx.sources = [(source.shape, source.dtype) for source in (x, weights, *parameters)]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    refusal = _gradient_op(gradient)
    x, weights, *parameters = (refusal.to(dtype).expand(shape) for shape, dtype in ctx.sources)
    return x, None, weights, parameters


_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
_experts_op.register_autograd(_backward, setup_context=_remember_inputs)
_gradient_op.register_fake(lambda gradient: gradient.new_empty(()))


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise Error("moekern is for inference; it computes no gradients", Status.UNSUPPORTED)


def _layer_of(module: Any) -> Layer:
    if module in _layers:
        fingerprint, layer = _layers[module]
        if fingerprint == _fingerprint(_weights(module)):
            return layer
    layer = Layer(experts_bank(module))
    fingerprint = _fingerprint(_weights(module))
    _layers[module], _modules[fingerprint] = (fingerprint, layer), module
    return layer


def _module_with(parameters: list[Tensor]) -> Any:
    wanted = _fingerprint(parameters)
    module = _modules.get(wanted)
    if module is None or _fingerprint(_weights(module)) != wanted:
        # A model that is compiled before its first call has never been shown to us.
        _modules.pop(wanted, None)
        for each in gc.get_objects():
            if issubclass(type(each), torch.nn.Module) and "is_concatenated" in vars(each):
                _modules[_fingerprint(_weights(each))] = each
        if (module := _modules.get(wanted)) is None:
            raise Error("no model has these experts; call moekern.transformers.install on theirs")
    return module


def _fingerprint(weights: list[Tensor]) -> object:
    """Changes when the model is moved, cast or given other weights."""
    return tuple([(w.data_ptr(), w.dtype, w.shape) for w in weights])


def _weights(module: Any) -> list[Tensor]:
    return [weight for weight in module._parameters.values() if weight is not None]
