"""What a stored block holds, and the least work that a call of it needs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...checkpoint._banks import StoredBank
from ...checkpoint._checkpoint import StoredBlock
from ...checkpoint._matrices import Matrix

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def matrices(bank: StoredBank, expert: int) -> list[Matrix]:
    """Any gate, up and down."""
    return [role[expert] for role in (*bank.ups, bank.down)]


def format_of(matrix: Matrix) -> str:
    if matrix.encoding == "plain":
        return _DTYPES[matrix.parts["values"].data.dtype]
    return "fp8" if matrix.encoding == "scaled" else matrix.encoding.removeprefix("gguf_")


def precision_of(bank: StoredBank, dtype: torch.dtype) -> str:
    """Of its GEMMs' operands, in calls of this dtype."""
    if bank.quantization not in (None, "none"):
        return "fp8"
    return "f32" if dtype == torch.float32 else "bf16"


def banks(block: StoredBlock) -> list[StoredBank]:
    return [*block.routed, block.shared] if block.shared else block.routed


def expert_hidden(block: StoredBlock) -> int:
    return block.latent.hidden if block.latent else block.hidden


def describe(block: StoredBlock) -> str:
    def form(bank: StoredBank) -> str:
        formats = " and ".join(dict.fromkeys(map(format_of, matrices(bank, 0))))
        return f"of width {bank.width} in {formats}"

    assert block.routing
    parts = [f"{len(bank.down)} experts {form(bank)}" for bank in block.routed]
    parts += [f"{block.routing.options['top_k']} for each token"]
    parts += [f"a shared expert {form(block.shared)}"] if block.shared else []
    parts += [f"a latent of {block.latent.hidden}"] if block.latent else []
    return f"hidden size {block.hidden}, {', '.join(parts)}"


def _bytes(some: Iterable[Matrix], dtype: torch.dtype | None = None) -> int:
    """As stored, or if plain ones are converted to `dtype`."""
    return sum(
        math.prod(part.data.shape)
        * (dtype if dtype and matrix.encoding == "plain" else part.data.dtype).itemsize
        for matrix in some
        for part in matrix.parts.values()
    )


class Costs:
    """Of a block whose calls have this dtype."""

    def __init__(self, block: StoredBlock, dtype: torch.dtype) -> None:
        assert block.routing
        self._token_bytes = 2 * block.hidden * dtype.itemsize
        self._dense = "f32" if dtype == torch.float32 else "bf16"

        def experts(bank: StoredBank, hidden: int) -> Iterator[tuple[int, int, str]]:
            values = (len(bank.ups) + 1) * hidden * bank.width
            for n in range(len(bank.down)):
                yield _bytes(matrices(bank, n), dtype), values, precision_of(bank, dtype)

        # Each one's bytes, weights and precision: by id, and then those that every token meets.
        self._routed = [e for bank in block.routed for e in experts(bank, expert_hidden(block))]
        routers = block.routing.routers
        self._always = [(_bytes(routers), len(self._routed) * block.hidden, self._dense)]
        self._always += experts(block.shared, block.hidden) if block.shared else ()
        if latent := block.latent:
            size = _bytes((latent.input, latent.output), dtype)
            self._always.append((size, 2 * latent.hidden * block.hidden, self._dense))
        self.bytes = sum(size for size, _, _ in self._routed + self._always)
        self.values = sum(values for _, values, _ in self._routed + self._always)

    def loads(self, ids: Tensor) -> dict[int, int]:
        """The routes of each expert in use that has weights."""
        counts = Counter(ids.flatten().tolist())
        return {expert: n for expert, n in counts.items() if 0 <= expert < len(self._routed)}

    def least_work(self, ids: Tensor) -> tuple[float, dict[str, float]]:
        """The bytes that a call with these routes must move, and its FLOPs by precision."""
        used = [(self._routed[expert], rows) for expert, rows in self.loads(ids).items()]
        used += [(each, len(ids)) for each in self._always]
        flops: dict[str, float] = {}
        for (_, values, precision), rows in used:
            flops[precision] = flops.get(precision, 0) + 2 * rows * values
        return sum(size for (size, _, _), _ in used) + len(ids) * self._token_bytes, flops
