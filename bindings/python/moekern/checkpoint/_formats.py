"""Tells a matrix's format. Its tensors decide, since a config's need not apply to all."""

import dataclasses
import re

import torch

from .._errors import Error
from .._weights import FP8_BLOCK, Quantization
from . import _eight_bit, _four_bit, _scales
from ._matrices import WHOLE, Matrix, Part
from ._quantizer import Quantizer, Scheme
from ._stored import EXPONENT_DTYPES, INPUT_SCALE_NAMES, SCALE_NAMES, Stored, beside, spellings
from ._tensors import PLAIN_DTYPES, Tensors

_BLOCK = (FP8_BLOCK, FP8_BLOCK)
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

    def outline(self, name: str) -> tuple[object, ...]:
        """What names alone tell of a matrix's format, which every rank can know of every expert."""
        scales = (beside(name, *words) for words in (SCALE_NAMES, ["weight_scale_2"]))
        return name.endswith((".qweight", "_packed")), *(
            bool(self.tensors.find(*n)) for n in scales
        )

    def matrix(
        self, name: str, shape: tuple[int, ...], biased: bool, transposed: bool = False
    ) -> Matrix:
        """`shape` is that of the weights, [N, K] or [E, N, K], even if the file is `transposed`."""
        stored = Stored(self.tensors, self.quantizer, name, shape, transposed)
        dtype = self.tensors.dtype(name)
        if _eight_bit.holds_integers(stored):
            matrix = _eight_bit.read_integers(stored)
        elif name.endswith(".qweight"):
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
        turned = transposed and not name.endswith((".qweight", "_blocks"))
        return dataclasses.replace(matrix, transposed=True) if turned else matrix

    def dense(self, name: str, shape: tuple[int, int], transposed: bool = False) -> Matrix:
        """One that the library takes only unquantised, and so with unrounded inputs."""
        matrix = self.matrix(name, shape, False, transposed)
        if matrix.encoding == "scaled":
            self.tensors.skip_names(beside(name, *INPUT_SCALE_NAMES))
        return matrix

    def static_scales(self, names: list[str], experts: int, wanted: bool) -> list[str]:
        """The names of these fp8 matrices' input scales, if all have one that is to be used.
        A fused tensor may have one for each of its `experts`."""
        tensors = self.tensors
        scale_names = [tensors.find(*beside(name, *INPUT_SCALE_NAMES)) for name in names]
        found = [name for name in scale_names if name]
        tensors.skip_names(found)
        if not wanted or len(found) < len(names) or self._bank_scheme(names[0])["dynamic"]:
            return []
        for name in found:
            if tensors.read(name).squeeze().shape not in ((), (experts,)):
                raise tensors.wrong_shape(name, [experts])
        return found

    def _bank_scheme(self, name: str) -> Scheme:
        """A bank's inputs are quantised alike, so its first expert speaks for all ranks."""
        first = re.sub(r"experts\.\d+", "experts.0", name)
        return self.quantizer.scheme(self.tensors.prefix + first, 8, "float")

    def _fp8(self, stored: Stored, values: Part) -> Matrix:
        scheme = stored.scheme(8, "float")
        stored.skip_zeros("weight_zero_point", "input_zero_point")
        if _eight_bit.holds_mxfp8(stored, scheme):
            return _eight_bit.read_mxfp8(stored, values)
        scales = _fp8_scales(stored, scheme)
        stored.skip("input_scale_ub")
        usual: Quantization = "tokens" if scales.cell[0] == 1 else "groups"
        if scales.data.dtype in EXPONENT_DTYPES:
            usual = "power_of_two"
        stated = self.quantization or self.quantizer.inputs(self._bank_scheme(stored.name))
        return Matrix("scaled", {"values": values, "scales": scales}, stated or usual)


def _fp8_scales(stored: Stored, scheme: Scheme) -> Part:
    name = stored.require("weight_scale_inv") if scheme["divides"] else stored.require(*SCALE_NAMES)
    prepare = _scales.dividing if scheme["divides"] else _scales.multiplying
    if scheme["block"] not in (None, list(_BLOCK)):
        raise stored.not_run(name, f"fp8 in blocks of {scheme['block']}")
    shape, blocks = stored.tensors.shape(name), stored.counts(_BLOCK)
    modelopt = (*blocks[:-1], 1, blocks[-1], 1)
    if shape not in (blocks, modelopt) and not scheme["block"]:
        if stored.has_one_for_each_matrix(name):
            return stored.scalar(name, _SCALE_DTYPES, prepare)
        channels = [stored.shape[:-1], (*stored.shape[:-1], 1), stored.counts((1, WHOLE))]
        if shape in channels:
            if scheme["channel_axis"] in (1, -1) and len(shape) == 1:
                raise stored.not_run(name, scheme.facts["channel_axis"])
            return stored.part(name, _SCALE_DTYPES, (1, WHOLE), prepare, channels)
        rows, groups = stored.found_counts(name)
        if rows == stored.shape[-2] and groups:
            raise stored.not_run(name, f"fp8 in blocks of {[1, -(-stored.shape[-1] // groups)]}")
    return stored.part(name, _SCALE_DTYPES, _BLOCK, prepare, [modelopt])
