"""moekern on one set of weights: the whole layer, and its stages."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

import moekern

from .. import _library
from .._check.oracle import ACTIVATIONS
from .gguf_weights import GgufMatrix
from .timing import Work
from .workload import DOWN_INPUT_SCALE, INPUT_SCALE, Batch, Call, Matrix, Weights

Alignment = tuple[Tensor, Tensor, Tensor]
_Result = TypeVar("_Result")

# Routing and aligning take a few µs, and in a shorter graph its own launch would weigh on them.
_SHORT_STAGE_CALLS = 16


def make_bank(
    weights: Weights,
    context: moekern.Context,
    experts: slice = slice(None),
    input_dtype: str | None = None,
) -> moekern.Bank:
    """The weights as the model's checkpoint lays them out, once repacked or packed.

    `input_dtype` is for those that Blocks takes.
    """
    shape = weights.shape
    layout, activation = ACTIVATIONS[shape.activation]
    options: dict[str, Any] = {"quantization": shape.form.quantization}

    def arrays(matrix: Matrix) -> list[Any]:
        """Its weights, scales and bias, as a Bank takes them."""
        bias = None if matrix.bias is None else matrix.bias[experts]
        stored: dict[str, Any] = {
            name: value[experts] if isinstance(value, Tensor) else value
            for name, value in matrix.stored.items()
        }
        if not shape.form.encoding:
            return [stored["values"], stored.get("scales"), bias]
        make: Callable[..., Any] = (
            partial(moekern.pack, context=context)
            if shape.form.is_packed
            else partial(moekern.Blocks, input_dtype=input_dtype)
        )
        rows = (
            [slice(shape.width), slice(shape.width, None)] if matrix.parts == 2 else [slice(None)]
        )
        parts: list[Any]
        if isinstance(matrix, GgufMatrix):
            parts = [make(part[experts], **stored) for part in matrix.values]
        elif shape.form.is_packed:
            parts = [make(**stored, rows=each) for each in rows]
        else:
            parts = [make(**stored)[:, each] for each in rows]
        if matrix.parts == 1:
            return [parts[0], None, bias]
        return [tuple(parts), None, _gate_and_up(bias)]

    first, down = arrays(weights.gate_up), arrays(weights.down)
    if layout == "interleaved" and (shape.form.scales or shape.form.encoding):
        layout = "gate_first"  # gate and up have blocks of scales or panels of their own
    if layout == "interleaved":
        first = [a if a is None else torch.stack(a.chunk(2, 1), 2).flatten(1, 2) for a in first]
    options.update(layout=layout, activation=moekern.Activation(**activation))
    if shape.per_tensor:
        static = torch.tensor([INPUT_SCALE, DOWN_INPUT_SCALE], device=weights.down.values.device)
        options.update(input_scale=static[:1], down_input_scale=static[1:])
    names = ("gate_up", "gate_up_scale", "gate_up_bias", "down", "down_scale", "down_bias")
    options.update(zip(names, first + down, strict=True))
    return moekern.Bank(**options)


def copy_bank(bank: moekern.Bank) -> moekern.Bank:
    """The same experts, in memory of their own."""

    def copy(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(copy, part))
        if isinstance(part, moekern.Packed):
            return moekern.Packed.stack([part])
        return part.clone() if isinstance(part, Tensor) else part

    return moekern.Bank(**{name: copy(part) for name, part in vars(bank).items()})


def bare_call(layer: moekern.Layer, work: Work) -> Work:
    """The C call that `work` makes on `layer`, with its arguments ready; gives its status."""
    with mock.patch.object(layer, "_launch") as made:
        work()
    workspace, args, stream = made.call_args.args
    # Plain words cost ctypes less than structs do.
    words = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)
    function = ctypes.cast(_library._functions()["layer_run"], words)
    return partial(function, layer._handle.opaque, workspace.opaque, args, stream, None)


class Library:
    def __init__(
        self, weights: Weights, context: moekern.Context, copies: Sequence[Weights] = ()
    ) -> None:
        self.weights = weights
        self.copies = [weights, *copies]  # by a batch's `copy`
        self._context = context
        self._routing = weights.shape.routing
        self._routing.update(bias=weights.bias, context=context)
        self._converted: dict[tuple[object, ...], Any] = {}

    def converted(self, convert: Callable[..., _Result], *options: Hashable) -> _Result:
        """`convert(weights, *options)`, made once: the weights in a peer's own layout."""
        return self._once(convert, self.weights, options)

    def converted_copies(self, convert: Callable[..., _Result], *options: Hashable) -> _Result:
        """`convert(copies, *options)`, made once."""
        return self._once(convert, self.copies, options)

    def _once(
        self, convert: Callable[..., _Result], source: object, options: Sequence[Hashable]
    ) -> _Result:
        key = convert, *options
        if key not in self._converted:
            self._converted[key] = convert(source, *options)
        result: _Result = self._converted[key]
        return result

    @cached_property
    def _bank(self) -> moekern.Bank:
        return make_bank(self.weights, self._context)

    @cached_property
    def _layer(self) -> moekern.Layer:
        return moekern.Layer(self._bank, **self._routing)

    @property
    def weight_bytes(self) -> int:
        """Of the experts' values as the layer holds them, with the scales that are packed."""
        parts: list[Any] = [*_gate_and_up(self._bank.gate_up), self._bank.down]
        return sum(part.nbytes for part in parts)

    def layer(self, tokens: int) -> tuple[Call, int]:
        """The layer as one call, and the bytes of its workspace."""
        layer = self._layer
        workspace = moekern.Workspace(layer.scratch_size(tokens), self._context)

        def call(batch: Batch) -> None:
            layer(batch.x, logits=batch.logits, out=batch.out, workspace=workspace)

        return call, workspace.bytes

    def plan(self, batch: Batch) -> str:
        return self._layer.plan(batch.x, logits=batch.logits)

    def without_binding(self, call: Call, batch: Batch) -> Work:
        return bare_call(self._layer, partial(call, batch))

    def eagerly(self, batch: Batch) -> None:
        """The call as most programs make it, with neither `out` nor a workspace."""
        self._layer(batch.x, logits=batch.logits)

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
        shape, bank, context = self.weights.shape, self._bank, self._context
        fp8 = shape.form.precision == "fp8"
        block_size = 16 if len(batch.x) * shape.top_k <= 16 * shape.experts else 64

        weights, ids = run("route", lambda: self.route(batch.logits))
        alignment = run("align", lambda: self.align(ids, block_size))
        x, x_scale = batch.x, None
        if fp8:
            quantize = partial(moekern.quantize, quantization=bank.quantization, context=context)
            x, x_scale = run("quantize", lambda: quantize(batch.x))

        def gemm(name: str, *arguments: Any, **options: Any) -> Any:
            """Repeats write into the first result, and so spend no time on zeroing a new one."""
            stage = partial(moekern.gemm, *arguments, alignment, block_size, context=context)
            return run(name, partial(stage, out=stage(**options), **options))

        (gate, up), scales = _gate_and_up(bank.gate_up), _gate_and_up(bank.gate_up_scale)
        activated = gemm(
            "gate_up",
            x,
            gate,
            up=up,
            x_scale=x_scale,
            weight_scale=scales[0],
            up_scale=scales[1],
            routes_per_row=shape.top_k,
            quantize_output=fp8,
            quantization="power_of_two" if bank.quantization == "power_of_two" else "groups",
        )
        hidden, hidden_scale = activated if fp8 else (activated, None)
        rows = gemm("down", hidden, bank.down, x_scale=hidden_scale, weight_scale=bank.down_scale)
        out: Tensor = run("combine", lambda: moekern.combine(rows, weights, context=context))
        return out


def _gate_and_up(fused: Any) -> Any:
    return fused.chunk(2, 1) if isinstance(fused, Tensor) else fused or (None, None)
