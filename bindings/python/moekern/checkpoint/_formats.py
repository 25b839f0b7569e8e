"""Tells a matrix's format. Its tensors decide, since a config's need not apply to all."""

import dataclasses

import torch
from torch import Tensor

from .._errors import Error
from .._weights import Quantization
from . import _four_bit, _scales
from ._matrices import WHOLE, Matrix, Part
from ._quantizer import Quantizer
from ._stored import EXPONENT_DTYPES, INPUT_SCALE_NAMES, SCALE_NAMES, Stored, beside, spellings
from ._tensors import PLAIN_DTYPES, Tensors

_BLOCK = (128, 128)
_SCALE_DTYPES = (*PLAIN_DTYPES, *EXPONENT_DTYPES)


@dataclasses.dataclass(frozen=True)
class Formats:
    tensors: Tensors
    quantizer: Quantizer
    quantization: Quantization | None  # the caller's, in place of the checkpoint's

    def find(self, *modules: str) -> str | None:
        """The name of the values of the one of these modules that the checkpoint has, if any."""
        return self.tensors.find(*(name for module in modules for name in spellings(module)))

    def require(self, *modules: str) -> str:
        if found := self.find(*modules):
            return found
        wanted = " or ".join(f"{self.tensors.prefix}{module}.weight" for module in modules)
        others = f"nor its values in another known format{self.quantizer.remark}"
        raise Error(f"the checkpoint has no tensor {wanted}, {others}")

    def matrix(
        self, name: str, shape: tuple[int, ...], biased: bool, transposed: bool = False
    ) -> Matrix:
        """`shape` is that of the weights, [N, K] or [E, N, K], even if the file is `transposed`."""
        stored = Stored(self.tensors, self.quantizer, name, shape, transposed)
        dtype = self.tensors.dtype(name)
        if name.endswith(".qweight"):
            matrix = _four_bit.read_qweight(stored)
        elif dtype in _four_bit.BYTE_DTYPES:
            matrix = _four_bit.read_floats(stored)
        elif name.endswith(".weight_packed"):
            matrix = _four_bit.read_compressed_integers(stored)
        else:
            values = stored.part(name, (*PLAIN_DTYPES, torch.float8_e4m3fn), (1, 1))
            is_plain = dtype in PLAIN_DTYPES
            matrix = Matrix("plain", {"values": values}) if is_plain else self._fp8(stored, values)
        if biased:
            matrix.parts["bias"] = stored.bias()
        return matrix

    def input_scales(self, names: list[str], experts: int, wanted: bool) -> Tensor | None:
        """The static scales of the inputs of fp8 matrices, which all have them or none. A fused
        tensor may have one for each of its `experts`."""
        tensors = self.tensors
        scale_names = [beside(name, *INPUT_SCALE_NAMES) for name in names]
        if not wanted:
            tensors.skip_names([name for each in scale_names for name in each])
            return None
        static = self.quantizer.scheme(tensors.prefix + names[0], 8).static
        if static is False or not (static or any(tensors.find(*each) for each in scale_names)):
            return None
        found = []
        for name in (tensors.require(*each) for each in scale_names):
            scales = tensors.read(name)
            if scales.squeeze().shape not in ((), (experts,)):
                raise tensors.wrong_shape(name, [experts])
            found.append(_scales.positive(tensors.prefix + name, scales).flatten())
        return torch.cat(found)

    def _fp8(self, stored: Stored, values: Part) -> Matrix:
        scheme = stored.scheme(8)
        scales = _fp8_scales(stored, scheme.block)
        stored.skip_zeros("weight_zero_point", "input_zero_point")
        stored.skip("input_scale_ub")
        usual: Quantization = "tokens" if scales.cell[0] == 1 else "groups"
        if scales.data.dtype in EXPONENT_DTYPES:
            usual = "power_of_two"
        quantization = self.quantization or scheme.quantization or usual
        return Matrix("scaled", {"values": values, "scales": scales}, quantization)


def _fp8_scales(stored: Stored, stated_block: object) -> Part:
    name = stored.require(*SCALE_NAMES)
    if stated_block and stated_block != list(_BLOCK):
        raise stored.not_run(name, f"fp8 in blocks of {stated_block}")
    shape, blocks = stored.tensors.shape(name), stored.counts(_BLOCK)
    modelopt = (*blocks[:-1], 1, blocks[-1], 1)
    if shape not in (blocks, modelopt) and not stated_block:
        if stored.has_one_for_each_matrix(name):
            return stored.scalar(name, _SCALE_DTYPES, _scales.multiplying)
        channels = [stored.shape[:-1], (*stored.shape[:-1], 1), stored.counts((1, WHOLE))]
        if shape in channels:
            return stored.part(name, _SCALE_DTYPES, (1, WHOLE), _scales.multiplying, channels)
        rows, groups = stored.found_counts(name)
        if rows == stored.shape[-2] and groups:
            raise stored.not_run(name, f"fp8 in blocks of {[1, -(-stored.shape[-1] // groups)]}")
    return stored.part(name, _SCALE_DTYPES, _BLOCK, _scales.multiplying, [modelopt])
