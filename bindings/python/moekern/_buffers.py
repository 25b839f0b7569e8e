"""Memory that the library allocates, for programs without torch."""

import ctypes
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike, NDArray

from . import _dlpack
from ._errors import Error
from ._library import Owner, call

if TYPE_CHECKING:
    from ._context import Context


class Buffer(Owner):
    read_only = False

    def __init__(self, size: int, context: "Context") -> None:
        data = ctypes.c_void_p()
        super().__init__("buffer", context._device, context._handle, size, also=[data])
        self.address: int = data.value or 0


class Borrowed(NamedTuple):
    """Another library's memory."""

    address: int
    read_only: bool
    owner: object


class DeviceArray:
    """An array in a context's memory, from `Context.upload`. Calls take it, and answer in kind.

    It has views by integers and forward slices, and no arithmetic. Copies wait for the stream.
    """

    def __init__(
        self, context: "Context", buffer: Buffer | Borrowed, offset: int, like: NDArray[Any]
    ) -> None:
        self._context, self._buffer, self._offset = context, buffer, offset
        self._strides: tuple[int, ...] = like.strides
        self._dense = like.flags.c_contiguous
        self.shape: tuple[int, ...] = like.shape
        self.dtype: np.dtype[Any] = like.dtype
        self.ndim, self.nbytes = like.ndim, like.nbytes
        self.read_only = buffer.read_only

    @staticmethod
    def _empty(context: "Context", shape: tuple[int, ...], dtype: DTypeLike) -> "DeviceArray":
        size = np.dtype(dtype).itemsize
        strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        like = _outline(dtype, shape, strides)
        return DeviceArray(context, Buffer(like.nbytes, context), 0, like)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self._strides, strict=True))
        span = np.empty(last + self.dtype.itemsize if self.nbytes else 0, np.uint8)
        self._copy(span.ctypes.data, self.data_ptr(), span.nbytes)
        return np.ndarray(self.shape, self.dtype, span, strides=self._strides).copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.place_of(self._context._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Waits for the current stream, unless `stream` is that one or -1."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"{self} is shared only where it lies; .numpy() makes a copy")
        device = self._context._device
        if stream not in (-1, _dlpack.stream_of(device)):
            call("context_synchronize", self._context._handle, device.current_stream())
        return _dlpack.write(self, device)

    def __setitem__(self, index: Any, values: "NDArray[Any] | DeviceArray") -> None:
        if self.read_only:
            raise Error(f"{self} is read-only; it must be writable")
        target = self[index]
        source = np.asarray(values, order="C")
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise Error(
                f"the values are {source.dtype} {list(source.shape)}; they must fit {target}"
            )
        if not target._dense:
            raise Error(f"the index is {index!r}; it must pick one unbroken run of values")
        self._copy(target.data_ptr(), source.ctypes.data, source.nbytes)

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            forward = isinstance(part, slice) and (part.step or 1) > 0
            if not (forward or type(part) is int or part is None or part is ...):
                raise Error(f"an index is {part!r}; it must be an integer or a forward slice")
        whole = _outline(self.dtype, self.shape, self._strides)
        picked = whole[parts if ... in parts else (*parts, ...)]  # a view, even of one value
        return self._view(picked, picked.ctypes.data - whole.ctypes.data)

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return self._view(_outline(self.dtype, self.shape, self._strides).swapaxes(first, second))

    def reshape(self, *shape: int) -> "DeviceArray":
        if not self._dense:
            raise Error(f"{self} has gaps; it must be dense to be reshaped")
        return self._view(_outline(self.dtype, self.shape, self._strides).reshape(shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}, {list(self.shape)}, {self._context.device})"

    # These three are named as torch's, so that describing an array needs no third branch.
    def data_ptr(self) -> int:
        return self._buffer.address + self._offset

    def is_contiguous(self) -> bool:
        return self._dense

    def stride(self) -> tuple[int, ...]:
        return tuple(step // self.dtype.itemsize for step in self._strides)

    def _view(self, like: NDArray[Any], offset: int = 0) -> "DeviceArray":
        return DeviceArray(self._context, self._buffer, self._offset + offset, like)

    def _copy(self, destination: int, source: int, size: int) -> None:
        if size:
            stream = self._context._device.current_stream()
            call("context_copy", self._context._handle, destination, source, size, stream)


def _outline(dtype: DTypeLike, shape: Any, strides: Any) -> NDArray[Any]:
    """An array with no memory behind it, for NumPy to work out views on. It must not be read."""
    size = np.dtype(dtype).itemsize  # as_strided does not know ml_dtypes' types
    return as_strided(np.empty(1, f"u{size}"), shape, strides, writeable=False).view(dtype)
