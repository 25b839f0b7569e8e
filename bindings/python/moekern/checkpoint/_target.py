"""Brings views of files to the layer's device, a matrix at a time, packing those that are to be."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import _abi
from .._arrays import dtype_name
from .._blocks import GGUF_BLOCKS, Blocks
from .._context import Context, checked_context
from .._devices import parse_device
from .._errors import Error, Status
from .._packed import OUTPUTS_LAST, Encoding, Packed, pack
from ._dequantize import dequantized
from ._matrices import Matrix, Part
from ._tensors import HALF_DTYPES
from ._zero_points import symmetric_word

# Lossless weights that would need more than this share of their plain size stay plain.
_MOST_LOSSLESS_SHARE = 0.85
_INPUT_DTYPES = ("float8_e4m3fn", "int8")


class Stack(NamedTuple):
    values: Tensor | Packed | Blocks
    scales: Tensor | None
    bias: Tensor | None


class Target:
    """Its arguments are checked before any weights are read. Unless it `maps`, all are copied.

    `dtype_option` is how its user would give a `dtype`, for messages.
    """

    def __init__(
        self,
        device: object,
        dtype: torch.dtype | None,
        context: Context | None,
        lossless: bool,
        input_dtype: object = None,
        maps: bool = True,
        dtype_option: str = "dtype=torch.bfloat16 or torch.float16",
        packs_blocks: bool = False,
    ) -> None:
        if dtype is not None and dtype not in HALF_DTYPES:
            raise Error(f"dtype is {dtype!r}; it must be torch.bfloat16 or torch.float16")
        for name, flag in (("lossless", lossless), ("pack", packs_blocks)):
            if not isinstance(flag, bool):
                raise Error(f"{name} is {flag!r}; it must be True or False")
        self.device = _place(device, context)
        self.input_dtype = (
            None if input_dtype is None else dtype_name("input_dtype", input_dtype, *_INPUT_DTYPES)
        )
        if packs_blocks and self.input_dtype == "int8":
            raise Error("pack is True; it must be False, as only weights in place take int8 inputs")
        self._dtype, self._dtype_option = dtype, dtype_option
        self._context = context
        self._lossless, self._packs_blocks = lossless, packs_blocks
        self._maps = maps and self.device == "cpu"
        self._forms: dict[str, str] = {}  # of the weights so far, each with one tensor's name

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the calls, by the weights so far. None if they suit bf16 and f16 alike."""
        forms = (getattr(torch, form) for form in self._forms if form != "quantised")
        return self._dtype or next(forms, None)

    def admit(self, matrix: Matrix) -> None:
        """Its dtype, or its being quantised, must suit the same calls as all the others."""
        name = matrix.name
        dtype = matrix.parts["values"].data.dtype if matrix.encoding == "plain" else None
        form = str(self._dtype or dtype).removeprefix("torch.") if dtype else "quantised"
        remedy = f"pass {self._dtype_option} to convert what is not quantised"
        if form == "float32" and self.device != "cpu":
            raise Error(
                f"{name} is float32, which runs only on the CPU; {remedy}", Status.UNSUPPORTED
            )
        for other, holder in self._forms.items():
            if other != form and ("float32" in (form, other) or "quantised" not in (form, other)):
                raise Error(f"{name} is {form}, but {holder} is {other}; {remedy}")
        self._forms.setdefault(form, name)
        # A layer with both packed blocks and others would have no decode kernel.
        if matrix.is_blocks and matrix.encoding not in _abi.PACKED_ENCODING_BY_NAME:
            self._packs_blocks = False

    def admit_router(self, matrix: Matrix) -> None:
        """A float32 router suits any calls, and any router suits float32 calls. A quantised one
        becomes float32."""
        is_half = matrix.parts["values"].data.dtype in HALF_DTYPES
        if is_half and "float32" not in self._forms:
            self.admit(matrix)

    def plain(self, matrix: Matrix) -> Matrix:
        """An uncut matrix with its weights worked out, on the host."""
        values = Part(matrix.name, dequantized(matrix).to(self.dtype or torch.bfloat16), (1, 1))
        bias = {key: part for key, part in matrix.parts.items() if key == "bias"}
        parts = {"values": values} | bias
        return dataclasses.replace(matrix, encoding="plain", parts=parts, stays_mapped=False)

    def stacked(self, views: Sequence[Tensor], follows_calls: bool = False) -> Tensor:
        """Copies one view at a time, so that the host never holds what is meant for a GPU."""
        dtype = (self._dtype if follows_calls else None) or views[0].dtype
        result = torch.empty(len(views), *views[0].shape, dtype=dtype, device=self.device)
        for row, view in zip(result, views, strict=True):
            row.copy_(view)
        return result

    def stacks(self, roles: Sequence[Sequence[Matrix]], input_dtype: str | None) -> list[Stack]:
        """Each of `roles` has a matrix for each expert, and all are alike. Four-bit ones are packed
        for `input_dtype`."""
        symmetric = all(_is_symmetric(matrix) for role in roles for matrix in role)
        packs = self._lossless and roles[0][0].encoding == "plain"
        packed = self._packed_losslessly(roles) if packs else None
        return [
            self._stack(role, symmetric, packed[n] if packed else None, input_dtype)
            for n, role in enumerate(roles)
        ]

    def _packed_losslessly(self, roles: Sequence[Sequence[Matrix]]) -> list[Packed] | None:
        """All roles or none, since gate and up share their encoding."""
        first = roles[0][0].parts["values"]
        if (dtype := self._dtype or first.data.dtype) != torch.bfloat16:
            raise Error(
                f"lossless is True, but {first.name} loads as {str(dtype).removeprefix('torch.')}; "
                "it must be bfloat16, as dtype=torch.bfloat16 makes it"
            )

        def packed(matrix: Matrix) -> Packed:
            values = self.stacked([matrix.parts["values"].read()], follows_calls=True)
            return pack(values, encoding="lossless", context=self._context)

        stacks = [Packed.stack([packed(matrix) for matrix in role]) for role in roles]
        plain_bytes = sum(math.prod(stack.shape) for stack in stacks) * dtype.itemsize
        gains = sum(stack.nbytes for stack in stacks) <= _MOST_LOSSLESS_SHARE * plain_bytes
        return stacks if gains else None

    def _stack(
        self,
        matrices: Sequence[Matrix],
        symmetric: bool,
        packed: Packed | None,
        input_dtype: str | None,
    ) -> Stack:
        first = matrices[0]

        def gathered(key: str) -> Tensor:
            return self.stacked([matrix.parts[key].read() for matrix in matrices])

        bias = gathered("bias")[..., 0] if "bias" in first.parts else None
        if packed is not None:
            return Stack(packed, None, bias)
        if first.is_four_bit or (first.is_blocks and self._packs_blocks):
            # Each is packed into its place, so that none is in memory twice.
            stack = Packed.stack([self._packed(first, symmetric, input_dtype)] * len(matrices))
            for expert, matrix in enumerate(matrices[1:], 1):
                self._packed(matrix, symmetric, input_dtype, stack[expert : expert + 1])
            return Stack(stack, None, bias)
        values = self._values(matrices)
        scales = gathered("scales") if "scales" in first.parts else None
        if first.is_blocks:
            return Stack(self._blocks(first, values, scales), None, bias)
        return Stack(values, scales, bias)

    def _values(self, matrices: Sequence[Matrix]) -> Tensor:
        """Those that stay mapped are experts of one tensor, in turn."""
        views = [matrix.parts["values"].read() for matrix in matrices]
        first, is_plain = views[0], matrices[0].encoding == "plain"
        is_converted = is_plain and self._dtype not in (None, first.dtype)
        if not matrices[0].stays_mapped or is_converted or not self._maps:
            return self.stacked(views, follows_calls=is_plain)
        if len(views) == 1:
            return first[None]
        step = int(views[1].storage_offset() - first.storage_offset())
        return first.as_strided((len(views), *first.shape), (step, *first.stride()))

    def _blocks(self, first: Matrix, values: Tensor, scales: Tensor | None = None) -> Blocks:
        if first.encoding in GGUF_BLOCKS:
            return Blocks(values.flatten(2), first.encoding, input_dtype=self.input_dtype)
        return Blocks(
            values.view(torch.uint8) if values.dtype == torch.int32 else values,
            first.encoding,
            scales,
            group_size=min(first.parts["scales"].cell[1], _abi.MAX_WIDTH),
            input_dtype="int8" if first.encoding == self.input_dtype == "int8" else None,
        )

    def _packed(
        self, matrix: Matrix, symmetric: bool, input_dtype: str | None, out: Packed | None = None
    ) -> Packed:
        """Symmetric weights leave their zero points out, so that no kernel has to load them."""
        encoding = cast(Encoding, matrix.encoding)
        if matrix.is_blocks:
            keys = [key for key in ("values", "scales") if key in matrix.parts]
            blocks = self._blocks(
                matrix, *(self.stacked([matrix.parts[key].read()]) for key in keys)
            )
            return pack(
                blocks.values,
                blocks.scales,
                encoding,
                group_size=blocks._group_size or None,
                out=out,
                context=self._context,
            )
        arrays: dict[str, Any] = {}
        for key, part in matrix.parts.items():
            if key != "bias" and not (key == "zero_points" and symmetric):
                data = part.read().T if encoding in OUTPUTS_LAST else part.read()
                arrays[key] = self.stacked([data[0, 0] if key == "global_scales" else data])
        return pack(
            encoding=encoding,
            group_size=min(matrix.parts["scales"].cell[1], _abi.MAX_WIDTH),
            first_col=matrix.offset,
            input_dtype=input_dtype,
            out=out,
            context=self._context,
            **arrays,
        )


def _is_symmetric(matrix: Matrix) -> bool:
    part = matrix.parts.get("zero_points")
    return part is None or bool((part.data == symmetric_word(matrix.encoding)).all())


def _place(device: object, context: Context | None) -> str:
    default = "cpu" if context is None else checked_context(context).device
    place = parse_device(default if device is None else device)
    if context is not None and place.name != default:
        raise Error(f"device is {device!r}; it must be {default}, as the context is")
    if place.name != "cpu" and place.ordinal >= torch.cuda.device_count():
        raise Error(f"device is {device!r}; torch sees no such GPU", Status.UNAVAILABLE)
    return place.name
