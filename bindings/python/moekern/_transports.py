"""All-to-alls written in Python."""

import ctypes
import functools
import queue
import time
import types
from collections.abc import Callable, Generator, Sequence
from typing import Any

from . import _abi
from ._devices import Device
from ._errors import integer

# (send, receive, timeout in seconds). Both lists have a uint8 array for each rank.
AllToAll = Callable[[Sequence[Any], Sequence[Any], float], object]


# An exception that left a callback would be lost, and ctypes would return garbage. Ctrl-C raises
# one at the very start of a function, before any `try`. So the callback is a generator's `send`,
# which resumes inside of one.
_SEND = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_abi.Transfer))(
    types.GeneratorType.send
)
_Server = Generator[int, "ctypes._Pointer[_abi.Transfer]", None]


def _serve(
    function: AllToAll, ranks: int, device: Device, raised: list[BaseException | None]
) -> _Server:
    def parts(address: int, offsets: Any, sizes: Any) -> list[Any]:
        spans = [(offsets[rank], offsets[rank] + sizes[rank]) for rank in range(ranks)]
        memory = device.borrow(address, max(end for _, end in spans))
        return [memory[start:end] for start, end in spans]

    try:
        while True:
            transfer = None
            transfer = (yield 0).contents
            function(
                parts(transfer.send, transfer.send_offsets, transfer.send_bytes),
                parts(transfer.receive, transfer.receive_offsets, transfer.receive_bytes),
                transfer.timeout_ms / 1000,
            )
    except BaseException as exception:
        # No call and no loop here, where a second signal could strike.
        if transfer is None and exception.__class__ is GeneratorExit:
            return  # the exchange is being dropped
        raised[0] = exception
    yield 1  # a failed exchange makes no more transfers


class Callback:
    """An `AllToAll` for the library to call, which keeps what that raises."""

    def __init__(self, function: AllToAll, ranks: int, device: Device) -> None:
        self._raised: list[BaseException | None] = [None]
        self._server = _serve(function, ranks, device, self._raised)
        next(self._server)
        self.function = ctypes.cast(_SEND, _abi.AllToAll)
        self.user = id(self._server)

    def raise_failure(self) -> None:
        exception, self._raised[0] = self._raised[0], None
        if exception is not None:
            raise exception from exception.__cause__


def thread_transports(ranks: int) -> list[AllToAll]:
    """A `transport` for each rank, if they are threads of this process and run on the CPU."""
    everyone = range(integer("ranks", ranks, 1, _abi.MAX_EXCHANGE_RANKS))
    mail: list[list[queue.SimpleQueue[Any]]] = [
        [queue.SimpleQueue() for _ in everyone] for _ in everyone
    ]

    def all_to_all(rank: int, send: Sequence[Any], receive: Sequence[Any], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for peer, part in enumerate(send):
            mail[peer][rank].put(part.copy())
        for peer, part in enumerate(receive):
            try:
                message = mail[rank][peer].get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise TimeoutError(f"rank {peer} sent nothing within {timeout} s") from None
            if len(message) != len(part):
                raise ValueError(f"rank {peer} sent {len(message)} bytes in place of {len(part)}")
            part[:] = message

    return [functools.partial(all_to_all, rank) for rank in everyone]
