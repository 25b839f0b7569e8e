"""Finds files of an installed or unpacked vLLM, which is itself never imported."""

from importlib.machinery import PathFinder
from pathlib import Path


def vllm_folder() -> Path:
    spec = PathFinder.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'vllm'")
    return Path(next(iter(spec.submodule_search_locations)))
