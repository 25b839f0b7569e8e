"""The formats of weights, by the names that the `moekern` command gives them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from ._blocks import ENCODINGS, GGUF_BLOCKS

_WHOLE_ROW = 1 << 16
_SCALE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "e4m3": 1, "e8m0": 1}


@dataclass(frozen=True)
class Format:
    """How a checkpoint stores its weights, and what meets them."""

    bits: int
    scales: str = ""  # their dtype
    block: tuple[int, int] = (128, 128)  # the rows and columns of each scale
    zero_points: bool = False
    encoding: str = ""  # as moekern.pack or moekern.Blocks names it, if either takes the weights
    quantization: Literal["groups", "power_of_two", "tokens", "none"] = "groups"  # of e4m3 inputs
    activations: str = "bfloat16"
    input_dtype: str | None = None  # that the weights meet, if not 16 bits
    packs_blocks: bool = False  # they could run in place, but go through moekern.pack

    @property
    def is_blocks(self) -> bool:
        return self.encoding in ENCODINGS

    @property
    def is_packed(self) -> bool:
        return self.packs_blocks if self.is_blocks else bool(self.encoding)

    @property
    def precision(self) -> str:
        """Of the GEMMs' operands, which sets their ceiling and their error. f16 counts as bf16."""
        if self.is_blocks:
            return self.input_dtype or "bf16"
        if self.input_dtype or (self.bits == 8 and self.quantization != "none"):
            return "fp8"
        return "f32" if self.bits == 32 else "bf16"

    @property
    def backends(self) -> tuple[str, ...]:
        """Those that run it as such. A GPU ignores a request for int8 activations."""
        return ("cpu",) if self.precision in ("f32", "int8") else ("cpu", "cuda")

    def __str__(self) -> str:
        meets = "packed; " * self.packs_blocks + (self.input_dtype or self.activations)
        if self.encoding in GGUF_BLOCKS:
            return "blocks of {} weights in {} bytes; ".format(*GGUF_BLOCKS[self.encoding]) + meets
        if not self.scales:
            return self.activations + ", packed without loss" * bool(self.encoding)
        rows, columns = self.block
        whole = "tensor" if rows == _WHOLE_ROW else "channel"
        cover = whole if columns == _WHOLE_ROW else f"{rows} x {columns}"
        values = "e4m3" if self.bits == 8 else "e2m1" if "fp4" in self.encoding else "int4"
        values = "int8" if self.encoding == "int8" else values
        extra = " and zero points" if self.zero_points else ""
        meets = f"e4m3 ({self.quantization})" if self.precision == "fp8" else meets
        return f"{values} with {self.scales} scales{extra} per {cover}; {meets}"

    def scale_counts(self, rows: int, columns: int) -> tuple[int, int]:
        return math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])

    def matrix_bytes(self, rows: int, columns: int) -> int:
        if self.encoding in GGUF_BLOCKS:
            weights, size = GGUF_BLOCKS[self.encoding]
            return rows * columns // weights * size
        scale_bits = 8 * _SCALE_BYTES.get(self.scales, 0) + 4 * self.zero_points
        scales = math.prod(self.scale_counts(rows, columns))
        return (rows * columns * self.bits + scales * scale_bits) // 8


FORMATS = {
    "f32": Format(32, activations="float32"),
    "bf16": Format(16),
    "f16": Format(16, activations="float16"),
    "lossless": Format(12, encoding="lossless"),
    "mxfp4": Format(4, "e8m0", (1, 32), encoding="mxfp4"),
    "nvfp4": Format(4, "e4m3", (1, 16), encoding="nvfp4"),
    "int4": Format(4, "bfloat16", (1, 32), encoding="int4"),
    "gptq": Format(4, "float16", (1, 128), True, "gptq", activations="float16"),
    "awq": Format(4, "float16", (1, 128), True, "awq", activations="float16"),
    "awq-bf16": Format(4, "float16", (1, 128), True, "awq"),
    "mxfp4-a8": Format(4, "e8m0", (1, 32), encoding="mxfp4", input_dtype="float8_e4m3fn"),
    "int4-a8": Format(4, "bfloat16", (1, 128), encoding="int4", input_dtype="float8_e4m3fn"),
    "fp8-a16": Format(8, "float32", quantization="none"),
    "fp8": Format(8, "float32"),
    "fp8-channel": Format(8, "float32", (1, _WHOLE_ROW), quantization="tokens"),
    "fp8-ue8m0": Format(8, "e8m0", quantization="power_of_two"),
}
# With variants of those, and the formats that Blocks takes.
ALL_FORMATS = FORMATS | {
    "fp8-tensor": Format(8, "float32", (_WHOLE_ROW, _WHOLE_ROW)),
    "gptq_v2": Format(4, "float16", (1, 128), True, "gptq_v2", activations="float16"),
    "gptq-a8": Format(
        4, "float16", (1, 32), True, "gptq", activations="float16", input_dtype="float8_e4m3fn"
    ),
    "mxfp8": Format(8, "e8m0", (1, 32), encoding="mxfp8"),
    "int8": Format(8, "bfloat16", (1, 128), encoding="int8"),
    "int8-a8": Format(8, "float32", (1, _WHOLE_ROW), encoding="int8", input_dtype="int8"),
    **{
        name.replace("_", "-", 1) + suffix: Format(
            8 * size // weights, block=(1, weights), encoding=name, input_dtype=input_dtype
        )
        for name, (weights, size) in GGUF_BLOCKS.items()
        for suffix, input_dtype in (("", None), ("-a8", "int8"))
    },
}
# At least one for each layout that blocks are packed into.
ALL_FORMATS |= {
    f"{name}-packed": replace(ALL_FORMATS[name], packs_blocks=True)
    for name in (
        "int8",
        *(f"gguf-{each}" for each in ("q4_0", "q4_k", "q5_k", "q6_k", "q8_0", "mxfp4")),
    )
}
