"""Experts spread over ranks."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, Self

from . import _abi
from ._arrays import (
    Array,
    ArrayT,
    dtype_code,
    empty,
    optional_view,
    output_view,
    shape_of,
    view,
)
from ._context import Context, checked_context
from ._errors import INT_MAX, Error, choice, integer, real
from ._foreign import takes_dlpack
from ._library import Owner, call, sized
from ._stages import describe_combine
from ._transports import AllToAll, Callback
from ._weights import scale_count

_MODES = {"exact": _abi.EXCHANGE_EXACT, "lean": _abi.EXCHANGE_LEAN}
_COUNTS = {"fixed": _abi.COUNTS_FIXED, "exact": _abi.COUNTS_EXACT}
_TRANSPORTS = {"peer_memory": _abi.TRANSPORT_PEER_MEMORY, "nccl": _abi.TRANSPORT_NCCL}
_FLOATS = ("bfloat16", "float16", "float32")
_CARD_BYTES = ctypes.sizeof(_abi.ExchangeCard)


class Received(NamedTuple, Generic[ArrayT]):
    """What a dispatch delivers: rows without gaps, by sender and then in the sender's order."""

    x: ArrayT  # [N, H]; the rows that are left over are not written
    x_scale: ArrayT | None  # float32 [N, payload_scales]
    ids: ArrayT  # int32 [N, k], counted from this rank's first expert, or -1
    weights: ArrayT  # float32 [N, k]
    counts: ArrayT  # int32 [ranks], the rows from each


