"""The values that each kind of scale may have. Each function gives what the layer takes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._errors import Error

_FLOAT = torch.finfo(torch.float32)
_LARGEST_FOUR_BIT = 2.0**34 - 2.0**10  # the float32 below 2^34, which the library counts as NaN


def multiplying(name: str, stored: Tensor) -> Tensor:
    return _within(name, stored, 0, _FLOAT.max, "finite and not negative")


def dividing(name: str, stored: Tensor) -> Tensor:
    return 1 / _within(name, stored, _FLOAT.tiny, _FLOAT.max, "finite and positive")


def common(stored: Iterable[Tensor]) -> Tensor | None:
    """A bank's static scale. No one scale suits experts whose own differ, so theirs are dynamic."""
    values = {value for each in stored for value in each.flatten().tolist()}
    if len(values) != 1 or not _is_calibrated(value := values.pop()):
        return None
    return torch.tensor([value], dtype=torch.float32)


def _is_calibrated(scale: float) -> bool:
    """Of a static input scale. Quantisers leave 1, 0 or NaN where no token reached an expert."""
    return _FLOAT.tiny <= scale <= _FLOAT.max and scale != 1


def four_bit(name: str, stored: Tensor) -> Tensor:
    _within(name, stored, -_LARGEST_FOUR_BIT, _LARGEST_FOUR_BIT, "below 2^34 in magnitude")
    return stored


def finite(name: str, stored: Tensor) -> Tensor:
    _within(name, stored, -_FLOAT.max, _FLOAT.max, "finite")
    return stored


def widened(stored: Tensor) -> Tensor:
    """As float32, which holds every dtype of scales exactly."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def _within(name: str, stored: Tensor, lowest: float, highest: float, rule: str) -> Tensor:
    scales = widened(stored)
    if not (scales.min() >= lowest and scales.max() <= highest):
        bad = scales[~((scales >= lowest) & (scales <= highest))]
        raise Error(f"{name} holds {bad[0].item()}; a scale must be {rule}")
    return scales
