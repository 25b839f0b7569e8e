"""Times real models' recipes beside the plain layer: `python -m bench.recipes`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from moekern.bench.grid import Cell
from moekern.bench.library import Library
from moekern.bench.reference import Expected
from moekern.bench.report import ratio
from moekern.bench.results import Ceilings
from moekern.bench.table import Figures, Options, Table
from moekern.bench.timing import Replay
from moekern.bench.workload import Batch, make_weights

from .models import MODELS, Model, ModelLayers, ModelWeights


class _Layers:
    """A model's layer for each call of a replay, and the plain layer."""

    def __init__(
        self, model: Model, options: Options, table: Table, ceilings: Ceilings | None
    ) -> None:
        self._options, self._table, self._ceilings = options, table, ceilings
        calls = Cell(model.routed, "uniform", min(options.tokens)).calls
        self._weights = ModelWeights(model, calls, options.device)
        self._plain = Library(make_weights(model.plain, options.device), options.context)
        self._layers = ModelLayers(self._weights, options.context)

    def _recipe_us(self, batches: Sequence[Batch], expected: Expected, with_router: bool) -> float:
        calls, _ = self._layers.calls(batches, with_router)
        return Replay(calls, self._options.device).checked_us(expected)

    def __call__(self, tokens: int) -> Figures:
        weights, ceilings = self._weights, self._ceilings
        batches = weights.make_batches(tokens)
        routes = weights.routes(batches)
        expected = weights.expected(batches, routes)
        for what, with_router in (("from logits", False), ("with the router", True)):
            us = self._table.time(what, self._recipe_us, batches, expected, with_router)
            work = weights.least_work(routes, tokens, with_router)
            floor = ceilings.floor_us(*work) if ceilings else None
            yield from (us, floor, ratio(us, floor))
        experts = weights.model.plain.experts
        batches = [replace(b, logits=b.logits[:, :experts].contiguous()) for b in batches]
        plain = self._table.time_layer(self._plain, batches, ceilings)
        yield from (plain.passed_us, plain.floor_us, ratio(plain.passed_us, plain.floor_us))


def main(argv: Sequence[str] | None = None) -> int:
    options = Options(argv, "Checks and times real models' recipes.", MODELS, "1,8,64,512,4096")
    ceilings = options.print_ceilings()
    print("The plain layer has the routed (text) experts' shape, with SwiGLU and nothing added.\n")
    columns = [("model", 17), ("tokens", 6)]
    for variant in ("from logits", "with router", "plain"):
        columns += [(variant, 13), ("floor", 8), ("/floor", 6)]
    table = Table(columns)
    for name in options.names:
        set_up = partial(_Layers, MODELS[name], options, table, ceilings)
        table.sweep([name], options.tokens, set_up)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
