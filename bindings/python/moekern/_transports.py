"""All-to-alls written in Python."""

import ctypes
import functools
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _abi
from ._devices import Device
from ._errors import integer

# (send, receive, timeout in seconds). Both lists have a uint8 array for each rank.
AllToAll = Callable[[Sequence[Any], Sequence[Any], float], object]


class Callback:
    """An `AllToAll` for the library to call. No exception can pass through that, so it is kept."""

    def __init__(self, function: AllToAll, ranks: int, device: Device) -> None:
        raised: list[BaseException] = []  # a closure over self would delay its collection

        def parts(address: int, offsets: Any, sizes: Any) -> list[Any]:
            spans = [(offsets[rank], offsets[rank] + sizes[rank]) for rank in range(ranks)]
            memory = device.borrow(address, max(end for _, end in spans))
            return [memory[start:end] for start, end in spans]

        def run(_: object, pointer: "ctypes._Pointer[_abi.Transfer]") -> int:
            try:
                transfer = pointer.contents
                function(
                    parts(transfer.send, transfer.send_offsets, transfer.send_bytes),
                    parts(transfer.receive, transfer.receive_offsets, transfer.receive_bytes),
                    transfer.timeout_ms / 1000,
                )
            except BaseException as exception:
                raised.append(exception)
                return 1
            return 0

        self.pointer = _abi.AllToAll(run)
        self.raised = raised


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
