"""Runs SGLang's MoE layers on moekern, if SGLANG_USE_MOEKERN=1. It is found by an entry point."""

from .._switch import is_on

__all__ = ["register"]


def register() -> None:
    """SGLang calls this in each of its processes. Unless chosen, it imports and changes nothing."""
    if is_on("SGLANG_USE_MOEKERN"):
        from . import _runner

        _runner.install()
