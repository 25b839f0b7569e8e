"""DLPack's capsules: reading another library's, and making those of a DeviceArray."""

import ctypes
import importlib
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._devices import CPU, Device, cuda_device
from ._errors import Error

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_LEGACY_STREAM = 1  # DLPack forbids 0
_VERSION = (1, 1)
_READ_ONLY = 1
# Each dtype's code, bits and lanes.
_DTYPES = {
    "float32": (2, 32, 1),
    "bfloat16": (4, 16, 1),
    "float16": (2, 16, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "int8": (0, 8, 1),
    "int32": (0, 32, 1),
    "int64": (0, 64, 1),
    "uint32": (1, 32, 1),
    "uint8": (1, 8, 1),
}
_NAMES = {code: name for name, code in _DTYPES.items()} | {(17, 4, 2): "uint8"}  # pairs of e2m1


class _Tensor(ctypes.Structure):
    """DLTensor, with which DLManagedTensor begins."""

    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those of ctypes.pythonapi are shared with every other library.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place_of(device: Device) -> tuple[int, int]:
    return (_CPU, 0) if device is CPU else (_CUDA, device.ordinal)


def stream_of(device: Device) -> int | None:
    return None if device is CPU else device.current_stream() or _LEGACY_STREAM


def read(array: Any) -> tuple[Device, NDArray[Any]]:
    """The device of `array`, and a NumPy view of its memory, which must not be read on a GPU.

    The view's base keeps the capsule, and so the memory, alive.
    """
    kind, ordinal = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise Error(f"array is on DLPack device {kind}; it must be on the CPU or CUDA")
    device = cuda_device(ordinal) if kind in (_CUDA, _CUDA_MANAGED) else CPU
    stream = stream_of(device)
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=_VERSION, copy=False)
        except TypeError:  # from before DLPack 1.0
            capsule = array.__dlpack__(stream=stream)
    except BufferError as reason:
        raise Error(f"array cannot be shared ({reason})") from None
    tensor, read_only = _contents(capsule)
    dtype = tensor.code, tensor.bits, tensor.lanes
    if dtype not in _NAMES:
        raise Error(f"array has the DLPack dtype {dtype}; moekern knows only {', '.join(_DTYPES)}")
    importlib.import_module("ml_dtypes")  # teaches NumPy its names
    size, rank = tensor.bits * tensor.lanes // 8, tensor.ndim
    strides = tuple(size * step for step in tensor.strides[:rank]) if tensor.strides else None
    address = tensor.data + tensor.byte_offset
    view = _view_at(address, size, tuple(tensor.shape[:rank]), strides, read_only, capsule)
    return device, view.view(_NAMES[dtype])


def write(array: Any, device: Device) -> object:
    """A capsule that keeps a DeviceArray alive. NumPy makes it, and so runs its deleter."""
    size = array.dtype.itemsize
    strides = tuple(size * step for step in array.stride())
    view = _view_at(array.data_ptr(), size, array.shape, strides, array.read_only, array)
    capsule = view.__dlpack__()
    tensor, _ = _contents(capsule)
    tensor.device_type, tensor.device_id = place_of(device)
    tensor.code, tensor.bits, tensor.lanes = _DTYPES[array.dtype.name]
    return capsule


def _contents(capsule: object) -> tuple[_Tensor, bool]:
    """Its tensor, and whether that is read-only. The capsule goes on owning it."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_address_in(capsule, b"dltensor")), False
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_address_in(capsule, b"dltensor_versioned"))
        if managed.version[0] == _VERSION[0]:
            return managed.tensor, bool(managed.flags & _READ_ONLY)
    raise Error(f"array gives {capsule!r}; it must give a capsule of DLPack 0 or 1")


def _view_at(
    address: int, size: int, shape: Any, strides: Any, read_only: bool, owner: object
) -> NDArray[Any]:
    interface = {"version": 3, "typestr": f"=u{size}", "shape": shape, "strides": strides}
    interface["data"] = address or size, read_only  # an empty array may have no address
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
