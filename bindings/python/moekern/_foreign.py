"""The arrays of other libraries, which come in through DLPack.

A call first takes its arrays for its own kinds, so those pay nothing. It checks them all before it
writes or enqueues anything, so it can start again once one turns out to be foreign.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from . import _dlpack
from ._arrays import ForeignArrayError, Unfit, is_foreign
from ._buffers import Borrowed, DeviceArray
from ._context import default_context
from ._devices import CPU
from ._errors import Error
from ._graphs import capturing
from ._library import call

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def from_dlpack(array: Any) -> Any:
    """A view of an array with `__dlpack__`: NumPy's on the CPU, and on a GPU a DeviceArray.

    The current stream waits for the work that made the array. Its own library does not wait for
    the calls on the view, so keep that until they are done.
    """
    if not hasattr(array, "__dlpack__"):
        raise Error(f"array has type {type(array).__name__}; it must have __dlpack__")
    device, view = _dlpack.read(array)
    if device is CPU:
        return view
    if min(view.strides, default=0) < 0:
        raise Error(f"array has strides {list(view.strides)}; copy a reversed view first")
    memory = Borrowed(view.ctypes.data, not view.flags.writeable, view.base)
    return DeviceArray(default_context(device), memory, 0, view)


def call_with_views(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls `function` with views in place of foreign arrays, nested ones too."""
    views: dict[int, tuple[Any, Any]] = {}  # each view and its array, by the view's id

    def to_view(value: Any) -> Any:
        if not is_foreign(value):
            return value
        try:
            view = from_dlpack(value)
        except Error as error:
            return Unfit(str(error).removeprefix("array "))
        views[id(view)] = view, value
        return view

    options = {name: _mapped(value, to_view) for name, value in options.items()}
    result = function(*_mapped(arguments, to_view), **options)
    # Their library knows nothing of our stream, and may read or reuse their memory at once.
    for context in {view._context for view, _ in views.values() if isinstance(view, DeviceArray)}:
        if capturing(stream := context._device.current_stream()) is None:
            call("context_synchronize", context._handle, stream)
    return _mapped(result, lambda value: views[id(value)][1] if id(value) in views else value)


def takes_dlpack(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def either(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except ForeignArrayError:
            pass
        result: Result = call_with_views(function, *arguments, **options)
        return result

    return either


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if is_foreign(value):  # even if it is a dataclass
        return change(value)
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", type(value))  # a named tuple's
        return make(_mapped(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # such as a Bank
        fields = {name: _mapped(field, change) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return change(value)
