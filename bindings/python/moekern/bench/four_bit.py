"""Random four-bit weights: what they stand for, and how checkpoints store them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._formats import Format

# Root mean squares of uniform codes' values.
_FP4_RMS = 2.93
_INT4_RMS = 4.7
_FP4_AS_E4M3 = 2.0**-6  # how much smaller e2m1's bits read in the middle of an e4m3
_NVFP4_SCALE = 200.0  # quantisers use the top of e4m3's range


@dataclass(frozen=True)
class FourBit:
    """A weight is value * scale. `stored` has the same weights as arguments of moekern.pack."""

    values: Tensor  # a byte each, [E, N, K]
    scales: Tensor  # f32 [E, N, G]
    stored: dict[str, Any]


def power_of_two_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest powers of two, as f32 and as e8m0."""
    exponents = scales.log2().round_().int() + 127
    return (exponents << 23).view(torch.float32), exponents.byte().view(torch.float8_e8m0fnu)


def make_four_bit(form: Format, size: tuple[int, int, int], random: torch.Generator) -> FourBit:
    """Uniform codes, with scales that differ widely and keep the variance of the input."""
    experts, rows, columns = size
    codes = torch.randint(16, size, dtype=torch.uint8, device=random.device, generator=random)
    factors = torch.empty(experts, *form.scale_counts(rows, columns), device=random.device)
    factors.uniform_(0.5, 1.5, generator=random)
    make = _floats if form.encoding in ("mxfp4", "nvfp4") else _integers
    return make(form, codes, factors * columns**-0.5, random)


def _floats(form: Format, codes: Tensor, deviations: Tensor, random: torch.Generator) -> FourBit:
    stored: dict[str, Any] = {"encoding": form.encoding, "values": _bytes(codes)}
    scales = deviations / _FP4_RMS
    if form.encoding == "mxfp4":
        scales, stored["scales"] = power_of_two_scales(scales)
    else:
        overall = scales.new_empty(len(scales), 1, 1).uniform_(0.8, 1.2, generator=random)
        overall *= scales.mean() / _NVFP4_SCALE
        stored["scales"] = (scales / overall).to(torch.float8_e4m3fn)
        stored["global_scales"] = overall.flatten()
        scales = stored["scales"].float() * overall
    values = ((codes & 7) << 2 | (codes & 8) << 4).view(torch.float8_e4m3fn)
    return FourBit(values, scales / _FP4_AS_E4M3, stored)


def _integers(form: Format, codes: Tensor, deviations: Tensor, random: torch.Generator) -> FourBit:
    group = form.block[1]
    scales = (deviations / _INT4_RMS).to(getattr(torch, form.scales))
    stored: dict[str, Any] = {"encoding": form.encoding, "group_size": group}
    if not form.zero_points:
        stored.update(values=_words(codes), scales=scales)
        return FourBit(codes.view(torch.int8) - 8, scales.float(), stored)
    zeros = codes.new_empty(scales.shape).random_(6, 10, generator=random)
    stored["scales"] = scales.mT.contiguous()
    if form.encoding == "gptq":
        stored.update(values=_words(codes).mT.contiguous(), zero_points=_words(zeros.mT - 1))
    else:
        stored.update(values=_awq_words(codes.mT), zero_points=_awq_words(zeros.mT))
    values = codes - zeros.repeat_interleave(group, 2)[:, :, : codes.shape[2]]
    return FourBit(values.view(torch.int8), scales.float(), stored)


def _bytes(codes: Tensor) -> Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def _words(codes: Tensor) -> Tensor:
    return _bytes(codes).flatten().view(torch.int32).view(*codes.shape[:2], -1)


def _awq_words(codes: Tensor) -> Tensor:
    return _words(torch.unflatten(codes, 2, (-1, 4, 2)).mT.flatten(2))
