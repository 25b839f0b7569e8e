"""Runs vLLM's MoE layers on moekern, if VLLM_USE_MOEKERN=1. vLLM finds it by an entry point."""

from .._switch import is_on

__all__ = ["register"]

_SWITCH = "VLLM_USE_MOEKERN"


def register() -> None:
    """vLLM calls this in each of its processes. Unless chosen, it imports and changes nothing."""
    if is_on(_SWITCH):
        from vllm import envs

        from . import _choice

        # vLLM hashes the variables that it knows into the key of its compiled models.
        envs.environment_variables[_SWITCH] = lambda: True
        _choice.install()
