"""Workspaces, and how a call that brings none gets one."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

from . import _abi
from ._buffers import Buffer
from ._context import Context, checked_context
from ._errors import Error, Status, integer
from ._library import Owner, call, query_size, sized


class Workspace(Owner):
    """Scratch memory of a fixed size, for calls that never run at the same time."""

    def __init__(self, bytes: int, context: Context) -> None:
        self._bytes = integer("bytes", bytes, 0, sys.maxsize)
        device = checked_context(context)._device
        if device.is_capturing():
            raise Error("a Workspace cannot be created during graph capture; create it before")
        try:
            memory, address = self._allocate(context)
        except MemoryError:
            message = f"{device.name} has no room for a workspace of {bytes} bytes"
            raise Error(message, Status.OUT_OF_MEMORY) from None
        options = sized(_abi.WorkspaceOptions, scratch=address, scratch_bytes=self._bytes)
        super().__init__("workspace", device, context._handle, options, memory=memory)

    @property
    def bytes(self) -> int:
        return self._bytes

    def _allocate(self, context: Context) -> tuple[object, int]:
        return context._device.allocate(self._bytes) or _from_library(self._bytes, context)


class _UntrackedWorkspace(Workspace):
    """In torch.compile's CUDA graphs, torch's allocator lends nothing that outlives a call."""

    def _allocate(self, context: Context) -> tuple[object, int]:
        return _from_library(self._bytes, context)


def _from_library(size: int, context: Context) -> tuple[object, int]:
    buffer = Buffer(size, context)
    return buffer, buffer.address


class _Pool:
    """The workspaces of one thread in one context, by stream.

    A capture cannot create a workspace, and its graph may be replayed on any stream beside eager
    calls. So it takes a warm-up call's workspace away for good, and the next eager call makes
    another. With none left to take, it shares with earlier graphs of the same capture stream.
    """

    def __init__(self, kind: type[Workspace] = Workspace) -> None:
        self._kind = kind
        self._eager: dict[int, Workspace] = {}
        self._capturing: dict[int, Workspace] = {}  # taken since the last eager call
        self._largest_captured: dict[int, Workspace] = {}

    def for_eager_call(self, context: Context, stream: int, size: int) -> Workspace:
        self._capturing.clear()
        if stream in self._eager:
            if self._eager[stream]._bytes >= size:
                return self._eager[stream]
            # Growing waits for the device, so a slowly growing batch should do it rarely.
            size = max(size, self._eager.pop(stream)._bytes * 5 // 4)
        self._eager[stream] = self._kind(size, context)
        return self._eager[stream]

    def for_capture(self, stream: int, size: int) -> Workspace:
        workspace = self._capturing.get(stream)
        if workspace is None or workspace.bytes < size:
            workspace = self._capturing[stream] = self._take(stream, size)
        return workspace

    def _take(self, stream: int, size: int) -> Workspace:
        largest = self._largest_captured.get(stream)
        fitting = [(warm.bytes, key) for key, warm in self._eager.items() if warm.bytes >= size]
        if fitting:
            taken = self._eager.pop(min(fitting)[1])
            if largest is None or taken.bytes > largest.bytes:
                self._largest_captured[stream] = taken
            return taken
        if largest is not None and largest.bytes >= size:
            return largest
        raise Error(
            f"no workspace of {size} bytes is ready for this graph capture; "
            "make the same call once before capturing, from this thread"
        )


def borrow_workspace(context: Context, stream: int, size: int, captured: set[object]) -> Workspace:
    """A workspace for one call. If a graph records the call, `captured` keeps it alive."""
    try:
        pool: _Pool = context._per_thread.pool
    except AttributeError:
        pool = context._per_thread.pool = _Pool()
    if not context._device.is_capturing():
        return pool.for_eager_call(context, stream, size)
    workspace = pool.for_capture(stream, size)
    captured.add(workspace)
    return workspace


@contextlib.contextmanager
def apart_from_torch(context: Context) -> Iterator[None]:
    """Calls inside borrow from a pool of their own, whose memory is not torch's."""
    pools = vars(context._per_thread)
    if "untracked" not in pools:
        pools["untracked"] = _Pool(_UntrackedWorkspace)
    usual = pools.get("pool") or _Pool()
    pools["pool"] = pools["untracked"]
    try:
        yield
    finally:
        pools["pool"] = usual


def run_with_scratch(stage: str, context: Context, args: ctypes.Structure) -> None:
    size = query_size(f"{stage}_scratch_size", context._handle, args)
    stream = context._device.current_stream()
    workspace = borrow_workspace(context, stream, size, context._captured)
    call(stage, workspace._handle, args, stream)
