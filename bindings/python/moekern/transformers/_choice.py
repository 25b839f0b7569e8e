"""Choosing moekern for a model: it then runs, or says why not.

transformers accepts a registered name for any model, and offers no callback to look at the model.
So importing this wraps the three methods by which a choice is made or a model is completed.
"""

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._errors import Error, Status
from ._form import form_of, weights_of
from ._hook import IMPLEMENTATION
from ._layers import run_experts
from ._mxfp4 import PackedExperts


def install(model: Any) -> int:
    """Puts moekern in place of every MoE layer's experts, and returns how many layers that is.

    Raises `Error`, leaving the model as it was, unless moekern can run all that use transformers'
    experts interface. `model.set_experts_implementation` switches back.
    """
    if not hasattr(model, "set_experts_implementation"):
        raise Error(f"model has type {type(model).__name__}; it must be a transformers model")
    for module in filter(_has_interface, model.modules()):
        _try_experts(module)
    model.set_experts_implementation(IMPLEMENTATION)
    return list(_survey(model).values()).count(None)


def _try_experts(module: Any) -> None:
    form = form_of(module)
    assert form is not None
    with torch.no_grad():
        if any(_is_elsewhere(getattr(module, name, None)) for name in form.names):
            return
        tensors = weights_of(module, form)
        hidden = tensors[0].shape[1 if form.transposed else 2]
        x = tensors[0].new_zeros(
            1, hidden, dtype=torch.bfloat16 if form.encoding == "fp8" else None
        )
        ids = x.new_zeros(1, 1, dtype=torch.int64)
        run_experts(form, tensors, x, ids, ids.float(), None)


def _is_elsewhere(weight: Any) -> bool:
    """Offloaded and sharded weights are whole only during a call."""
    is_sharded = weight is None or weight.ndim < 2 or type(weight).__name__ == "DTensor"
    return is_sharded or weight.is_meta


def _has_interface(module: nn.Module) -> bool:
    return "is_concatenated" in vars(module)


def _survey(model: nn.Module) -> dict[str, str | None]:
    """For each module of routed experts, why it does not call moekern, or None if it does."""
    found: dict[str, str | None] = {}
    for path, parent in model.named_modules():
        for name, module in parent.named_children():
            kind = type(module).__name__
            place = f"{path}.{name} ({kind})".lstrip(".")
            if _has_interface(module):
                found[place] = _why_bypassed(parent, module)
            elif isinstance(module, PackedExperts):
                found[place] = None
            elif _is_other_experts(name, kind) and not any(map(_has_interface, module.modules())):
                found[place] = "does not use transformers' experts interface"
    return found


def _is_other_experts(name: str, kind: str) -> bool:
    return name == "experts" or (kind.endswith("Experts") and "Shared" not in kind)


def _why_bypassed(parent: nn.Module, module: Any) -> str | None:
    if module.config._experts_implementation != IMPLEMENTATION:
        return f"stays with experts_implementation {module.config._experts_implementation!r}"
    # A forward that takes the weights itself, as a kernel from the Hub does, wraps nothing.
    for forward in (module.forward, type(module).forward, vars(parent).get("forward")):
        if (code := getattr(forward, "__code__", None)) and "down_proj" in code.co_names:
            return f"is computed by {code.co_qualname} instead"
    return None


def _check_reached(model: nn.Module) -> None:
    """Experts that do call moekern speak for themselves, at each call."""
    found, owner = _survey(model), type(model).__name__
    if not found:
        raise Error(f"{owner} has no MoE layer for moekern to run", Status.UNSUPPORTED)
    left = [f"{place} {reason}" for place, reason in found.items() if reason]
    if len(left) == len(found):
        advice = "layer_from_block and load_layer may serve instead"
        message = f"{owner} has no MoE layer that moekern would run: {left[0]}; {advice}"
        raise Error(message, Status.UNSUPPORTED)
    if left:
        counts = f"{len(left)} of {owner}'s {len(found)} MoE layers"
        warnings.warn(f"moekern will not run {counts}: {left[0]}", stacklevel=3)


def _check_if_chosen(model: Any) -> None:
    chosen = any(each._experts_implementation == IMPLEMENTATION for each in _configs(model))
    if chosen and not _is_unfinished(model):
        _check_reached(model)


def _configs(model: nn.Module) -> list[Any]:
    configs = (vars(module).get("config") for module in model.modules())
    return [each for each in configs if hasattr(each, "_experts_implementation_internal")]


def _is_unfinished(model: nn.Module) -> bool:
    """Whether a larger model or a subclass is still being built around it.

    A vision tower inherits the choice, and only the stack shows that it is not the whole.
    """
    frame, own_builders = inspect.currentframe(), 0
    while frame := frame and frame.f_back:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if builder is model:
            own_builders += "post_init" in frame.f_code.co_names
        elif isinstance(builder, PreTrainedModel):
            return True
    return own_builders > 1


def _wrap_methods(kind: Any) -> None:
    post_init, switch = kind.post_init, kind.set_experts_implementation
    from_pretrained = kind.from_pretrained.__func__

    @functools.wraps(post_init)
    def checked_post_init(self: Any) -> None:
        _check_if_chosen(self)
        post_init(self)

    @functools.wraps(from_pretrained)
    def checked_from_pretrained(cls: Any, *arguments: Any, **options: Any) -> Any:
        result = from_pretrained(cls, *arguments, **options)
        _check_if_chosen(result[0] if isinstance(result, tuple) else result)  # after quantisers
        return result

    @functools.wraps(switch)
    def checked_switch(self: Any, experts_implementation: Any) -> None:
        wanted = experts_implementation
        if IMPLEMENTATION not in (wanted.values() if isinstance(wanted, dict) else [wanted]):
            switch(self, wanted)
            return
        before = [(config, config._experts_implementation) for config in _configs(self)]
        switch(self, wanted)
        try:
            _check_reached(self)
        except Error:
            for config, implementation in before:
                config._experts_implementation_internal = implementation
            raise

    kind.post_init, kind.set_experts_implementation = checked_post_init, checked_switch
    kind.from_pretrained = classmethod(checked_from_pretrained)


_wrap_methods(PreTrainedModel)
