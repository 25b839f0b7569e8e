"""Contexts, and the default one of each device."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arrays import device_of, learn_dtype
from ._buffers import DeviceArray
from ._devices import CPU, NOWHERE, Device, parse_device
from ._errors import INT_MAX, Error, choice, integer
from ._library import Owner, call, free_dropped, sized


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextInfo:
    backend: str  # "cpu" or "cuda"
    device: int  # the CUDA ordinal; 0 on the CPU
    sm_version: int  # 90 for Hopper; 0 on the CPU
    workers: int  # threads or SMs in use
    name: str
    kernels: str  # such as "sm_90a", "portable_sm_80", "amx", "avx512_bf16", "neon" or "portable"


class Context(Owner):
    """The CPU with its threads, or one GPU with its kernels.

    `device` is "cpu", "cuda" (torch's current device), "cuda:N" or a torch.device. `threads`
    concerns the CPU, `pdl` and `max_sms` a GPU; a count of 0 means all there are. `portable` forces
    the kernels that any processor, or any GPU from sm_80 on, can run. So does `kernels="portable"`,
    while "avx2" and "avx512" give the CPU's best that go no further than that instruction set.
    `pinned` keeps each of the CPU's workers to one processor, and gives it first the experts that
    lie on its NUMA node.
    """

    def __init__(
        self,
        device: object = "cpu",
        threads: int = 0,
        pdl: bool = True,
        max_sms: int = 0,
        portable: bool = False,
        kernels: _abi.KernelsName = "best",
        pinned: bool = False,
    ) -> None:
        if portable and kernels not in ("best", "portable"):
            raise Error(f"kernels is {kernels!r}; it must be 'portable', as portable is True")
        place = parse_device(device)
        options = sized(
            _abi.ContextOptions,
            backend=_abi.BACKEND_CPU if place is CPU else _abi.BACKEND_CUDA,
            kernels=choice("kernels", "portable" if portable else kernels, _abi.KERNELS_BY_NAME),
            threads=integer("threads", threads, 0, _abi.MAX_THREADS),
            device=max(place.ordinal, 0),
            pdl=_abi.PDL_ON if pdl else _abi.PDL_OFF,
            max_sms=integer("max_sms", max_sms, 0, INT_MAX),
            pinning=_abi.PINNING_ON if pinned else _abi.PINNING_OFF,
        )
        super().__init__("context", place, options)
        self._kept: set[object] = set()  # the workspaces of eager calls
        self._idle: dict[object, Any] = {}  # those that no call has now, by stream

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._device.name

    @property
    def info(self) -> ContextInfo:
        info = sized(_abi.ContextInfo)
        call("context_describe", self._handle, info)
        return ContextInfo(
            backend="cpu" if info.backend == _abi.BACKEND_CPU else "cuda",
            device=info.device,
            sm_version=info.sm_version,
            workers=info.workers,
            name=info.name.decode(errors="replace"),
            kernels=info.kernels.decode(),
        )

    def upload(self, array: NDArray[Any]) -> DeviceArray:
        """A copy of `array` in this context's memory, which is how to use a GPU without torch."""
        if not isinstance(array, np.ndarray):
            raise Error(f"array has type {type(array).__name__}; it must be a NumPy array")
        learn_dtype("array", array.dtype)
        copy = DeviceArray._empty(self, array.shape, array.dtype)
        copy[...] = array
        return copy

    def synchronize(self) -> None:
        """Waits for the calls on the current stream."""
        call("context_synchronize", self._handle, self._device.current_stream())
        if self._device is not CPU:
            free_dropped()


_defaults: dict[Device, Context] = {}  # with no lock, which a fork could catch held


def checked_context(context: object) -> Context:
    if not isinstance(context, Context):
        raise Error(f"context is {context!r}; it must be a moekern.Context")
    return context


def context_for(name: str, array: object, context: Context | None) -> Context:
    """`context`, or else the default for the device of the argument `name`."""
    if context is not None:
        return checked_context(context)
    device = device_of(name, array)
    if device is NOWHERE:
        raise Error(
            f"{name} is on meta; it must be on the CPU or a CUDA device, "
            "unless pack or Layer.check is given a context"
        )
    return default_context(device)


def default_context(device: Device) -> Context:
    return _defaults.get(device) or _defaults.setdefault(device, Context(device.name))
