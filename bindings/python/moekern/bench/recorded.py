"""Recorded inputs: times to compare with, and expert loads for the skewed cells."""

import csv
import json
import math
from pathlib import Path

from .results import CellKey

Baseline = dict[CellKey, dict[str, float]]
_LABELS = ("shape", "load", "tokens", "best_peer")


def read_baseline(path: Path) -> Baseline:
    """Reads a CSV with the columns shape, load and tokens, and numbers in the others.

    Those used are active_experts and, in µs, best, route, align and each peer's name.
    """
    with path.open(newline="") as file:
        try:
            return {
                (row["shape"], row["load"], int(row["tokens"])): {
                    name: float(text) for name, text in row.items() if text and name not in _LABELS
                }
                for row in csv.DictReader(file)
            }
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} must be a CSV of shape, load, tokens and numbers: {error!r}"
            ) from error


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
