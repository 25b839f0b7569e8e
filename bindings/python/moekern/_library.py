"""Finds the shared library, calls it, and destroys its handles."""

import ctypes
import dataclasses
import functools
import itertools
import os
import sysconfig
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from . import _abi
from ._devices import Device
from ._errors import Error, Status

Struct = TypeVar("Struct", bound=ctypes.Structure)

_FILE_NAME = "libmoekern.so"
_SONAME = "libmoekern.so.0"
_WHEEL_FOLDER = ".moekern.mesonpy.libs"  # where meson-python puts a wheel's libraries
_BACKENDS = {"cpu": _abi.BACKEND_CPU, "cuda": _abi.BACKEND_CUDA}


@functools.cache
def _library_path() -> str:
    if chosen := os.environ.get("MOEKERN_LIBRARY"):
        return chosen
    package = Path(__file__).resolve().parent
    folders = [package, package.parent / _WHEEL_FOLDER]
    if package.match("bindings/python/moekern"):
        folders.append(package.parents[2] / "build")
    else:  # some systems keep native files apart from Python's
        folders.append(Path(sysconfig.get_path("platlib")) / _WHEEL_FOLDER)
    files = (folder / _FILE_NAME for folder in folders)
    return next((str(file) for file in files if file.exists()), _SONAME)


@functools.cache
def _functions() -> dict[str, Any]:
    path = _library_path()
    try:
        library = ctypes.CDLL(path)
        functions = {name: getattr(library, f"moekern_{name}") for name in _abi.FUNCTIONS}
    except (OSError, AttributeError) as reason:
        raise Error(
            f"cannot load the moekern library ({reason}); build it, "
            f"or set MOEKERN_LIBRARY to the path of {_FILE_NAME}",
            Status.UNAVAILABLE,
        ) from None
    for name, function in functions.items():
        function.restype, function.argtypes = _abi.FUNCTIONS[name]
    return functions


def version() -> tuple[int, int, int]:
    """The loaded library's major, minor and patch numbers."""
    number = _functions()["version"]()
    return number // 1_000_000, number // 1000 % 1000, number % 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class LibraryInfo:
    path: str
    backends: tuple[str, ...]  # "cpu", and "cuda" if that is built
    gpu_architectures: tuple[str, ...]  # such as "sm_90a"; "compute_80" is PTX
    cuda_version: tuple[int, int] | None  # that it was built with
    driver_version: tuple[int, int] | None  # the latest CUDA that the driver supports
    gpus: int  # that CUDA can reach


def library_info() -> LibraryInfo:
    """What the loaded library holds, and what it finds on this machine."""
    info = sized(_abi.LibraryInfo)
    call("library_describe", info)

    def release(number: int) -> tuple[int, int] | None:
        return (number // 1000, number % 1000 // 10) if number else None

    return LibraryInfo(
        path=_library_path(),
        backends=tuple(name for name, bit in _BACKENDS.items() if info.backends >> bit & 1),
        gpu_architectures=tuple(info.gpu_architectures.decode().split()),
        cuda_version=release(info.cuda_version),
        driver_version=release(info.driver_version),
        gpus=info.gpus,
    )


def sized(kind: type[Struct], **fields: Any) -> Struct:
    """An options struct with its `struct_size` set."""
    return kind(ctypes.sizeof(kind), **fields)


def call(name: str, *arguments: Any) -> None:
    error = _abi.Error()
    if status := _functions()[name](*arguments, error):
        raise Error(error.message.decode(errors="replace"), status)


def query_size(name: str, *arguments: Any) -> int:
    size = ctypes.c_size_t()
    call(name, *arguments, size)
    return size.value


class Owner:
    """Owns a handle, and keeps `memory` alive until the handle is destroyed.

    `also` is what its creation writes beside the handle.
    """

    def __init__(
        self,
        kind: str,
        device: Device,
        *arguments: Any,
        memory: object = None,
        also: Sequence[Any] = (),
    ) -> None:
        self._handle = _abi.Handle()
        call(f"{kind}_create", *arguments, self._handle, *also)
        self._device = device
        self._key = next(_keys)
        _owners[self._key] = self
        self._finalizer = weakref.finalize(self, _retire, kind, self._handle, device, memory)
        self._finalizer.atexit = False  # other exit hooks and daemon threads may still use it

    def __reduce__(self) -> NoReturn:
        raise Error(f"a {type(self).__name__} cannot be copied or pickled; create another")


_keys = itertools.count(2)  # torch's compiler makes constants of 0 and 1
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def owner_of(key: int) -> Any:
    """The Owner that a compiled graph names by its key, or None for 0."""
    if key and key not in _owners:
        raise Error(
            "a compiled graph has outlived its layer, context or workspace", Status.INVALID_HANDLE
        )
    return _owners.get(key)


_retired: list[tuple[str, _abi.Handle, Device, object]] = []


def _retire(*entry: Any) -> None:
    # The collector can run in the middle of a graph capture, which waiting or freeing would ruin.
    # What it drops then is destroyed along with the next handle.
    _retired.append(entry)
    for _ in range(len(_retired)):
        try:
            kind, handle, device, memory = _retired.pop(0)
        except IndexError:  # another thread took it
            return
        if device.is_capturing():
            _retired.append((kind, handle, device, memory))
        else:
            device.synchronize()  # enqueued work may still use the handle or its memory
            call(f"{kind}_destroy", handle)
