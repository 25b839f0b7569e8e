"""A real block on its device: copies of its layer, and batches of random tokens for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..._layer import Layer
from ..._workspace import Workspace
from ...checkpoint._load import make_layer
from ..runner import free_bytes
from ..timing import Work
from ..workload import Batch
from . import work
from .exact import block_output
from .source import WHOLE, Source

_POOL_TOKENS = 256  # from which small batches are chosen
_MOST_BATCHES = 16
_MOST_COPIES = 64
_CHECKED_ROWS = 8


def arrays(batch: Batch) -> dict[str, Any]:
    """What a layer with a router takes beside x."""
    tokens = {"token_types": batch.types, "token_ids": batch.token_ids}
    return {"out": batch.out, "router_input": batch.router_input, **tokens}


@dataclass(frozen=True)
class Routed:
    """Batches that have no expert in common, with the routes that the layer gives them."""

    batches: list[Batch]
    ids: list[Tensor]
    weights: list[Tensor]

    def turns(self, copies: int) -> list[Batch]:
        return [replace(batch, copy=copy) for copy in range(copies) for batch in self.batches]


class Block:
    """Calls take turns with enough copies of the weights to read `working_set` bytes a cycle."""

    def __init__(self, source: Source, layer: int, tokens: Sequence[int], working_set: int) -> None:
        self._source = source
        self.device, target = torch.device(source.context.device), source.target()
        self.stored = stored = source.read(layer, target)
        assert stored.routing
        self.routing, self.dtype = stored.routing, target.dtype or torch.bfloat16
        self.costs = work.Costs(stored, self.dtype)
        precisions = {work.precision_of(bank, self.dtype) for bank in work.banks(stored)}
        self.precision = "fp8" if "fp8" in precisions else precisions.pop()
        self.layers = [make_layer(stored, WHOLE, target, None, source.context, {})]
        self._route_pool(max(*tokens, _POOL_TOKENS))
        cycle = min(sum(self.costs.least_work(i)[0] for i in self.routed(n).ids) for n in tokens)
        self._wanted = math.ceil(working_set / cycle)
        self.copies = self.copies_of(self.costs.bytes)
        self.fills_cache = self.copies == self._wanted
        self.layers += self.more_layers(self.copies - 1)

    def copies_of(self, size: float) -> int:
        """How many to make of the same weights in a form of so many bytes."""
        room = free_bytes(self.device) // 4 // size
        return int(
            max(min(math.ceil(self._wanted * self.costs.bytes / size), _MOST_COPIES, room), 1)
        )

    def more_layers(self, count: int, input_dtype: str | None = None) -> list[Layer]:
        target, context = self._source.target(input_dtype), self._source.context
        self.stored.admit_to(target)
        return [make_layer(self.stored, WHOLE, target, None, context, {}) for _ in range(count)]

    def _route_pool(self, tokens: int) -> None:
        """A token's routes are the same in any batch."""
        random, layer = torch.Generator().manual_seed(0), self.layers[0]

        def normal(width: int) -> Tensor:
            return torch.randn(tokens, width, generator=random).to(self.device, self.dtype)

        self._x = normal(layer.hidden)
        self._more: dict[str, Any] = {}  # fields of Batch
        if self.routing.options["needs_router_input"]:
            self._more["router_input"] = normal(
                self.routing.routers[0].parts["values"].data.shape[1]
            )
        if "type_ranges" in self.routing.options:  # all are text
            self._more["types"] = torch.zeros(tokens, dtype=torch.int32, device=self.device)
        if table := self.routing.names.get("token_table"):
            ids = torch.randint(self.stored.tensors.shape(table)[0], (tokens,), generator=random)
            self._more["token_ids"] = ids.to(self.device, torch.int32)
        size = tokens, self.routing.options["top_k"]
        ids = torch.empty(size, dtype=torch.int32, device=self.device)
        weights = torch.empty(size, dtype=torch.float32, device=self.device)
        pool = Batch(self._x, torch.empty(0), torch.empty_like(self._x), **self._more)
        layer(pool.x, chosen_ids=ids, chosen_weights=weights, **arrays(pool))
        self._ids, self._weights = ids.cpu().long(), weights.cpu()

    def routed(self, tokens: int) -> Routed:
        found, taken = Routed([], [], []), set[int]()
        for start in range(0, len(self._x) - tokens + 1, tokens):
            rows = slice(start, start + tokens)
            experts = self.costs.loads(ids := self._ids[rows])
            if taken.isdisjoint(experts) and len(found.ids) < _MOST_BATCHES:
                taken.update(experts)
                x, more = self._x[rows].clone(), {k: v[rows].clone() for k, v in self._more.items()}
                found.batches.append(Batch(x, self._logits(rows), torch.empty_like(x), **more))
                found.ids.append(ids)
                found.weights.append(self._weights[rows])
        return found

    def _logits(self, rows: slice) -> Tensor:
        """Those that give a plain layer the same experts."""
        ids, count = self._ids[rows], self.layers[0].experts + self.stored.identity_experts
        chosen = self._weights[rows].clamp(min=1e-6).log()
        return (
            torch.full((len(ids), count), -100.0).scatter(1, ids.clamp(0), chosen).to(self.device)
        )

    def calls(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> list[Work]:
        workspace = Workspace(layers[0].scratch_size(len(batches[0].x)), self._source.context)
        return [
            partial(layers[batch.copy], batch.x, workspace=workspace, **arrays(batch))
            for batch in batches
        ]

    def exact(self, routed: Routed, rows: int = _CHECKED_ROWS) -> tuple[Tensor, Tensor]:
        """Some rows, spread over the batches: their places and their outputs."""
        x = torch.cat([batch.x for batch in routed.batches]).cpu()
        places = torch.linspace(0, len(x) - 1, min(rows, len(x))).round().long()
        ids, weights = (torch.cat(each)[places] for each in (routed.ids, routed.weights))
        return places, block_output(self.stored, x[places], ids, weights)

    def mean_work(self, routed: Routed) -> tuple[float, float, dict[str, float]]:
        """A call's experts in use, its least bytes, and its FLOPs by precision."""
        each = [self.costs.least_work(ids) for ids in routed.ids]
        names = {name for _, flops in each for name in flops}
        return (
            fmean(len(self.costs.loads(ids)) for ids in routed.ids),
            fmean(size for size, _ in each),
            {name: fmean(flops.get(name, 0) for _, flops in each) for name in names},
        )
