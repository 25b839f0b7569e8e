"""moekern on one set of weights: the whole layer, and its stages."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar
from unittest import mock

import moekern
from moekern import _library
from torch import Tensor

from .timing import Work
from .workload import Batch, Call, Weights

Alignment = tuple[Tensor, Tensor, Tensor]
_Result = TypeVar("_Result")

# Routing and aligning take a few µs, and in a shorter graph its own launch would weigh on them.
_SHORT_STAGE_CALLS = 16


class Library:
    def __init__(self, weights: Weights, context: moekern.Context) -> None:
        self.weights = weights
        self._context = context
        shape = weights.shape
        self._routing: dict[str, Any] = {
            "top_k": shape.top_k,
            "score": shape.score,
            "bias": weights.bias,
            "groups": shape.groups,
            "top_groups": shape.top_groups,
            "scale": shape.scale,
            "context": context,
        }

    def layer(self, tokens: int) -> tuple[Call, int]:
        """The layer as one call, and the bytes of its workspace."""
        gate_up, down = self.weights.gate_up, self.weights.down
        layer = moekern.Layer(
            gate_up.values, down.values, gate_up.scales, down.scales, **self._routing
        )
        workspace = moekern.Workspace(layer.scratch_size(tokens), self._context)

        def call(batch: Batch) -> None:
            layer(batch.x, logits=batch.logits, out=batch.out, workspace=workspace)

        return call, workspace.bytes

    @staticmethod
    def without_binding(call: Call, batch: Batch) -> Work:
        """The C call that `call` makes for `batch`, with its arguments ready; gives its status."""
        with mock.patch("moekern._layer.call") as made:
            call(batch)
        name, layer, workspace, args, stream = made.call_args.args
        # Plain words cost ctypes less than structs do.
        words = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)
        function = ctypes.cast(_library._functions()[name], words)
        return partial(function, layer.opaque, workspace.opaque, ctypes.byref(args), stream, None)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return moekern.route(logits, **self._routing)

    def align(self, ids: Tensor, block_size: int) -> Alignment:
        return moekern.align(ids, self.weights.shape.experts, block_size, context=self._context)

    def run_stages(self, batches: Sequence[Batch]) -> dict[str, list[Work]]:
        """Fills each batch's output stage by stage, and gives the calls to repeat each stage."""
        stages: dict[str, list[Work]] = {}

        def run(name: str, work: Callable[[], _Result]) -> _Result:
            stages.setdefault(name, []).append(work)
            return work()

        for batch in batches:
            batch.out.copy_(self._chain(batch, run))
        for name in ("route", "align"):
            stages[name] = list(islice(cycle(stages[name]), _SHORT_STAGE_CALLS))
        return stages

    def _chain(self, batch: Batch, run: Callable[[str, Work], Any]) -> Tensor:
        shape, gate_up, down = self.weights.shape, self.weights.gate_up, self.weights.down
        fp8 = shape.format == "fp8"
        block_size = 16 if len(batch.x) * shape.top_k <= 16 * shape.experts else 64

        weights, ids = run("route", lambda: self.route(batch.logits))
        alignment = run("align", lambda: self.align(ids, block_size))
        x, x_scale = batch.x, None
        if fp8:
            x, x_scale = run("quantize", lambda: moekern.quantize(batch.x, context=self._context))
        gemm = partial(
            moekern.gemm, alignment=alignment, block_size=block_size, context=self._context
        )
        gate, up = gate_up.values.chunk(2, 1)
        scales = (None, None) if gate_up.scales is None else gate_up.scales.chunk(2, 1)
        activated = run(
            "gate_up",
            lambda: gemm(
                x,
                gate,
                up=up,
                x_scale=x_scale,
                weight_scale=scales[0],
                up_scale=scales[1],
                routes_per_row=shape.top_k,
                quantize_output=fp8,
            ),
        )
        hidden, hidden_scale = activated if fp8 else (activated, None)
        rows = run(
            "down",
            lambda: gemm(hidden, down.values, x_scale=hidden_scale, weight_scale=down.scales),
        )
        out: Tensor = run("combine", lambda: moekern.combine(rows, weights, context=self._context))
        return out
