"""The values that each kind of scale may have. Each function gives what the layer takes."""

import torch
from torch import Tensor

from .._errors import Error

_FLOAT = torch.finfo(torch.float32)
_LARGEST_MX = 2.0**33


def multiplying(name: str, stored: Tensor) -> Tensor:
    return _within(name, stored, 0, _FLOAT.max, "finite and not negative")


def positive(name: str, stored: Tensor) -> Tensor:
    return _within(name, stored, _FLOAT.tiny, _FLOAT.max, "finite and positive")


def dividing(name: str, stored: Tensor) -> Tensor:
    return 1 / positive(name, stored)


def signed(name: str, stored: Tensor) -> Tensor:
    _within(name, stored, _FLOAT.min, _FLOAT.max, "finite")
    return stored


def exponents(name: str, stored: Tensor) -> Tensor:
    _within(name, stored, 0, _LARGEST_MX, "at most 2^33")
    return stored


def _within(name: str, stored: Tensor, lowest: float, highest: float, rule: str) -> Tensor:
    """As float32, which holds every dtype of scales exactly."""
    scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
    if not (scales.min() >= lowest and scales.max() <= highest):
        bad = scales[~((scales >= lowest) & (scales <= highest))]
        raise Error(f"{name} holds {bad[0].item()}; a scale must be {rule}")
    return scales
