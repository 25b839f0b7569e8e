"""Imports single modules of the makers' packages, which are installed without dependencies."""

import importlib
import importlib.util
import re
import sys
import warnings
from unittest.mock import MagicMock

import pytest

# These packages' __init__ would import all of their models, kernels and dependencies.
HOLLOW = {
    "auto_gptq": ["auto_gptq"],
    "awq": ["awq", "awq.modules.linear"],
    "gptqmodel": ["gptqmodel", "gptqmodel.models"],
    "modelopt": ["modelopt.torch", "modelopt.torch.export"],
}
# They are imported for logging, patterns and calibrating, and never touch a weight here.
UNUSED = {
    "gptqmodel": ["pcre", "logbar", "device_smi"],
    "modelopt": ["omegaconf", "pulp", "scipy", "scipy.stats"],
}
SHARED = ["accelerate", "loguru", "psutil", "pydantic", "threadpoolctl"]
NEEDS_SHARED = ("awq", "compressed_tensors", "gptqmodel", "modelopt")


def module(name):
    """Skips the test if the package is absent. One that is there must import."""
    package = name.partition(".")[0]
    for needed in (package, *(SHARED if package in NEEDS_SHARED else ())):
        if not importlib.util.find_spec(needed):
            pytest.skip(f"{needed} is not installed")
    for unused in UNUSED.get(package, ()):
        if unused not in sys.modules:
            sys.modules[unused] = MagicMock(__spec__=importlib.util.spec_from_loader(unused, None))
    for hollow in HOLLOW.get(package, ()):
        if hollow not in sys.modules:
            sys.modules[hollow] = importlib.util.module_from_spec(importlib.util.find_spec(hollow))
    if package == "gptqmodel":
        sys.modules[package].DEBUG_ON = False
        sys.modules["pcre"].compile = lambda pattern, *_, **__: re.compile(pattern)
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(name)
