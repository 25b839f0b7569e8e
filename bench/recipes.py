"""Times real models' recipes beside the plain layer: `python -m bench.recipes`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import moekern
import torch
from moekern.bench.grid import Cell
from moekern.bench.library import Library, make_bank
from moekern.bench.reference import Expected, Reference
from moekern.bench.results import Ceilings
from moekern.bench.workload import Batch, make_weights

from .models import MODELS, Model, ModelWeights
from .table import Options, Table, checked_us, parse_options, print_ceilings


def _routing(weights: ModelWeights) -> dict[str, Any]:
    model, routed = weights.model, weights.model.routed
    routing = routed.routing
    routing.update(score=model.score, bias=weights.bias, renormalize=model.renormalize)
    if model.types > 1:
        starts = range(0, model.logits, routed.experts)
        routing["type_ranges"] = [range(start, start + routed.experts) for start in starts]
    if model.redundant:
        routing["replica_slots"] = weights.replica_slots
        routing["replica_counts"] = weights.replica_counts
        routing["load"] = torch.zeros_like(weights.replica_counts)
    return routing


class _Layers:
    """A model's layer for each call of a replay, and the plain layer."""

    def __init__(self, model: Model, options: Options) -> None:
        self._options = options
        calls = Cell(model.routed, "uniform", min(options.tokens)).calls
        self.weights = ModelWeights(model, calls, options.device)
        self.plain = Library(make_weights(model.plain, options.device), options.context)
        self._banks = [make_bank(bank, options.context) for bank in self.weights.banks]
        self._routing = _routing(self.weights)

    def _layer(self, call: int, with_router: bool) -> moekern.Layer:
        weights, routers, context = self.weights, self.weights.routers, self._options.context
        own = slice(call, call + 1)
        return moekern.Layer(
            self._banks,
            router=routers.values[call] if with_router else None,
            router_bias=routers.bias[call] if with_router and routers.bias is not None else None,
            router_settled=with_router,
            shared=make_bank(weights.shared, context, own) if weights.shared else None,
            shared_gate=weights.shared_gate,
            weighting=weights.model.routed.weighting,
            context=context,
            **self._routing,
        )

    def recipe_us(self, batches: Sequence[Batch], expected: Expected, with_router: bool) -> float:
        layers = [self._layer(call, with_router) for call in range(len(batches))]
        scratch = layers[0].scratch_size(len(batches[0].x))
        workspace = moekern.Workspace(scratch, self._options.context)
        calls = [
            partial(
                layer,
                batch.x,
                logits=None if with_router else batch.logits,
                token_types=batch.types,
                out=batch.out,
                workspace=workspace,
            )
            for layer, batch in zip(layers, batches, strict=True)
        ]
        return checked_us(calls, expected, self._options.device)

    def plain_us(self, batches: Sequence[Batch], reference: Reference) -> float:
        call, _ = self.plain.layer(len(batches[0].x))
        return checked_us([partial(call, b) for b in batches], reference, self._options.device)


def _measure(table: Table, layers: _Layers, tokens: int, ceilings: Ceilings | None) -> None:
    model = layers.weights.model
    place = f"{model.name} at {tokens}"
    batches = layers.weights.make_batches(tokens)
    expected = layers.weights.expected(batches)
    figures = []

    def add(us: float | None, work: tuple[float, Mapping[str, float]]) -> None:
        floor = ceilings.floor_us(*work) if ceilings else None
        figures.extend([us, floor, us / floor if us and floor else None])

    for what, with_router in (("from logits", False), ("with the router", True)):
        us = table.time(
            f"{place}, {what}", partial(layers.recipe_us, batches, expected, with_router)
        )
        add(us, layers.weights.least_work(expected, tokens, with_router))

    plain = model.plain
    batches = [replace(b, logits=b.logits[:, : plain.experts].contiguous()) for b in batches]
    reference = Reference(layers.plain.weights, batches)
    us = table.time(f"{place}, plain", partial(layers.plain_us, batches, reference))
    add(us, plain.least_work(tokens, reference.active_experts))
    table.row(model.name, tokens, *figures)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(
        argv, "Checks and times real models' recipes.", list(MODELS), "1,8,64,512,4096"
    )
    ceilings = print_ceilings(options)
    print("The plain layer has the routed (text) experts' shape, with SwiGLU and nothing added.\n")
    columns = [("model", 17), ("tokens", 6)]
    for variant in ("from logits", "with router", "plain"):
        columns += [(variant, 13), ("floor", 8), ("/floor", 6)]
    table = Table(columns)
    for name in options.names:
        with table.attempt(name):
            layers = _Layers(MODELS[name], options)
            for tokens in options.tokens:
                with table.attempt(f"{name} at {tokens}"):
                    _measure(table, layers, tokens, ceilings)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
