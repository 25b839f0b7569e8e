"""moekern in place of SGLang's Triton kernels, whose weights it reads where they lie."""

import functools
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._errors import Error
from .._layer import BorrowingLayer, Layer
from ._weights import bank_of

TESTED_VERSION = "1.0"
_NEW_RUNNER = "sglang.srt.layers.moe.moe_runner.runner.MoeRunner.__init__"

_logger = logging.getLogger("sglang.moekern")


def install() -> None:
    HookRegistry.register(_NEW_RUNNER, _take_over, HookType.AFTER)
    if not (found := version("sglang")).startswith(TESTED_VERSION + "."):
        message = f"moekern's plugin is tested with SGLang {TESTED_VERSION}, and this is {found}"
        _log_once(logging.WARNING, message)


@functools.cache
def _log_once(level: int, message: str) -> None:
    _logger.log(level, message)


def _leave(reason: object) -> None:
    _log_once(logging.WARNING, f"moekern leaves MoE layers to SGLang: {reason}")


def _take_over(result: None, runner: Any, *arguments: Any, **options: Any) -> None:
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend

    if not runner.runner_backend.is_triton():
        _leave(f"their runner is {runner.runner_backend.value}; it must be triton")
    elif not get_moe_a2a_backend().is_none():
        _leave(f"their all-to-all back end is {get_moe_a2a_backend().value}; it must be none")
    elif runner.fused_func is None:
        _leave("they run in steps, as LoRA needs")
    else:
        runner.fused_func = _Experts(runner.fused_func)


class _Experts:
    """One runner's function from dispatched tokens to their results."""

    def __init__(self, triton: Callable[..., Any]) -> None:
        self._triton = triton
        self._made_for: list[object] = []
        self._layer: Layer | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, tokens: Any, info: Any, config: Any) -> Any:
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

        x, x_scale = tokens.hidden_states, None
        if (layer := self._layer_for(info, config, x.dtype)) is None:
            return self._triton(tokens, info, config)
        out = x if config.inplace else torch.empty_like(x)
        if tokens.hidden_states_pre_quant is not None:  # then x may be only a placeholder
            values, scales = tokens.hidden_states_pre_quant
            x, x_scale = values[: len(x)], scales[: len(x)].contiguous()
        weights, ids = tokens.topk_output[:2]
        factor = 1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor
        if factor != 1 and not config.apply_router_weight_on_input:
            weights, factor = weights.float() * factor, 1.0
        layer(x, ids=ids, weights=weights.float(), x_scale=x_scale, out=out)
        return StandardCombineInput(hidden_states=out if factor == 1 else out.mul_(factor))

    def _layer_for(self, info: Any, config: Any, dtype: torch.dtype) -> Layer | None:
        """It is made again if a weight has moved, or a model has changed a setting."""
        values = *vars(info).values(), *vars(config).values()
        key = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
        if key != self._made_for:
            self._made_for, self._layer = key, None
            try:
                self._layer = _new_layer(info, config, dtype)
                _log_once(logging.INFO, f"moekern runs the experts of {info.w2_weight.dtype}")
            except Error as error:
                _leave(error)
        return self._layer


def _new_layer(info: Any, config: Any, dtype: torch.dtype) -> Layer:
    if config.no_combine:
        raise Error("their model sums the experts' outputs itself")
    if dtype == torch.float32 and info.use_fp8_w8a8:
        raise Error("activations are float32; with quantised weights they must have 16 bits")
    on_input = config.apply_router_weight_on_input
    return BorrowingLayer(bank_of(config, info), weighting="input" if on_input else "output")
