"""How one weight matrix is stored. Nothing else in this package knows about formats."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._errors import Error, Status
from .._weights import scale_count
from ._config import section
from ._tensors import PLAIN_DTYPES, Tensors

_BLOCK = 128
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "scale_inv")  # all multiply
_INPUT_SCALE_NAMES = ("input_scale", "activation_scale")
_SCALE_DTYPES = (*PLAIN_DTYPES, torch.float16, torch.float8_e8m0fnu)  # float32 holds them exactly
_PACKED_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)

# By the end of a tensor's name; the first that is found decides.
_FOUR_BIT_FORMATS = {
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "proj_blocks": "MXFP4",
    "weight_packed": "compressed-tensors' packed int4 or MXFP4",
    "qweight": "GPTQ or AWQ integers",
    "absmax": "bitsandbytes' four-bit",
}


def _not_run(name: str, form: str) -> Error:
    return Error(f"{name} is in a format that moekern does not run: {form}", Status.UNSUPPORTED)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Views of a file. Those of a fused tensor have a leading dimension of experts."""

    name: str
    values: Tensor  # [N, K]
    scales: Tensor | None  # [ceil(N/128), ceil(K/128)], or [1, 1]
    bias: Tensor | None  # [N]

    @property
    def form(self) -> str:
        """Matrices of one shape can share a bank if this is equal."""
        parts = {"values": self.values, "a bias": self.bias}
        dtypes = [f"{what} in {part.dtype}" for what, part in parts.items() if part is not None]
        scales = [] if self.scales is None else [f"scales of shape {list(self.scales.shape)}"]
        return ", ".join(dtypes + scales).replace("torch.", "")

    def expert(self, index: int) -> "Matrix":
        scales, bias = (None if part is None else part[index] for part in (self.scales, self.bias))
        return Matrix(self.name, self.values[index], scales, bias)

    def rows(self, rows: range, cutter: str) -> "Matrix":
        """`cutter` says, for a refusal, what asks for this cut."""
        cut = slice(rows.start, rows.stop, rows.step)
        bias = None if self.bias is None else self.bias[cut]
        return Matrix(self.name, self.values[cut], self._scales_of(rows, 0, cutter), bias)

    def columns(self, columns: range, cutter: str) -> "Matrix":
        """The first columns keep the bias, so that a sum of the parts has it once."""
        values = self.values[:, columns.start : columns.stop]
        bias = None if columns.start else self.bias
        return Matrix(self.name, values, self._scales_of(columns, 1, cutter), bias)

    def _scales_of(self, cut: range, axis: int, cutter: str) -> Tensor | None:
        if self.scales is None or self.scales.numel() == 1:
            return self.scales
        ends_inside = cut.stop % _BLOCK and cut.stop != self.values.shape[axis]
        if cut.step != 1 or cut.start % _BLOCK or ends_inside:
            raise Error(
                f"{cutter} takes {('rows', 'columns')[axis]} {cut} of {self.name}, which cuts a "
                f"scale block; it must take whole blocks of {_BLOCK}",
                Status.UNSUPPORTED,
            )
        return self.scales.narrow(axis, cut.start // _BLOCK, scale_count(len(cut)))


class Formats:
    """Reads matrices. Their tensors decide the format, since a config's may not apply to all."""

    def __init__(self, tensors: Tensors, quantization: dict[str, Any], scope: str) -> None:
        self._tensors = tensors
        for ending, form in _FOUR_BIT_FORMATS.items():
            if found := tensors.matching(rf"(?:{scope}).*{ending}$"):
                method = quantization.get("quant_method")
                stated = f" (quant_method {method!r})" if method else ""
                raise _not_run(tensors.prefix + found[0], form + stated)
        listed = section(quantization, "config_groups")  # compressed-tensors' and ModelOpt's
        groups = [section(listed, name) for name in listed]
        blocks = [section(group, "weights").get("block_structure") for group in groups]
        self._blocks = [size for size in (quantization.get("weight_block_size"), *blocks) if size]
        inputs = [section(group, "input_activations") for group in groups]
        # Which group a matrix is in is not worked out, so one such group counts for all.
        self._weights_only = not all(inputs)
        self._all_blocked = bool(quantization.get("weight_block_size") or (blocks and all(blocks)))
        dynamic = [each.get("dynamic") for each in inputs]
        scheme = quantization.get("activation_scheme")
        self._static = scheme == "static" or (bool(groups) and all(d is False for d in dynamic))
        self._dynamic = scheme == "dynamic" or (bool(groups) and all(dynamic))

    def matrix(
        self, name: str, shapes: list[tuple[int, ...]], biased: bool, transposed: bool = False
    ) -> Matrix:
        """`shapes` are those allowed, as [N, K] or [E, N, K] even if the file is `transposed`."""
        tensors, full_name = self._tensors, self._tensors.prefix + name
        if (dtype := tensors.dtype(name)) in _PACKED_DTYPES:
            raise _not_run(full_name, f"{dtype}, which holds MXFP4 or quantised integers")
        stored = [(*s[:-2], s[-1], s[-2]) if transposed else s for s in shapes]
        values = tensors.read(name, (*PLAIN_DTYPES, torch.float8_e4m3fn), stored)
        scales = None
        if values.dtype == torch.float8_e4m3fn:
            if self._weights_only:
                raise _not_run(
                    full_name, "fp8 weights, for which config.json asks for 16-bit activations"
                )
            scales = self._scales(tensors.require(*_beside(name, *_SCALE_NAMES)), values.shape)
        if transposed:
            values, scales = values.mT, None if scales is None else scales.mT
        [bias_name] = _beside(name, "bias")
        bias = tensors.read(bias_name, shapes=[values.shape[:-1]]) if biased else None
        return Matrix(full_name, values, scales, bias)

    def input_scales(self, names: list[str], experts: int) -> Tensor | None:
        """The static scales of the inputs of fp8 matrices, which all have them or none. A fused
        tensor may have one for each of its `experts`."""
        tensors = self._tensors
        spellings = [_beside(name, *_INPUT_SCALE_NAMES) for name in names]
        if self._dynamic or not (self._static or any(tensors.find(*each) for each in spellings)):
            return None
        found = []
        for name in (tensors.require(*each) for each in spellings):
            scales = tensors.read(name, _SCALE_DTYPES)
            if scales.squeeze().shape not in ((), (experts,)):
                raise tensors.wrong_shape(name, scales, [experts])
            found.append(self._checked(name, scales, torch.finfo().tiny).flatten())
        return torch.cat(found)

    def _scales(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensors, (*experts, rows, columns) = self._tensors, shape
        scales = tensors.read(name, _SCALE_DTYPES)
        if other := [size for size in self._blocks if size != [_BLOCK, _BLOCK]]:
            raise _not_run(tensors.prefix + name, f"fp8 in blocks of {other[0]}")
        blocks = (*experts, scale_count(rows), scale_count(columns))
        if scales.shape in (blocks, (*blocks[:-1], 1, blocks[-1], 1)):  # the second is ModelOpt's
            return self._checked(name, scales).reshape(blocks)
        if not self._all_blocked and scales.squeeze().shape in ((), tuple(experts)):
            return self._checked(name, scales).squeeze()[..., None, None].expand(*experts, 1, 1)
        if scales.squeeze().shape in ((*experts, rows), (*experts, columns)):
            raise _not_run(tensors.prefix + name, "fp8 with per-channel scales")
        raise tensors.wrong_shape(name, scales, blocks)

    def _checked(self, name: str, stored: Tensor, lowest: float = 0) -> Tensor:
        scales = stored.float()
        if len(bad := scales[~(scales.isfinite() & (scales >= lowest))]):
            rule = f"a scale must be finite and {'positive' if lowest else 'not negative'}"
            raise Error(f"{self._tensors.prefix}{name} holds {bad[0].item()}; {rule}")
        return scales


def _beside(name: str, *parts: str) -> list[str]:
    """A Linear has `proj.weight` and `proj.bias`; a fused tensor `proj` and `proj_bias`."""
    stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return [stem + part for part in parts]
