"""Describes NumPy arrays and torch tensors to the library, and makes new ones."""

import importlib
import struct
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from . import _abi
from ._buffers import DeviceArray
from ._devices import CPU, NOWHERE, Device, cuda_device
from ._errors import Error


class Array(Protocol):
    """A numpy.ndarray, a torch.Tensor or a DeviceArray. Public calls take DLPack's arrays too."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)

# NumPy (with ml_dtypes) and torch agree on these names.
_DTYPES = {
    "float32": _abi.DTYPE_F32,
    "bfloat16": _abi.DTYPE_BF16,
    "float16": _abi.DTYPE_F16,
    "float8_e4m3fn": _abi.DTYPE_F8_E4M3,
    "int8": _abi.DTYPE_I8,
    "int32": _abi.DTYPE_I32,
    "int64": _abi.DTYPE_I64,
    "uint32": _abi.DTYPE_U32,
    "uint8": _abi.DTYPE_U8,
    "float4_e2m1fn_x2": _abi.DTYPE_U8,
    "float8_e8m0fnu": _abi.DTYPE_F8_E8M0,
}
_NUMPY_TYPED = (np.ndarray, DeviceArray)
_dtype_codes: dict[object, int] = {}
_tensor_types: set[type] = set()  # torch's own, once it is in use

# One pack is several times faster than setting a ctypes struct field by field.
_pack_tensor = struct.Struct(f"Pii{2 * _abi.MAX_RANK}N").pack
_ZEROS = (0,) * _abi.MAX_RANK
_pack_dense = [  # by rank; the padding is zeros
    struct.Struct(f"Pii{rank}N{(2 * _abi.MAX_RANK - rank) * struct.calcsize('N')}x").pack
    for rank in range(_abi.MAX_RANK + 1)
]
_pack_matrix = _pack_dense[2]
_unpack = _abi.Tensor.from_buffer_copy
_unpack_matrix = struct.Struct("Pii2N").unpack_from
_ABSENT = _abi.Tensor()


class ForeignArrayError(Error):
    """Makes a public call start again, with views of such arrays."""


class Unfit:
    """Stands for a foreign array that has no view, until a check can refuse it by name."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def is_foreign(value: object) -> bool:
    """Whether it is the array of a library that only DLPack reaches."""
    is_own = isinstance(value, (*_NUMPY_TYPED, type)) or is_tensor(value)
    return not is_own and hasattr(value, "__dlpack__")


def device_of(name: str, array: Any) -> Device:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(array, torch.Tensor)):
        if isinstance(array, np.ndarray):
            return CPU
        if isinstance(array, DeviceArray):
            return array._context._device
        if isinstance(array, Unfit):
            raise Error(f"{name} {array.reason}")
        found = f"{name} has type {type(array).__name__}"
        if is_foreign(array):
            raise ForeignArrayError(f"{found}; here it must go through moekern.from_dlpack first")
        raise Error(f"{found}; it must be a NumPy array or torch tensor, or have __dlpack__")
    if array.layout is not torch.strided or array.is_nested or array.is_neg():
        raise Error(f"{name} is sparse, nested or lazily negated; it must be a plain tensor")
    if array.is_cuda:
        return cuda_device(array.get_device())
    if array.is_cpu:
        return CPU
    if array.is_meta:
        return NOWHERE
    raise Error(f"{name} is on {array.device}; it must be on the CPU or a CUDA device")


def view(name: str, array: Any, rank: int, device: Device) -> _abi.Tensor:
    """Describes `array`, which the caller keeps alive."""
    return _unpack(view_bytes(name, array, rank, device))


