"""Recorded times to compare with."""

import csv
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
