"""The functions of ggml's C API that the peer calls."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from types import SimpleNamespace
from typing import Any

F32, I32, BF16 = 0, 26, 30  # of enum ggml_type


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ThreadpoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class TensorHead(ctypes.Structure):
    """The start of struct ggml_tensor."""

    _fields_ = (("type", c_int), ("buffer", c_void_p))


ExtraBufferTypes = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)
_P = c_void_p
# Each one's result, then its parameters. The names lack "ggml_".
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, _P, _P),
    "init": (_P, InitParams),
    "free": (None, _P),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "get_data": (_P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "swiglu_split": (_P, _P, _P, _P),
    "mul": (_P, _P, _P, _P),
    "add": (_P, _P, _P, _P),
    "cpy": (_P, _P, _P, _P),
    "view_2d": (_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t),
    "build_forward_expand": (None, _P, _P),
    "gallocr_new": (_P, _P),
    "gallocr_free": (None, _P),
    "gallocr_alloc_graph": (c_bool, _P, _P),
    "threadpool_params_default": (ThreadpoolParams, c_int),
    "threadpool_new": (_P, ctypes.POINTER(ThreadpoolParams)),
    "threadpool_free": (None, _P),
    "backend_cpu_init": (_P,),
    "backend_free": (None, _P),
    "backend_cpu_reg": (_P,),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_cpu_set_threadpool": (None, _P, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "backend_buft_name": (c_char_p, _P),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}
_DEBUG = 1  # of enum ggml_log_level


def _log(level: int, text: bytes, _: int | None) -> None:
    if level != _DEBUG:
        print(text.decode(errors="replace"), end="")


_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_log)


def open_library(path: str) -> SimpleNamespace:
    """`path` is libggml-cpu.so, which brings libggml-base.so."""
    library, functions = ctypes.CDLL(path), {}
    for name, (result, *parameters) in _SIGNATURES.items():
        functions[name] = ctypes.CFUNCTYPE(result, *parameters)((f"ggml_{name}", library))
    functions["log_set"](_LOG, None)
    return SimpleNamespace(**functions)
