"""One weight matrix in any format, as views of files that can be cut without reading them."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor

from .. import _abi
from .._blocks import ENCODINGS as BLOCKS_ENCODINGS
from .._errors import Error, Status
from .._weights import Quantization

WHOLE = 2 * _abi.MAX_WIDTH  # no side is longer, fused or not
GROUP_MULTIPLE = 32  # of integer groups, and the MX formats' own
Cell = tuple[int, int]


def cell_counts(shape: Sequence[int], cell: Cell) -> tuple[int, ...]:
    """The shape of a tensor with an element for each `cell` of weights of this `shape`."""
    *experts, outputs, inputs = shape
    return (*experts, -(-outputs // cell[0]), -(-inputs // cell[1]))


@dataclasses.dataclass(frozen=True)
class Part:
    """A tensor, turned so that outputs come before inputs. That of fused experts starts with E.
    GGUF's quantised values have one more dimension, for the bytes of a block."""

    name: str  # empty if no tensor holds it
    data: Tensor
    cell: Cell  # the outputs and inputs that one element stands for
    # Checks or converts values. It waits until they are cut, so that only a rank's are read.
    prepare: Callable[[str, Tensor], Tensor] | None = None

    def read(self) -> Tensor:
        return self.prepare(self.name, self.data) if self.prepare else self.data

    def cut(self, axis: int, span: range) -> "Part":
        if (size := self.cell[axis]) == WHOLE:
            return self
        kept = slice(span.start // size, -(-span.stop // size), span.step)
        return dataclasses.replace(self, data=self.data[:, kept] if axis else self.data[kept])


@dataclasses.dataclass(frozen=True)
class Matrix:
    encoding: str  # the header's name for it, in lower case
    parts: dict[str, Part]  # values, and any of scales, zero_points, global_scales and bias
    quantization: Quantization = "groups"  # of the activations, if the weights are scaled
    offset: int = 0  # where a shard starts within its first block or group of scales
    transposed: bool = False  # the file has inputs and outputs the other way from its encoding
    fused_rows: range | None = None  # its outputs among those of a fused gate and up
    stays_mapped: bool = False  # on the CPU, the layer reads its values in the file

    @property
    def name(self) -> str:
        return self.parts["values"].name

    @property
    def is_four_bit(self) -> bool:
        return self.encoding not in ("plain", "scaled") and not self.is_blocks

    @property
    def is_blocks(self) -> bool:
        """Whether the layer takes it as a Blocks."""
        return self.encoding in BLOCKS_ENCODINGS

    @property
    def column_unit(self) -> int:
        """A shard of its inputs starts at a multiple of this."""
        if self.is_blocks:
            size = self.parts.get("scales", self.parts["values"]).cell[1]
            return GROUP_MULTIPLE if size == WHOLE else size
        in_groups = self.is_four_bit and self.encoding != "nvfp4"
        return GROUP_MULTIPLE if in_groups else _abi.WIDTH_MULTIPLE

    @property
    def form(self) -> str:
        """Matrices of one shape can share a bank if this is equal."""
        said: list[str] = [self.encoding]
        for key, part in self.parts.items():
            shape = f" of shape {list(part.data.shape)}" if key == "scales" else ""
            is_kept = self.is_four_bit or self.is_blocks
            said.append(key + shape + (f" in {part.data.dtype}" if is_kept else ""))
        return ", ".join(said).replace("torch.", "")

    def expert(self, index: int) -> "Matrix":
        parts = {key: dataclasses.replace(p, data=p.data[index]) for key, p in self.parts.items()}
        return dataclasses.replace(self, parts=parts)

    def halves(self, width: int, interleaved: bool) -> list["Matrix"]:
        """The gate and up of a fused matrix."""
        for part in self.parts.values():
            if (size := part.cell[0]) not in (1, WHOLE) and (interleaved or width % size):
                raise Error(
                    f"{part.name} has an element for each {size} rows, so gate and up share some; "
                    "each must have its own",
                    Status.UNSUPPORTED,
                )
        rows = range(2 * width)
        spans = (rows[::2], rows[1::2]) if interleaved else (rows[:width], rows[width:])
        return [dataclasses.replace(self.rows(span), fused_rows=span) for span in spans]

    def rows(self, span: range) -> "Matrix":
        return self._cut(0, span, self.parts)

    def columns(self, span: range) -> "Matrix":
        """The first columns keep the bias, so that a sum of the parts has it once."""
        kept = {key: part for key, part in self.parts.items() if key != "bias" or not span.start}
        return self._cut(1, span, kept)

    def _cut(self, axis: int, span: range, parts: dict[str, Part]) -> "Matrix":
        size = parts["scales"].cell[axis] if "scales" in parts else WHOLE
        return dataclasses.replace(
            self,
            parts={key: part.cut(axis, span) for key, part in parts.items()},
            offset=0 if size == WHOLE else span.start % size,
        )


def are_alike(roles: Sequence[Sequence[Matrix]]) -> bool:
    """Whether all these matrices can share a bank as they are."""
    return len({matrix.form for role in roles for matrix in role}) == 1
