"""Times the exchange on one device against its targets: `python -m bench.exchange`."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any

import moekern
import torch
from moekern.bench.grid import SHAPES, Cell, Shape
from moekern.bench.library import make_bank
from moekern.bench.table import Figures, Options, Table
from moekern.bench.timing import Verdict, Work, seconds_of_each
from moekern.bench.workload import Batch, make_batches, make_weights
from torch import Tensor

from .team import Team

SHAPE = SHAPES["dsv3-tp8"]
_TARGET_US = 15.0
_TARGET_TOKENS = 64  # the target holds up to here
_TARGET_SHARE = 0.8  # of a copy's bandwidth
_PACKING_TOKENS = 4096
_PACKING_ROUNDS = 9
_TRIP_BATCHES, _TRIP_CALLS = 4, 64
_GENERAL_PATH_TOKENS = 8  # up to here a layer without an exchange may be a single launch


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _mirrored_batches(shape: Shape, tokens: int, team: Team) -> list[list[Batch]]:
    """Each rank's. Their logits are rank 0's, turned by a rank's experts, so that all ranks get the
    same work and none waits for another that has more."""
    first = make_batches(Cell(shape, "uniform", tokens), [], team.device)
    share = shape.experts // len(team.ranks)
    return [
        [Batch(b.x.roll(rank, 1), b.logits.roll(rank * share, 1), b.out.clone()) for b in first]
        for rank in team.ranks
    ]


class _Output:
    def __init__(self, out: Tensor, expected: Tensor, exchange: moekern.Exchange | None) -> None:
        self._out, self._expected, self._exchange = out, expected, exchange

    def poison(self) -> None:
        self._out.fill_(torch.nan)

    def check(self) -> str | None:
        same = _same_bits(self._out, self._expected)  # this waits for the device
        if self._exchange:
            self._exchange.check()
        return None if same else "the output is not one rank's"


class _Trip(_Output):
    """A dispatch and its combine. In place of an expert, a route multiplies by its id plus one."""

    _exchange: moekern.Exchange

    def __init__(self, shape: Shape, batch: Batch, exchange: moekern.Exchange, first: int) -> None:
        self._first_expert = first
        self._weights, self._ids = moekern.route(batch.logits, **shape.routing)
        self._x = batch.x
        self._x_scale: Tensor | None = None
        if shape.form.precision == "fp8":
            self._x, self._x_scale = moekern.quantize(batch.x)
        self._received = exchange.empty_received(self._x)
        self._rows = batch.x.new_zeros(self._received.ids.numel(), shape.hidden)
        rows = self._results(self._x, self._x_scale, self._ids)
        super().__init__(batch.out, moekern.combine(rows, self._weights), exchange)

    def dispatch(self) -> None:
        self._exchange.dispatch(
            self._x, self._ids, self._weights, x_scale=self._x_scale, out=self._received
        )

    def combine(self) -> None:
        self._exchange.combine(self._rows, self._weights, out=self._out)

    def __call__(self) -> None:
        self.dispatch()
        self.combine()

    @staticmethod
    def _results(x: Tensor, x_scale: Tensor | None, ids: Tensor) -> Tensor:
        values = x.float()
        if x_scale is not None:
            values *= x_scale.repeat_interleave(x.shape[1] // x_scale.shape[1], 1)
        return (values[:, None] * (ids[..., None] + 1)).bfloat16().flatten(0, 1)

    def _results_here(self) -> Tensor:
        x, x_scale, ids, _, _ = self._received
        rows = self._results(x, x_scale, ids + self._first_expert)
        return rows.masked_fill_(ids.reshape(-1, 1) < 0, 0)

    def answer(self) -> None:
        """Works out the rows to combine. Every dispatch of the batch delivers the same."""
        self._rows.copy_(self._results_here())

    def poison(self) -> None:
        super().poison()
        self._received.x.view(torch.uint8).fill_(0xFF)

    def check(self) -> str | None:
        same, fault = _same_bits(self._results_here(), self._rows), super().check()
        return fault if same else "dispatches of the same tokens differ"

    def bytes_moved(self) -> tuple[int, int]:
        """Read and written by one rank's dispatch, and by its combine, without ids and weights."""
        payload = self._x.nbytes + (0 if self._x_scale is None else self._x_scale.nbytes)
        return 4 * payload, 3 * self._rows.nbytes + self._out.nbytes


