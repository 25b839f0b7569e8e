"""The layer shapes and the cells that are timed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from .. import _abi
from .._blocks import GGUF_BLOCKS
from .._check.oracle import ACTIVATIONS
from .._formats import ALL_FORMATS, FORMATS, Format

LOADS = ("uniform", "skewed", "same")
# The encoding of gate and up, and that of down. GGUF's types go by their own names where no other
# format has that name.
GGUF_FORMATS = {
    "q4_k_m": ("gguf_q4_k", "gguf_q6_k"),
    "q5_k_m": ("gguf_q5_k", "gguf_q6_k"),
    **{name.removeprefix("gguf_"): (name, name) for name in GGUF_BLOCKS if name != "gguf_mxfp4"},
    "gguf-mxfp4": ("gguf_mxfp4", "gguf_mxfp4"),
}
# What a shape's `format` may be, with the formats of those same matrices.
SHAPE_FORMATS = {
    **{name: (ALL_FORMATS[name], ALL_FORMATS[name]) for name in (*FORMATS, "int8", "mxfp8")},
    **{
        name: tuple(ALL_FORMATS[each.replace("_", "-", 1)] for each in encodings)
        for name, encodings in GGUF_FORMATS.items()
    },
}
SHAPE_FORMATS |= {
    f"{name}-packed": tuple(replace(form, packs_blocks=True) for form in forms)
    for name, forms in SHAPE_FORMATS.items()
    if all(replace(form, packs_blocks=True) in ALL_FORMATS.values() for form in forms)
}


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    width: int
    experts: int
    top_k: int
    format: str
    # The defaults route by softmax. Groups go with sigmoid scores and a selection bias.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    # Only real models' recipes change these.
    activation: str = "swiglu"  # a key of ACTIVATIONS
    biases: bool = False
    per_tensor: bool = False  # one scale for each fp8 matrix, and static ones for activations
    weighting: Literal["output", "input"] = "output"

    @property
    def form(self) -> Format:
        """That of gate and up. Down's has the same activations and error bounds."""
        return SHAPE_FORMATS[self.format][0]

    @property
    def down_form(self) -> Format:
        return SHAPE_FORMATS[self.format][1]

    @property
    def misfit(self) -> str | None:
        """Why its format cannot hold these sizes."""
        for form, columns in ((self.form, self.hidden), (self.down_form, self.width)):
            if form.encoding in GGUF_BLOCKS and columns % (block := form.block[1]):
                return f"a row has {columns} weights; {form.encoding} needs a multiple of {block}"
        return None

    @property
    def score(self) -> str:
        return "sigmoid" if self.groups > 1 else "softmax"

    @property
    def routing(self) -> dict[str, Any]:
        """As keywords of Layer and route. The selection bias is with the weights."""
        names = ("top_k", "score", "groups", "top_groups", "scale")
        return {name: getattr(self, name) for name in names}

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation][0] != "ungated"

    @property
    def expert_values(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.width

    @property
    def expert_bytes(self) -> int:
        """As a checkpoint stores them: values, and their blocks' scales and zero points."""
        if self.per_tensor:
            return self.expert_values
        first = self.form.matrix_bytes(self.width, self.hidden)
        return (1 + self.gated) * first + self.down_form.matrix_bytes(self.hidden, self.width)

    @property
    def token_bytes(self) -> int:
        """Of a token's input and output."""
        return 2 * self.hidden * (4 if self.format == "f32" else 2)

    def flops(self, tokens: int) -> int:
        return 2 * tokens * self.top_k * self.expert_values

    def least_bytes(self, tokens: int, active_experts: float) -> float:
        """What any implementation must move: active weights, input, logits and output."""
        return active_experts * self.expert_bytes + tokens * (self.token_bytes + 4 * self.experts)

    def least_work(self, tokens: int, active_experts: float) -> tuple[float, dict[str, float]]:
        """Those bytes, and the FLOPs by precision."""
        return self.least_bytes(tokens, active_experts), {self.form.precision: self.flops(tokens)}


GPU_SHAPES = (
    Shape("dsv3-tp8", 7168, 256, 256, 8, "fp8", groups=8, top_groups=4, scale=2.5),
    Shape("dsv3-ep8", 7168, 2048, 32, 2, "fp8"),
    Shape("qwen3-30b-fp8", 2048, 768, 128, 8, "fp8"),
    Shape("qwen3-next-fp8", 2048, 512, 512, 10, "fp8"),
    Shape("maverick-tp8", 5120, 1024, 128, 1, "fp8"),
    Shape("qwen3-30b", 2048, 768, 128, 8, "bf16"),
    Shape("mixtral", 4096, 14336, 8, 2, "bf16"),
    Shape("olmoe", 2048, 1024, 64, 8, "bf16"),
)
CPU_SHAPES = (
    Shape("granite-1b", 1024, 512, 32, 8, "bf16"),
    Shape("granite-1b-f32", 1024, 512, 32, 8, "f32"),
)
SHAPES = {shape.name: shape for shape in GPU_SHAPES + CPU_SHAPES}
UNEVEN_SHAPES = tuple(SHAPES[name] for name in ("dsv3-tp8", "qwen3-30b-fp8", "qwen3-30b", "olmoe"))

GPU_TOKENS = (1, 8, 64, 512, 4096, 16384)
CPU_TOKENS = (1, 64, 512)
UNEVEN_TOKENS = (64, 512, 4096)


@dataclass(frozen=True)
class Cell:
    shape: Shape
    load: str
    tokens: int

    @property
    def calls(self) -> int:
        """Calls per replay, each with its own batch, so that weights come from memory."""
        if self.tokens < 512:
            return 16
        return 4 if self.tokens == 512 else 2


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    *sizes, weight_format = text.split(",")
    if len(sizes) != 4 or weight_format not in SHAPE_FORMATS:
        raise ValueError(
            f"shape {text!r} must be H,I,E,k,format with a format of {', '.join(SHAPE_FORMATS)}, "
            f"or one of {', '.join(SHAPES)}"
        )
    hidden, width, experts, top_k = parse_counts(",".join(sizes))
    if top_k > experts:
        raise ValueError(f"shape {text!r} must have k at most E")
    if experts > _abi.MAX_EXPERTS or top_k > _abi.MAX_TOP_K:
        limits = f"E at most {_abi.MAX_EXPERTS} and k at most {_abi.MAX_TOP_K}"
        raise ValueError(f"shape {text!r} must have {limits}")
    if any(side % _abi.WIDTH_MULTIPLE or side > _abi.MAX_WIDTH for side in (hidden, width)):
        limits = f"multiples of {_abi.WIDTH_MULTIPLE} up to {_abi.MAX_WIDTH}"
        raise ValueError(f"shape {text!r} must have H and I that are {limits}")
    shape = Shape(text, hidden, width, experts, top_k, weight_format)
    if shape.misfit:
        raise ValueError(f"shape {text!r} must have whole blocks: {shape.misfit}")
    return shape


def parse_counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"{text!r} must be positive integers separated by commas")
    return [int(part) for part in parts]


def select_cells(
    device: str, shapes: Sequence[Shape], tokens: Sequence[int], loads: Sequence[str]
) -> list[Cell]:
    """The cells to time, those of one shape together. Empty `shapes` or `tokens` mean defaults."""
    by_shape: dict[Shape, list[Cell]] = {}
    for load in loads:
        defaults: tuple[Sequence[Shape], Sequence[int]] = CPU_SHAPES, CPU_TOKENS
        if device == "cuda":
            even = load == "uniform"
            defaults = (GPU_SHAPES, GPU_TOKENS) if even else (UNEVEN_SHAPES, UNEVEN_TOKENS)
        for shape, count in product(shapes or defaults[0], tokens or defaults[1]):
            by_shape.setdefault(shape, []).append(Cell(shape, load, count))
    return [cell for cells in by_shape.values() for cell in cells]
