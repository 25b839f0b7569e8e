"""An exchange among the ranks of a torch.distributed group."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._exchange import Exchange, checked_exchange
from ._transports import AllToAll

__all__ = ["connect", "transport"]

_SHORTEST_WAIT = 0.001  # to torch, no time at all means the group's own timeout


def connect(exchange: Exchange, group: dist.ProcessGroup | None = None) -> None:
    """Gathers the cards and connects. Every rank of `group`, by default the world, calls it."""
    cards = [b""] * dist.get_world_size(group)
    dist.all_gather_object(cards, checked_exchange("exchange", exchange).card, group)
    exchange.connect(cards)


def transport(group: dist.ProcessGroup | None = None) -> AllToAll:
    """The `transport` of an Exchange on the CPU, over a gloo group."""
    rank = dist.get_rank(group)

    def all_to_all(send: Sequence[Any], receive: Sequence[Any], timeout: float) -> None:
        deadline = time.monotonic() + timeout

        def wait(work: Any) -> None:
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT)))

        receive[rank][:] = send[rank]
        # Each transfer is waited for even if another fails, since the buffers are only lent.
        with ExitStack() as pending:
            for peer in range(len(send)):
                incoming, outgoing = torch.from_numpy(receive[peer]), torch.from_numpy(send[peer])
                if peer != rank and len(incoming):
                    pending.callback(wait, dist.irecv(incoming, group=group, group_src=peer))
                if peer != rank and len(outgoing):
                    pending.callback(wait, dist.isend(outgoing, group=group, group_dst=peer))

    return all_to_all