class Exchange(Owner):
    """One rank's end of an exchange of up to `capacity` tokens a step. Expert e of the `experts`
    is at rank e // (experts // ranks). Carry every rank's `card` to all ranks, and `connect`.

    `transport` is "peer_memory", "nccl" (`nccl_comm` may be the address of an ncclComm_t), or a
    function `(send, receive, timeout)`. That gets two lists with a uint8 array for each rank, which
    are valid during the call only. It must give up after `timeout` seconds, and what it raises
    comes out of the step.

    Results come back in `dtype`. Tokens go out in it too, unless `payload` is "float8_e4m3fn": each
    then has `payload_scales` scales, by default one for each 128 values. docs/exchange.md describes
    `mode`, `counts` and `route_capacity`.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        experts: int,
        top_k: int,
        hidden: int,
        capacity: int,
        *,
        context: Context,
        transport: Literal["peer_memory", "nccl"] | AllToAll = "peer_memory",
        dtype: object = "bfloat16",
        payload: object = None,
        payload_scales: int | None = None,
        mode: Literal["exact", "lean"] = "exact",
        counts: Literal["fixed", "exact"] = "fixed",
        route_capacity: int | None = None,
        nccl_comm: int | None = None,
        timeout: float = 30.0,
    ) -> None:
        device = checked_context(context)._device
        options = sized(
            _abi.ExchangeOptions,
            ranks=integer("ranks", ranks, 1, _abi.MAX_EXCHANGE_RANKS),
            rank=integer("rank", rank, 0, ranks - 1),
            experts=integer("experts", experts, 1, _abi.MAX_EXPERTS),
            top_k=integer("top_k", top_k, 1, _abi.MAX_TOP_K),
            hidden=integer("hidden", hidden, 1, _abi.MAX_WIDTH),
            capacity=integer("capacity", capacity, 1, _abi.MAX_TOKENS),
            dtype=dtype_code("dtype", dtype, *_FLOATS),
            mode=choice("mode", mode, _MODES),
            counts=choice("counts", counts, _COUNTS),
            timeout_ms=_milliseconds(timeout),
        )
        if payload is not None:
            options.payload = dtype_code("payload", payload, *_FLOATS, "float8_e4m3fn")
        if payload_scales is not None:
            options.payload_scales = integer("payload_scales", payload_scales, 0, _abi.MAX_WIDTH)
        elif options.payload == _abi.DTYPE_F8_E4M3:
            options.payload_scales = scale_count(options.hidden)
        if route_capacity is not None:
            options.route_capacity = integer("route_capacity", route_capacity, 1, INT_MAX)
        if nccl_comm is not None:
            options.nccl_comm = integer("nccl_comm", nccl_comm, 1, 2**64 - 1)
        self._callback = callback = None
        if callable(transport):
            self._callback = callback = Callback(transport, options.ranks, device)
            options.transport = _abi.TRANSPORT_CALLBACK
            options.all_to_all, options.user = callback.function, callback.user
        elif isinstance(transport, str) and transport in _TRANSPORTS:
            options.transport = _TRANSPORTS[transport]
        else:
            raise Error(
                f"transport is {transport!r}; it must be 'peer_memory', 'nccl' or a function"
            )
        card = _abi.ExchangeCard()
        super().__init__("exchange", device, context._handle, options, memory=callback, also=[card])
        self._options = options
        self._card = bytes(card)

    @property
    def card(self) -> bytes:
        return self._card

    def connect(self, cards: Sequence[bytes]) -> None:
        """`cards` has that of each rank, in their order."""
        connect([self], cards)

    @takes_dlpack
    def dispatch(
        self,
        x: ArrayT,
        ids: Array,
        weights: Array,
        *,
        x_scale: Array | None = None,
        out: Received[ArrayT] | None = None,
    ) -> Received[ArrayT]:
        """Takes each row of `x` [T, H] once to each rank that has one of its `ids` [T, k].

        The result has ranks * capacity rows, which always suffice; `out` may have any number.
        The next step must be `combine`.
        """
        device = self._device
        args = sized(
            _abi.DispatchArgs,
            input=view("x", x, 2, device),
            input_scales=optional_view("x_scale", x_scale, 2, device),
            ids=view("ids", ids, 2, device),
            weights=view("weights", weights, 2, device),
        )
        if out is None:
            out = self.empty_received(x)
        elif not isinstance(out, Received):
            raise Error(f"out has type {type(out).__name__}; it must be a Received")
        args.received = output_view("out.x", out.x, 2, device)
        if out.x_scale is not None:
            args.received_scales = output_view("out.x_scale", out.x_scale, 2, device)
        args.received_ids = output_view("out.ids", out.ids, 2, device)
        args.received_weights = output_view("out.weights", out.weights, 2, device)
        args.received_counts = output_view("out.counts", out.counts, 1, device)
        self._step("exchange_dispatch", self._handle, args, device.current_stream())
        return out

    @takes_dlpack
    def empty_received(self, x: ArrayT, rows: int | None = None) -> Received[ArrayT]:
        """An `out` for dispatches of arrays like `x`, by default of ranks * capacity rows."""
        shape_of("x", x, 2)
        options = self._options
        rows = options.ranks * options.capacity if rows is None else rows
        rows, scales = integer("rows", rows, 0, _abi.MAX_EXCHANGE_ROWS), options.payload_scales
        return Received(
            empty(x, (rows, options.hidden)),
            empty(x, (rows, scales), "float32") if scales else None,
            empty(x, (rows, options.top_k), "int32"),
            empty(x, (rows, options.top_k), "float32"),
            empty(x, (options.ranks,), "int32"),
        )

    @takes_dlpack
    def combine(
        self,
        rows: ArrayT,
        weights: Array,
        ids: Array | None = None,
        *,
        identity_experts: int = 0,
        x: Array | None = None,
        shared: Array | None = None,
        shared_weights: Array | None = None,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """`moekern.combine` for the tokens of the last dispatch, by their `weights` [T, k].

        `rows` are this rank's results for what it received: [N * k, H] as `gemm` gives them, or
        in lean mode [N, H] as a Layer does. `ids` are needed only to tell identity experts.
        """
        device, experts = self._device, None if ids is None else self._options.experts
        terms = (identity_experts, x, shared, shared_weights)
        args, out = describe_combine(device, rows, weights, ids, experts, *terms, out)
        self._step("exchange_combine", self._handle, args, device.current_stream())
        return out

    @takes_dlpack
    def sum(self, load: ArrayT, *, out: ArrayT | None = None) -> ArrayT:
        """The sum over ranks of the integers `load`, [E] or [layers, E]. `out` may be `load`."""
        device, shape = self._device, shape_of("load", load, 1, 2)
        args = sized(_abi.SumArgs, input=view("load", load, len(shape), device))
        out = empty(load, shape) if out is None else out
        args.output = output_view("out", out, len(shape), device)
        self._step("exchange_sum", self._handle, args, device.current_stream())
        return out

    def check(self) -> None:
        """Raises the failure, if the work done so far has met one. Wait for the stream first."""
        call("exchange_status", self._handle)

    def close(self) -> None:
        """Waits for the device and frees the buffers, whatever became of the peers."""
        if self._finalizer.detach():
            call("exchange_destroy", self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, name: str, *arguments: Any) -> None:
        try:
            call(name, *arguments)
        finally:
            if self._callback is not None:
                self._callback.raise_failure()


def checked_exchange(name: str, exchange: object) -> Exchange:
    if not isinstance(exchange, Exchange):
        raise Error(f"{name} has type {type(exchange).__name__}; it must be an Exchange")
    return exchange


def connect(exchanges: Sequence[Exchange], cards: Sequence[bytes] | None = None) -> None:
    """Connects all the ranks that this thread drives. `cards` has that of every rank, in their
    order, and may be left out if `exchanges` are all the ranks."""
    own = [checked_exchange(name, each) for name, each in _entries("exchanges", exchanges)]
    table = []
    for name, card in _entries("cards", [each.card for each in own] if cards is None else cards):
        if not (isinstance(card, bytes) and len(card) == _CARD_BYTES):
            raise Error(f"{name} is {card!r:.40}; it must be the {_CARD_BYTES} bytes of a card")
        table.append(_abi.ExchangeCard.from_buffer_copy(card))
    handles = (_abi.Handle * len(own))(*(each._handle for each in own))
    all_cards = (_abi.ExchangeCard * len(table))(*table)
    call("exchange_connect", handles, len(own), all_cards, len(table))


def _entries(name: str, values: object) -> list[tuple[str, object]]:
    if not isinstance(values, list | tuple):
        raise Error(f"{name} has type {type(values).__name__}; it must be a list")
    return [(f"{name}[{index}]", value) for index, value in enumerate(values)]


def _milliseconds(timeout: float) -> int:
    milliseconds = math.ceil(real("timeout", timeout) * 1000)
    if not 0 < milliseconds <= INT_MAX:
        raise Error(f"timeout is {timeout!r}; it must be above 0 and at most {INT_MAX // 1000} s")
    return milliseconds
