"""Weights in blocks with a scale each, which the library reads where they lie."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arrays import Array, alias, dtype_name, optional_view, shape_of, view
from ._devices import Device
from ._errors import Error, choice, integer
from ._foreign import takes_dlpack
from ._library import sized

# The weights and the bytes of a block.
GGUF_BLOCKS = {
    "gguf_q4_0": (32, 18),
    "gguf_q4_1": (32, 20),
    "gguf_q5_0": (32, 22),
    "gguf_q5_1": (32, 24),
    "gguf_q8_0": (32, 34),
    "gguf_q2_k": (256, 84),
    "gguf_q3_k": (256, 110),
    "gguf_q4_k": (256, 144),
    "gguf_q5_k": (256, 176),
    "gguf_q6_k": (256, 210),
    "gguf_iq4_nl": (32, 18),
    "gguf_iq4_xs": (256, 136),
    "gguf_mxfp4": (32, 17),
}
ENCODINGS = {name: _abi.ENCODING_BY_NAME[name] for name in ("int8", "mxfp8", *GGUF_BLOCKS)}


def dequantize_gguf(values: NDArray[np.uint8], encoding: str) -> NDArray[np.float32]:
    """The weights of rows of blocks, as the gguf package works them out."""
    import gguf

    kind = gguf.GGMLQuantizationType[encoding.removeprefix("gguf_").upper()]
    return gguf.dequantize(values, kind)


def weights_in(elements: int, encoding: str) -> int:
    """Of a row of `values`."""
    weights, size = GGUF_BLOCKS.get(encoding, (1, 1))
    return elements // size * weights


class Blocks:
    """GGUF, int8 or MXFP8 weights. The arrays are never copied, and may be read-only.

    For N outputs, K inputs and G groups, the shapes after E (which one expert may leave out) are:

        encoding         values                                      scales
        gguf_q4_k, ...   uint8 [N, bytes], as the file has them
        int8             int8 [N, K], or uint8 and 128 too large     float [N, G]
        mxfp8            e4m3 [N, K]                                 e8m0 or uint8 [N, K/32]

    int8 has groups of `group_size` inputs: by default 128, or whole rows if G is 1.
    With `input_dtype="int8"`, int8 and GGUF weights meet activations that are rounded to 8 bits.
    That is for the CPU; a GPU ignores it. For a GPU, `pack` makes a faster copy.
    """

    @takes_dlpack
    def __init__(
        self,
        values: Array,
        encoding: str,
        scales: Array | None = None,
        *,
        group_size: int | None = None,
        input_dtype: object = None,
    ) -> None:
        choice("encoding", encoding, ENCODINGS)
        *rows, width = shape = shape_of("values", values, 2, 3)
        if encoding in GGUF_BLOCKS:
            dtype_name("the dtype of values", values.dtype, "uint8")
            if width % (size := GGUF_BLOCKS[encoding][1]):
                rule = f"a row of {encoding} must be whole blocks of {size} bytes"
                raise Error(f"values has shape {list(shape)}; {rule}")
            if scales is not None or group_size is not None:
                found = "group_size" if scales is None else "scales"
                raise Error(f"{found} is given; it must not be, as {encoding} holds its own scales")
        else:
            *scale_rows, groups = shape_of("scales", scales, len(shape))
            if scale_rows != rows:
                found = f"scales has shape {[*scale_rows, groups]}"
                raise Error(f"{found}; it must have a row for each of values, {rows}")
            if group_size is not None:
                group_size = integer("group_size", group_size, 1, _abi.MAX_WIDTH)
            elif encoding == "int8" and groups == 1:
                group_size = _abi.MAX_WIDTH
        self._values, self._scales = alias(values), alias(scales)
        self._encoding, self._group_size = encoding, group_size or 0
        self._input_dtype = (
            None if input_dtype is None else dtype_name("input_dtype", input_dtype, "int8")
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights: [E, N, K], or [N, K] if the arrays leave E out."""
        *rows, width = self._values.shape
        return (*rows, weights_in(width, self._encoding))

    @property
    def encoding(self) -> str:
        return self._encoding

    @property
    def input_dtype(self) -> str | None:
        return self._input_dtype

    @property
    def values(self) -> Any:
        return alias(self._values)

    @property
    def scales(self) -> Any:
        return alias(self._scales)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._values, self._scales) if each is not None)

    def __getitem__(self, index: Any) -> "Blocks":
        """A view of some experts or rows, such as `blocks[2:4]` or `blocks[:, ::2]`."""
        parts = index if isinstance(index, tuple) else (index,)
        is_view = all(part is None or isinstance(part, int | slice) for part in parts)
        fits = is_view and sum(part is not None for part in parts) < self._values.ndim
        if not (fits and (values := self._values[index]).ndim in (2, 3)):
            raise Error(f"the index is {index!r}; it must pick a view of experts or of whole rows")
        picked = copy.copy(self)
        picked._values = values
        picked._scales = None if self._scales is None else self._scales[index]
        return picked

    def __repr__(self) -> str:
        inputs = f", for {self._input_dtype}" if self._input_dtype else ""
        return f"Blocks({self._encoding}, {list(self.shape)}{inputs})"

    def _describe(self, name: str, device: Device) -> _abi.Matrix:
        whole = self if self._values.ndim == 3 else self[None]
        return sized(
            _abi.Matrix,
            values=view(name, whole._values, 3, device),
            scales=optional_view(f"{name}.scales", whole._scales, 3, device),
            encoding=ENCODINGS[self._encoding],
            block_cols=self._group_size,
            input_dtype=_abi.DTYPE_I8 if self._input_dtype else _abi.DTYPE_NONE,
        )