def view_bytes(name: str, array: Any, rank: int, device: Device) -> bytes:
    """`view`, as the bytes of its struct."""
    # A dense tensor is asked as little as will do. Whatever else it is, the checks below tell.
    if type(array) in _tensor_types:
        try:
            if array.device == device.in_torch and array.is_contiguous() and not array.is_neg():
                dtype = _dtype_codes[array.dtype]
                if rank == 2:
                    rows, columns = array.shape
                    return _pack_matrix(array.data_ptr(), dtype, 2, rows, columns)
                return _pack_dense[rank](array.data_ptr(), dtype, rank, *array.shape)
        except (KeyError, RuntimeError, ValueError, struct.error):
            pass
    if (found := device_of(name, array)) is not device and device is not NOWHERE:
        raise Error(f"{name} is on {found.name}; it must be on {device.name}, as the context is")
    shape = array.shape
    if len(shape) != rank:
        raise Error(f"{name} has shape {list(shape)}; it must have {rank} dimensions")
    dtype = _dtype_codes.get(array.dtype) or learn_dtype(name, array.dtype)
    if device is NOWHERE:
        data, dense = 0, True
    elif isinstance(array, np.ndarray):
        data, dense = array.ctypes.data, array.flags.c_contiguous
    else:
        data, dense = array.data_ptr(), array.is_contiguous()
        if device.in_torch is None and is_tensor(array):
            torch = sys.modules["torch"]
            _tensor_types.update((torch.Tensor, torch.nn.Parameter))
            device.meet_torch(array)
    if dense:
        return _pack_dense[rank](data, dtype, rank, *shape)
    return _pack_tensor(data, dtype, rank, *shape, *_ZEROS[rank:], *_strides(name, array))


def optional_view(name: str, array: Any, rank: int, device: Device) -> _abi.Tensor:
    return _ABSENT if array is None else view(name, array, rank, device)


def shape_of(name: str, array: Any, *ranks: int) -> tuple[int, ...]:
    """The shape of an argument that may have any of `ranks` dimensions."""
    device_of(name, array)
    shape: tuple[int, ...] = array.shape
    if len(shape) not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise Error(f"{name} has shape {list(shape)}; it must have {allowed} dimensions")
    return shape


def extended_view(name: str, array: Any, rank: int, device: Device) -> _abi.Tensor:
    """Like `optional_view`, with trailing dimensions of size 1 for those that `array` lacks."""
    if array is None:
        return _ABSENT
    own_rank = len(shape_of(name, array, *range(rank + 1)))
    tensor = view(name, array, own_rank, device)
    tensor.rank = rank
    for axis in range(own_rank, rank):
        tensor.shape[axis] = 1
        tensor.strides[axis] = bool(tensor.strides[0])
    return tensor


def activation_scales(name: str, array: Any, device: Device) -> tuple[_abi.Tensor, _abi.Tensor]:
    """Scales for rows or their groups, and a static scale: `array` is at most one of them."""
    if array is None or len(shape_of(name, array, 0, 1, 2)) == 2:
        return optional_view(name, array, 2, device), _ABSENT
    return _ABSENT, extended_view(name, array, 1, device)


def output_view(name: str, array: Any, rank: int, device: Device) -> _abi.Tensor:
    return _unpack(output_bytes(name, array, rank, device))


def output_bytes(name: str, array: Any, rank: int, device: Device) -> bytes:
    tensor = view_bytes(name, array, rank, device)
    if type(array) not in _tensor_types and isinstance(array, _NUMPY_TYPED):
        if not array.flags.writeable if isinstance(array, np.ndarray) else array.read_only:
            raise Error(f"{name} is read-only; it must be writable")
    elif array.requires_grad:
        raise Error(f"{name} requires a gradient; moekern computes none")
    return tensor


def empty(like: ArrayT, shape: Sequence[int], dtype: str | None = None) -> ArrayT:
    """A dense array of the same library and device as `like`, and by default of its dtype."""
    source: Any = like
    result: Any
    if isinstance(source, _NUMPY_TYPED):
        if dtype in ("bfloat16", "float8_e4m3fn"):
            importlib.import_module("ml_dtypes")  # teaches NumPy these names
        if isinstance(source, np.ndarray):
            result = np.empty(shape, dtype or source.dtype)
        else:
            result = DeviceArray._empty(source._context, tuple(shape), dtype or source.dtype)
    else:
        result = source.new_empty(*shape, dtype=dtype and getattr(sys.modules["torch"], dtype))
    typed: ArrayT = result
    return typed


