"""Runs vLLM's MoE layers on moekern, if VLLM_USE_MOEKERN=1. vLLM finds it by an entry point."""

import os

from .._errors import Error

__all__ = ["register"]

_SWITCH = "VLLM_USE_MOEKERN"


def _is_chosen() -> bool:
    value = os.environ.get(_SWITCH) or "0"
    if value not in ("0", "1"):
        raise Error(f"{_SWITCH} is {value!r}; it must be 0 or 1")
    return value == "1"


def register() -> None:
    """vLLM calls this in each of its processes. Unless chosen, it imports and changes nothing."""
    if _is_chosen():
        from vllm import envs

        from . import _choice

        # vLLM hashes the variables that it knows into the key of its compiled models.
        envs.environment_variables[_SWITCH] = _is_chosen
        _choice.install()