class _All:
    def __init__(self, parts: Sequence[_Output]) -> None:
        self._parts = parts

    def poison(self) -> None:
        for part in self._parts:
            part.poison()

    def check(self) -> Verdict:
        return 0.0, next(filter(None, (part.check() for part in self._parts)), None)


def _trip_us(shape: Shape, tokens: int, team: Team, exchanges: Sequence[moekern.Exchange]) -> float:
    share = shape.experts // len(team.ranks)
    trips = [
        [_Trip(shape, batch, exchanges[rank], rank * share) for batch in own[:_TRIP_BATCHES]]
        for rank, own in enumerate(_mirrored_batches(shape, tokens, team))
    ]
    replay = team.record([list(islice(cycle(own), _TRIP_CALLS)) for own in trips])
    replay.once()
    for exchange in exchanges:
        exchange.check()
    every = [trip for own in trips for trip in own]
    for trip in every:
        trip.answer()
    return replay.checked_us(_All(every))


class _Layers:
    """A layer over the team, and each rank's share of it with no exchange."""

    def __init__(self, shape: Shape, team: Team, context: moekern.Context) -> None:
        self._team, self._context = team, context
        self._weights = make_weights(shape, team.device)
        self._share = shape.experts // len(team.ranks)

    def _layer(self, context: moekern.Context, starts: range, **options: Any) -> moekern.Layer:
        """With a bank for each step of `starts`."""
        banks = [make_bank(self._weights, context, slice(e, e + starts.step)) for e in starts]
        return moekern.Layer(banks, context=context, **self._weights.shape.routing, **options)

    def us(self, tokens: int, exchanges: Sequence[moekern.Exchange] = (), banks: int = 1) -> float:
        """Without `exchanges`, a rank folds its tokens' routes onto its own experts. With mirrored
        batches those are just the routes that it would have received."""
        team, shape = self._team, self._weights.shape
        folded = torch.arange(shape.experts, dtype=torch.int32, device=team.device) % self._share
        calls: list[list[Work]] = []
        outputs = []
        for rank, batches in enumerate(_mirrored_batches(shape, tokens, team)):
            context, first = team.contexts[rank], rank * self._share
            exchange = exchanges[rank] if exchanges else None
            own = {"ranks": len(team.ranks)} if exchange else {"expert_map": folded}
            starts = range(first, first + self._share, self._share // banks)
            layer = self._layer(context, starts, **own)
            whole = self._layer(
                self._context,
                range(0, shape.experts, shape.experts),
                expert_map=None if exchange else folded + first,
            )
            workspace = moekern.Workspace(layer.scratch_size(tokens, exchange=exchange), context)
            call = partial(layer, workspace=workspace, exchange=exchange)
            calls.append([partial(call, b.x, logits=b.logits, out=b.out) for b in batches])
            outputs += [_Output(b.out, whole(b.x, logits=b.logits), exchange) for b in batches]
        return team.record(calls).checked_us(_All(outputs))


def _judged(us: float | None, tokens: int) -> Figures:
    return us, us < _TARGET_US if us is not None and tokens <= _TARGET_TOKENS else None


def _less(us: float | None, other: float | None) -> float | None:
    return None if us is None or other is None else us - other


def _alone(options: Options, shapes: Sequence[Shape]) -> Table:
    print(f"\nDispatch and combine alone, on two ranks. The target is under {_TARGET_US:g} µs.")
    table, team = Table([("payload", 7), ("tokens", 6), ("µs", 8), ("met", 6)]), Team(options, 2)

    def set_up(shape: Shape) -> Callable[[int], Figures]:
        exchanges = team.exchanges(shape, max(options.tokens))
        return lambda n: _judged(table.time("trip", _trip_us, shape, n, team, exchanges), n)

    for shape in shapes:
        table.sweep([shape.format], options.tokens, partial(set_up, shape))
    return table


def _in_layer(options: Options, shapes: Sequence[Shape]) -> Table:
    print(
        f"\nThe layer on two ranks, less the same routes run locally. The target is under "
        f"{_TARGET_US:g} µs added.\nAs two banks, local experts cannot take the one-launch kernel."
    )
    titles = ("format", "tokens", "exchange", "local", "added", "met", "two banks", "added")
    table, team = Table([(title, 9) for title in titles]), Team(options, 2)

    def figures(exchanges: Sequence[moekern.Exchange], layers: _Layers, tokens: int) -> Figures:
        us = table.time("exchange", layers.us, tokens, exchanges)
        local, general = table.time("local", layers.us, tokens), None
        if tokens <= _GENERAL_PATH_TOKENS:
            general = table.time("two banks", partial(layers.us, tokens, banks=2))
        return us, local, *_judged(_less(us, local), tokens), general, _less(us, general)

    def set_up(shape: Shape) -> Callable[[int], Figures]:
        exchanges = team.exchanges(shape, max(options.tokens))
        return partial(figures, exchanges, _Layers(shape, team, options.context))

    for shape in shapes:
        table.sweep([shape.format], options.tokens, partial(set_up, shape))
    return table


def _copies(moved: int, device: torch.device) -> list[Work]:
    """Two ways to read and write so many bytes: the driver's, and a kernel."""
    source, target = torch.rand(2, moved // 8, device=device)
    return [partial(target.copy_, source), partial(torch.neg, source, out=target)]


def _time_packing(table: Table, shape: Shape, team: Team) -> None:
    batch = make_batches(Cell(shape, "uniform", _PACKING_TOKENS), [], team.device)[0]
    trip = _Trip(shape, batch, team.exchanges(shape, _PACKING_TOKENS)[0], 0)
    trip()
    trip.answer()
    trip.poison()
    moved = trip.bytes_moved()
    # The steps must alternate, so each is timed by events of its own, and the copies likewise.
    calls: list[Work] = [trip.dispatch, trip.combine]
    calls += [copy for size in moved for copy in _copies(size, team.device)]
    seconds = seconds_of_each(calls * _PACKING_ROUNDS, team.device)
    if fault := trip.check():
        raise ArithmeticError(fault)
    us = [1e6 * median(seconds[index :: len(calls)]) for index in range(len(calls))]
    for step, size, own, copy in zip(
        ("dispatch", "combine"), moved, us[:2], (min(us[2:4]), min(us[4:])), strict=True
    ):
        figures = size / 1e6, own, size / own / 1e6, size / copy / 1e6, 100 * copy / own
        table.row([shape.format, step, *figures, copy / own >= _TARGET_SHARE])


def _packing(options: Options, shapes: Sequence[Shape]) -> Table:
    print(
        f"\nPacking and unpacking {_PACKING_TOKENS} tokens on one rank, beside a copy that reads "
        f"and writes as much.\nThe target is {_TARGET_SHARE:.0%} of its bandwidth."
    )
    titles = ("payload", "step", "MB", "µs", "TB/s", "copy", "%", "met")
    table, team = Table([(title, 8) for title in titles]), Team(options, 1)
    for shape in shapes:
        with table.attempt(shape.format):
            _time_packing(table, shape, team)
    return table


_PARTS: dict[str, Callable[[Options, Sequence[Shape]], Table]] = {
    "alone": _alone,
    "layer": _in_layer,
    "packing": _packing,
}


def main(argv: Sequence[str] | None = None) -> int:
    # Ranks that are streams wait for each other, so they must not share a hardware queue.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    description = "Checks and times the exchange."
    options = Options(argv, description, _PARTS, "1,4,8,16,32,64", ("fp8", "bf16"))
    print(
        f"H {SHAPE.hidden}, I {SHAPE.width}, {SHAPE.experts} experts, top-{SHAPE.top_k}.\n"
        "Exact mode. Ranks share the device equally. Tokens are those of each rank."
    )
    shapes = [replace(SHAPE, format=name) for name in options.formats]
    tables = [_PARTS[name](options, shapes) for name in options.names]
    return int(any(table.failed for table in tables))


if __name__ == "__main__":
    sys.exit(main())
