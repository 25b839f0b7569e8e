"""Times real models' recipes beside the plain layer: `python -m bench.recipes`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import moekern
import torch
from torch import Tensor

from .grid import Cell
from .library import Library
from .models import MODELS, Model, ModelWeights
from .reference import Expected, Reference
from .results import Ceilings
from .table import Options, Table, checked_us, parse_options
from .workload import DOWN_INPUT_SCALE, INPUT_SCALE, Batch, Matrix, Weights, make_weights


def _bank(weights: Weights, experts: slice = slice(None)) -> moekern.Bank:
    """The weights as the model's checkpoint lays them out, once repacked."""
    shape = weights.shape

    def arrays(matrix: Matrix) -> list[Tensor | None]:
        scales = matrix.scales
        if scales is not None and shape.per_tensor:
            scales = torch.unflatten(scales, 1, (matrix.parts, -1))[:, :, 0, 0].contiguous()
        return [a if a is None else a[experts] for a in (matrix.values, scales, matrix.bias)]

    first, down = arrays(weights.gate_up), arrays(weights.down)
    options: dict[str, Any] = {}
    if shape.activation == "relu2":
        options.update(layout="ungated", activation="relu2")
    if shape.activation == "gpt-oss":
        first = [a if a is None else torch.stack(a.chunk(2, 1), 2).flatten(1, 2) for a in first]
        activation = moekern.Activation(limit=7, alpha=1.702, up_offset=1)
        options.update(layout="interleaved", activation=activation)
    if shape.per_tensor:
        static = torch.tensor([INPUT_SCALE, DOWN_INPUT_SCALE], device=weights.down.values.device)
        options.update(input_scale=static[:1], down_input_scale=static[1:])
    names = ("gate_up", "gate_up_scale", "gate_up_bias", "down", "down_scale", "down_bias")
    options.update(zip(names, first + down, strict=True))
    return moekern.Bank(**options)


def _routing(weights: ModelWeights) -> dict[str, Any]:
    model, routed = weights.model, weights.model.routed
    routing: dict[str, Any] = {
        "top_k": routed.top_k,
        "score": model.score,
        "bias": weights.bias,
        "groups": routed.groups,
        "top_groups": routed.top_groups,
        "renormalize": model.renormalize,
        "scale": routed.scale,
    }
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
        self._banks = [_bank(bank) for bank in self.weights.banks]
        self._routing = _routing(self.weights)

    def _layer(self, call: int, with_router: bool) -> moekern.Layer:
        weights, routers = self.weights, self.weights.routers
        return moekern.Layer(
            self._banks,
            router=routers.values[call] if with_router else None,
            router_bias=routers.bias[call] if with_router and routers.bias is not None else None,
            router_settled=with_router,
            shared=_bank(weights.shared, slice(call, call + 1)) if weights.shared else None,
            shared_gate=weights.shared_gate,
            weighting=weights.model.routed.weighting,
            context=self._options.context,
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
    least_bytes = plain.least_bytes(tokens, reference.active_experts)
    add(us, (least_bytes, {plain.format: plain.flops(tokens)}))
    table.row(model.name, tokens, *figures)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(
        argv, "Checks and times real models' recipes.", list(MODELS), "1,8,64,512,4096"
    )
    print(f"{options.context.info.name}. Times are µs per call.")
    ceilings = None
    if options.device.type == "cuda":
        from .ceilings import measure_ceilings  # needs Triton, which comes with CUDA torch

        print(ceilings := measure_ceilings(options.device))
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
