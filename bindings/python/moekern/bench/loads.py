"""Recorded expert loads, for the skewed cells."""

import json
import math
from pathlib import Path


def read_loads(argument: str) -> list[float]:
    """Reads FILE, a JSON list of routes per expert, or FILE:KEY, an object of such lists."""
    path, _, key = argument.partition(":")
    loads = json.loads(Path(path).read_text())
    if isinstance(loads, dict):
        if key not in loads:
            raise ValueError(f"the key {key!r} of {path}:KEY must be one of {', '.join(loads)}")
        loads = loads[key]
    numbers = isinstance(loads, list) and all(isinstance(load, int | float) for load in loads)
    if not numbers or not any(loads) or not all(0 <= load < math.inf for load in loads):
        raise ValueError(f"{argument} must be a list of finite loads, none negative, not all zero")
    return [float(load) for load in loads]
