"""A Layer that follows a transformers block: it looks at the block before each call."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._compiled import outside_graph
from .._context import Context
from .._exchange import Exchange
from .._families import Arguments
from .._graphs import capturing
from .._layer import BorrowingLayer, Layer, _kept
from .._linear import linear
from .._routing import Recipe
from .._stages import route
from .._workspace import Workspace
from ._banks import bank_of, copied, lie_ready, routed
from ._layers import context_of, cpu_context
from ._reader import Experts, read_block
from ._refusals import DENSE
from ._snapshot import Snapshot

_ONLY_FLOAT32 = ("bias", "expert_scales")
_NOT_PLAIN = {"needs_router_input", "identity_experts", "type_ranges"}

# Blocks that have given a layer. One whose forward is replaced after that is taken to call it.
_served: weakref.WeakSet[Any] = weakref.WeakSet()


def layer_from_block(block: Any, **options: Any) -> Layer:
    """A Layer that computes `block`, router and shared expert included, as it is at each call.

    For Gemma-4 and Granite's shared variant, `block` is the decoder layer. `options` are further
    keywords of Layer, and replace the block's. docs/models.md says what each family's calls take.
    """
    layer = BlockLayer(block, options)
    _served.add(block)
    return layer


class _Reading:
    """The block as keywords of Layer, for the time of one call."""

    def __init__(self, block: Any, options: Arguments) -> None:
        is_replaced = isinstance(block, nn.Module) and "forward" in vars(block) and block in _served
        arguments, self.whole = read_block(block, with_forward=not is_replaced)
        self.experts: list[Experts] = [] if "gate_up" in options else arguments["gate_up"]
        self.weight = arguments["gate_up"][0].tensors[0]
        self.lie_ready = all(lie_ready(*each) for each in self.experts)
        self.copies: list[tuple[Tensor, Tensor]] = []  # each a destination and its source
        for key in {"router", *_ONLY_FLOAT32} & arguments.keys() - options.keys():
            arguments[key] = self._joined(arguments[key], key in _ONLY_FLOAT32)
        self._arguments = arguments | options
        self.routes_plainly = not options and not arguments.keys() & _NOT_PLAIN

    def _joined(self, value: Any, in_float32: bool) -> Any:
        parts = value if isinstance(value, list) else [value]
        if value is None or (len(parts) == 1 and (value.dtype == torch.float32 or not in_float32)):
            return value
        with torch.inference_mode(False):  # so that any later call may write it
            parts = [part.detach() for part in parts]
            joined = torch.cat([part.float() if in_float32 else part for part in parts])
            places = torch.split(joined, [len(part) for part in parts])
            self.copies += zip(places, parts, strict=True)
        return joined

    def arguments(self, context: Context, chosen: Tensor | None = None) -> Arguments:
        banks = [bank_of(f, copied(f, own, context, None, chosen)) for f, own in self.experts]
        return self._arguments | {"context": context} | ({"gate_up": banks} if banks else {})

    def run_routed_only(self, x: Tensor, out: Any, context: Context) -> Any:
        """The layer's stages in turn, which give its bits, so as to copy few of its experts."""
        own = self._arguments
        logits = linear(x, own["router"], own.get("router_bias"), dtype="float32", context=context)
        recipe = {key: own[key] for key in own.keys() & Recipe.__optional_keys__}
        weights, ids = route(logits, own["top_k"], ids_dtype="int64", context=context, **recipe)
        chosen, ids = routed(ids, len(self.weight))
        arguments = self.arguments(context, chosen)
        for key in ("router", "router_bias", "top_k", *recipe):
            arguments.pop(key, None)
        return BorrowingLayer(**arguments)(x, ids=ids, weights=weights, out=out)


class _State:
    """A layer on the block's tensors, which may run only while the snapshot holds."""

    def __init__(self, reading: _Reading, arguments: Arguments) -> None:
        self.layer = BorrowingLayer(**arguments)
        self.snapshot = Snapshot(reading.whole.modules)
        self.copies = reading.copies
        self.is_reusable = reading.lie_ready and not reading.whole.is_volatile


class BlockLayer(BorrowingLayer):
    """Its own handle only names it to torch.compile; calls run on the layer of its state."""

    def __init__(self, block: Any, options: Arguments) -> None:
        self._block = block
        self._chosen_context: Context | None = options.pop("context", None)
        self._options = options
        reading = _Reading(block, options)
        arguments = reading.arguments(self._chosen_context or context_of(reading.weight))
        super().__init__(**arguments)
        self._state = _State(reading, arguments)
        self._arrays = _kept(value for key, value in options.items() if key != "load")

    @property
    def _arrays(self) -> list[Any]:
        """What a compiled graph takes as inputs, so that it notices when they move or change."""
        tensors = (*self._block.parameters(), *self._block.buffers())
        return self._given + [t.detach() for t in tensors if type(t) in DENSE and not t.is_meta]

    @_arrays.setter
    def _arrays(self, given: list[Any]) -> None:
        self._given = given

    @property
    def context(self) -> Context:
        self._context = self._current().layer.context
        return self._context

    @property
    def experts(self) -> int:
        return self._current().layer.experts

    @property
    def hidden(self) -> int:
        return self._current().layer.hidden

    @property
    def top_k(self) -> int | None:
        return self._current().layer.top_k

    def scratch_size(
        self, tokens: int, top_k: int | None = None, exchange: Exchange | None = None
    ) -> int:
        return self._current(None, exchange).layer.scratch_size(tokens, top_k, exchange)

    def plan(self, x: Any, *, out: Any = None, **arrays: Any) -> str:
        return self._current().layer.plan(x, out=out, **arrays)

    def _follow(self, x: Any, inputs: Any, out: Any, workspace: Any, exchange: Any) -> Any:
        state = self._current(workspace, exchange)
        if graph := capturing(state.layer._device.current_stream()):
            # It may be replayed after the block has let go of these.
            graph.kept.update([state, *(tensor.detach() for tensor in state.snapshot.tensors())])
        if state.is_reusable:
            for destination, source in state.copies:
                destination.copy_(source)
            return state.layer._run(x, inputs, out, workspace, exchange)
        reading, context = _Reading(self._block, self._options), state.layer.context
        is_plain = isinstance(x, Tensor) and all(v is None for v in (*inputs, workspace, exchange))
        if is_plain and reading.routes_plainly and not reading.lie_ready:
            return reading.run_routed_only(x, out, context)
        arguments = reading.arguments(context)  # keeps the copies alive through the call
        return BorrowingLayer(**arguments)._run(x, inputs, out, workspace, exchange)

    _run = outside_graph(_follow, "moekern compiles no exchange, and only tensors")

    def _current(self, workspace: Any = None, exchange: Exchange | None = None) -> _State:
        state = self._state
        context = state.layer.context
        if state.snapshot.holds() and context is self._context_like(context, workspace, exchange):
            return state
        reading = _Reading(self._block, self._options)
        context = self._context_like(context_of(reading.weight), workspace, exchange)
        state = self._state = _State(reading, reading.arguments(context))
        return state

    def _context_like(self, context: Context, workspace: Any, exchange: Any) -> Context:
        """On the CPU it goes by torch's thread count, unless the call brings one of its own."""
        if self._chosen_context or context.device != "cpu":
            return self._chosen_context or context
        if isinstance(workspace, Workspace) and workspace._context.device == "cpu":
            return workspace._context
        return cpu_context() if exchange is None else self._context  # as `context` gave it last
