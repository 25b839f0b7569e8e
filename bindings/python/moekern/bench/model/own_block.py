"""transformers' own block for a model, holding one layer's weights, dequantised."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..._families import FAMILIES
from ...checkpoint._banks import StoredBank
from ...checkpoint._dequantize import dequantized
from ...checkpoint._routers import read_routing
from ...transformers._reader import read_block
from ..contest import Entry
from ..runner import check_room
from ..workload import Batch
from .block import Block, Routed
from .exact import Written
from .source import Found
from .work import matrices

_MOST_COPIED_BYTES = 1 << 29  # batched_mm copies an expert's weights for every route
# Its router rounds the logits, so that tokens with a near-tie may get other experts.
_CHECKED_ROWS, _FEWEST_AGREEING, _AGREEMENT = 16, 4, 0.06


class OwnBlock:
    """Raises if transformers has no such block, or if that does not compute what the layer does."""

    def __init__(self, block: Block, found: Found, config: Path) -> None:
        if block.routing.options["needs_router_input"] or block.stored.latent:
            raise LookupError("its block and moekern's layer begin or end at different places")
        self._block, first = block, _empty_block(found, config, block.dtype)
        size = block.costs.values * block.dtype.itemsize
        check_room("its block", 1.5 * size, block.device)
        self._route_bytes = size / block.layers[0].experts
        _fill(first.to_empty(device=block.device), block)
        self._copies = [first, *(copy.deepcopy(first) for _ in range(block.copies_of(size) - 1))]
        errors = self._agreeing_errors()
        self.description = (
            f"{type(first).__name__} of transformers {transformers.__version__}. With its own "
            f"router, {len(errors)} of {_CHECKED_ROWS} tokens agree with the reference, with a "
            f"median error of {100 * errors.median():.2f}%"
        )

    def _agreeing_errors(self) -> Tensor:
        routed = self._block.routed(_CHECKED_ROWS)
        places, exact = self._block.exact(routed, _CHECKED_ROWS)
        for batch in routed.batches:
            _call(self._copies[0], batch)
        out = torch.cat([batch.out for batch in routed.batches])[places].float().cpu()
        errors: Tensor = (out - exact).norm(dim=1) / exact.norm(dim=1)
        if len(agreeing := errors[errors < _AGREEMENT]) < _FEWEST_AGREEING:
            raise ArithmeticError(f"it differs from the reference by {errors.median():.0%}")
        return agreeing

    def entries(self, routed: Routed) -> Iterator[Callable[[], Entry]]:
        """One for each way to run its experts. All must give what its eager code does."""
        names = ["eager"]
        if any(hasattr(each, "is_concatenated") for each in self._copies[0].modules()):
            is_small = routed.ids[0].numel() * self._route_bytes <= _MOST_COPIED_BYTES
            names += ["grouped_mm", "batched_mm"][: 1 + is_small]
        for batch in routed.batches:
            _call(self._copies[0], batch)
        eager = torch.cat([batch.out for batch in routed.batches]).float().cpu()
        checker = Written(routed.batches, (torch.arange(len(eager)), eager), "int8")
        batches = routed.turns(len(self._copies))

        def entry(name: str) -> Entry:
            modules = [_with_implementation(each, name) for each in self._copies]
            calls = [partial(_call, modules[batch.copy], batch) for batch in batches]
            return Entry("transformers", calls, batches, checker, name, in_graph=False)

        return (partial(entry, name) for name in names)


def _empty_block(found: Found, config_path: Path, dtype: torch.dtype) -> Any:
    """Out of a model without weights. No code of the checkpoint's is run."""
    if not (kind := FAMILIES[found.family].block):
        raise LookupError(f"moekern does not know a block of transformers for {found.family}")
    config = transformers.AutoConfig.from_pretrained(config_path, trust_remote_code=False)
    make: Any = transformers.AutoModel.from_config
    with torch.device("meta"):
        model = make(config, dtype=dtype, experts_implementation="eager", trust_remote_code=False)
    for path, module in model.named_modules():
        if type(module).__name__ == kind and f"layers.{found.layer}." in f"{path}.":
            for buffer in filter(Tensor.is_floating_point, module.buffers()):
                buffer.data = buffer.data.float()  # as from_pretrained keeps a selection bias
            return module.eval().requires_grad_(False)
    raise LookupError(f"its model has no {kind} in layer {found.layer}")


def _fill(module: Any, block: Block) -> None:
    """Through the views that `layer_from_block` would give to a Layer."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.zero_()
    views, stored = read_block(module, with_forward=False)[0], block.stored
    values = read_routing(block.routing, stored.tensors)
    if stored.shared_gate:
        values["shared_gate"] = dequantized(stored.shared_gate)[0]
    for key, value in values.items():
        if isinstance(value, Tensor):
            parts = views[key] if isinstance(views[key], list) else [views[key]]
            for part, rows in zip(parts, value.chunk(len(parts)), strict=True):
                part.copy_(rows)
    for (form, tensors), bank in zip(views["gate_up"], stored.routed, strict=True):
        first, down = (each.mT if form.transposed else each for each in tensors[:2])
        biases = tensors[2:] or [None, None]
        for expert in range(len(down)):
            own = (None if each is None else each[expert] for each in (first, down, *biases))
            _fill_expert(bank, expert, form.layout, *own)
    if stored.shared:
        to = views["shared"]
        _fill_expert(
            stored.shared, 0, to.layout, to.gate_up, to.down, to.gate_up_bias, to.down_bias
        )


def _fill_expert(bank: StoredBank, expert: int, layout: str, *views: Any) -> None:
    """`views` are gate and up, down, and their biases."""

    def roles(first: Any, down: Any) -> Sequence[Any]:
        if not isinstance(first, Tensor):
            return [*(first or [None] * len(bank.ups)), down]
        ups = (first[::2], first[1::2]) if layout == "interleaved" else first.chunk(len(bank.ups))
        return [*ups, down]

    stored = matrices(bank, expert)
    for matrix, weights, bias in zip(stored, roles(*views[:2]), roles(*views[2:]), strict=True):
        weights.copy_(dequantized(matrix))
        if "bias" in matrix.parts:
            bias.copy_(matrix.parts["bias"].read()[:, 0])


def _with_implementation(module: Any, name: str) -> Any:
    """Another module on the same tensors."""
    other = copy.deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})
    for each in other.modules():
        if hasattr(each, "is_concatenated"):
            each.config._experts_implementation = name
    return other


def _call(module: Any, batch: Batch) -> None:
    x, more = batch.x[None], [t[None] for t in (batch.types, batch.token_ids) if t is not None]
    with torch.no_grad():
        if hasattr(module, "shared_mlp"):  # Granite's decoder layer
            y = module.block_sparse_moe(x) + module.shared_mlp(x)
        else:
            y = module(x, *more)
    batch.out.copy_((y[0] if isinstance(y, tuple) else y).view_as(batch.out))