def zeros(like: ArrayT, shape: Sequence[int], dtype: str | None = None) -> ArrayT:
    result: Any = empty(like, shape, dtype)
    if isinstance(result, _NUMPY_TYPED):
        result[...] = np.zeros(shape, result.dtype)
    else:
        result.zero_()
    typed: ArrayT = result
    return typed


def empty_rows(like: Any, described: bytes, device: Device) -> tuple[Any, bytes]:
    """An array like the matrix that is `described`, but bfloat16 for e4m3, and its `view_bytes`."""
    _, dtype, _, rows, columns = _unpack_matrix(described)
    allocate, current = device.empty_strided, device.current_ordinal
    if (
        allocate
        and dtype != _abi.DTYPE_F8_E4M3
        and type(like) in _tensor_types
        and (current is None or current() == device.ordinal)
    ):
        result = allocate((rows, columns), (columns, 1), like.dtype)
        return result, _pack_matrix(result.data_ptr(), dtype, 2, rows, columns)
    result = empty(like, (rows, columns), "bfloat16" if dtype == _abi.DTYPE_F8_E4M3 else None)
    return result, view_bytes("out", result, 2, device)


def library_of(name: str, array: Any) -> Any:
    """NumPy or torch, for work that they do instead of the library."""
    if isinstance(array, DeviceArray):
        raise Error(f"{name} is in a DeviceArray; do this with NumPy's arrays, and upload them")
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def check_same_kind(name: str, array: Any, like_name: str, like: Any) -> None:
    """For arrays that NumPy or torch assigns to each other."""
    if is_tensor(array) != is_tensor(like) or (
        isinstance(array, DeviceArray) != isinstance(like, DeviceArray)
    ):
        raise Error(
            f"{name} has type {type(array).__name__}; it must be a {type(like).__name__}, "
            f"as {like_name} is"
        )


def alias(array: Any) -> Any:
    """A view that keeps this memory, even if a tensor is given other data, as Module.to does."""
    return array if array is None or isinstance(array, _NUMPY_TYPED) else array.detach()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_plain_tensor(value: object) -> bool:
    """Whether it is a tensor or a parameter, and of no subclass, once any has been described."""
    return type(value) in _tensor_types


def dtype_name(name: str, dtype: object, *allowed: str) -> str:
    """The name of `dtype`, which is a name already, or NumPy's or torch's object for it."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if text not in allowed:
        raise Error(f"{name} is {dtype!r}; it must be {' or '.join(allowed)}")
    return text


def dtype_code(name: str, dtype: object, *allowed: str) -> int:
    return _DTYPES[dtype_name(name, dtype, *allowed)]


def learn_dtype(name: str, dtype: object) -> int:
    code = _DTYPES.get(str(dtype).removeprefix("torch."))  # a byte-swapped one prints as ">f4"
    if code is None:
        raise Error(f"{name} has dtype {dtype}; moekern knows only {', '.join(_DTYPES)}")
    _dtype_codes[dtype] = code
    return code


def _strides(name: str, array: Any) -> Sequence[int]:
    is_numpy = isinstance(array, np.ndarray)
    strides, unit = (array.strides, array.itemsize) if is_numpy else (array.stride(), 1)
    # The library would take all-zero strides for a dense tensor, and negative ones for huge ones.
    steps = [
        stride if size > 1 else unit for size, stride in zip(array.shape, strides, strict=True)
    ]
    if any(step <= 0 or step % unit for step in steps):
        raise Error(
            f"{name} has strides {list(strides)}; each must be a positive number of elements, "
            "so copy a broadcast or reversed view first"
        )
    return [step // unit for step in steps] + [0] * (_abi.MAX_RANK - len(steps))
