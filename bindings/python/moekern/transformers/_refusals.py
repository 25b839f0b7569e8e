"""Refusals that name the module, and the checks that the hook and blocks share."""

import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import Error, Status

UNUSED = "moekern would leave it out"
DENSE = frozenset([nn.Parameter, nn.Buffer, Tensor])


class TracedRefusal(Exception):
    """torch.compile cannot make an Error, so this carries the message until the graph is run."""


def unsupported(owner: str, feature: str, rule: str) -> Exception:
    message = f"{owner} has {feature}; {rule}"
    if torch.compiler.is_dynamo_compiling():
        return TracedRefusal(message)
    return Error(message, Status.UNSUPPORTED)


def checked_tensor(owner: str, name: str, tensor: Any) -> Tensor:
    """A subclass, as of a quantiser or a DTensor, is not what lies at its address."""
    if type(tensor) not in DENSE:
        found = "no " + name if tensor is None else f"{name} of type {type(tensor).__name__}"
        raise unsupported(owner, found, "it must be a plain tensor")
    if tensor.is_meta:
        raise unsupported(owner, f"{name} on the meta device", "it must be loaded")
    plain: Tensor = tensor
    return plain


def check_own_forward(owner: str, module: Any) -> None:
    """For a module that moekern stands in for, and so never calls."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for hook in hooks.values():
            # transformers leaves these behind once it has been asked for router logits.
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                raise unsupported(owner, "a forward hook", UNUSED)
    if is_method(module.forward, type(module).forward):
        return
    forward = module._old_forward if _is_only_placed(module) else module.forward
    if not (is_method(forward, type(module).forward) or _is_hub_kernel(module, forward)):
        raise unsupported(owner, "a replaced or offloading forward", UNUSED)


def is_method(bound: Any, function: Any) -> bool:
    """torch.compile guards on this, as it does not on what a module's `__dict__` lacks."""
    return isinstance(bound, MethodType) and bound.__func__ is function


def _is_only_placed(module: Any) -> bool:
    """Whether accelerate wraps its forward, and only to bring the inputs to its device."""
    hook = getattr(module, "_hf_hook", None)
    if type(hook).__name__ != "AlignDevicesHook" or getattr(hook, "offload", True):
        return False
    return isinstance(module.forward, functools.partial) and hasattr(module.forward, "__wrapped__")


def _is_hub_kernel(module: Any, forward: Any) -> bool:
    """from_pretrained puts such kernels in activations and routers, to compute the same."""
    is_bound = isinstance(forward, MethodType)
    return is_bound and hasattr(module, "_kernel_repo") and forward.__func__.__name__ == "forward"
