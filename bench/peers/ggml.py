"""ggml's mul_mat_id on the CPU, in the graph that llama.cpp builds for a layer's experts."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from moekern.bench.grid import GGUF_FORMATS
from moekern.bench.library import Library
from moekern.bench.reference import route
from moekern.bench.runner import Peer, Variants
from moekern.bench.workload import Batch, Call, Weights
from torch import Tensor

from . import ggml_calls

VARIABLE = "MOEKERN_BENCH_GGML"
_TYPES = {torch.float32: ggml_calls.F32, torch.int32: ggml_calls.I32}
_TYPES[torch.bfloat16] = ggml_calls.BF16
# Idle threads spin for some milliseconds, which spans the gap between calls. The default is 50.
_POLL = 1


class _Arena:
    """A ggml context with room for so many tensors and graphs, and all that is freed with it."""

    def __init__(self, ggml: SimpleNamespace, tensors: int, graphs: int = 0) -> None:
        self.ggml = ggml
        self._kept: list[object] = []
        size = tensors * ggml.tensor_overhead() + ggml.graph_overhead_custom(tensors, False)
        params = ggml_calls.InitParams(size * max(graphs, 1), None, True)
        self.context = self.own(ggml.init(params), ggml.free)

    def own(self, handle: int | None, free: Callable[[int], None]) -> int:
        if not handle:
            raise MemoryError("ggml could not allocate")
        weakref.finalize(self, free, handle).atexit = False
        return handle

    def tensor(self, kind: int, *sizes: int) -> Any:
        """`sizes` are torch's, the reverse of ggml's."""
        return self.ggml.new_tensor_3d(self.context, kind, *[*reversed(sizes), 1][:3])

    def place(self, tensor: int, memory: Tensor) -> int:
        """Makes contiguous `memory` the tensor's data."""
        ggml, start = self.ggml, memory.untyped_storage().data_ptr()
        buffer = ggml.backend_cpu_buffer_from_ptr(start, memory.untyped_storage().nbytes())
        ggml.backend_tensor_alloc(
            self.own(buffer, ggml.backend_buffer_free), tensor, memory.data_ptr()
        )
        self._kept.append(memory)
        return tensor

    def wrap(self, memory: Tensor) -> int:
        memory = memory.contiguous()
        return self.place(self.tensor(_TYPES[memory.dtype], *memory.shape), memory)


def _type(encoding: str) -> int:
    return gguf.GGMLQuantizationType[encoding.removeprefix("gguf_").upper()]


def _matrices(weights: Weights) -> list[tuple[int, tuple[int, int, int], Tensor]]:
    """The type, sizes and bytes of gate, up and down."""
    shape = weights.shape
    return [
        (_type(matrix.stored["encoding"]), (shape.experts, part.shape[1], columns), part)
        for matrix, columns in ((weights.gate_up, shape.hidden), (weights.down, shape.width))
        for part in matrix.values
    ]


class _Ggml:
    def __init__(self, path: str) -> None:
        self.ggml = ggml = ggml_calls.open_library(path)
        registry = ggml.backend_cpu_reg()
        self._device = ggml.backend_reg_dev_get(registry, 0)
        address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        extra = takewhile(bool, ggml_calls.ExtraBufferTypes(address)(self._device))
        self.buffer_types = {ggml.backend_buft_name(each).decode(): each for each in extra}

    def _takes(self, buffer_type: int, kind: int, sizes: tuple[int, int, int]) -> bool:
        """Whether mul_mat_id runs on such weights in that type of buffer, as llama.cpp asks."""
        ggml, arena = self.ggml, _Arena(self.ggml, 4)
        weights, ids = arena.tensor(kind, *sizes), arena.tensor(ggml_calls.I32, 1, 1)
        x = arena.tensor(ggml_calls.F32, 1, 1, sizes[2])
        buffer = arena.own(ggml.backend_buft_alloc_buffer(buffer_type, 0), ggml.backend_buffer_free)
        product = ggml.mul_mat_id(arena.context, weights, x, ids)
        ggml_calls.TensorHead.from_address(weights).buffer = buffer
        return bool(ggml.backend_dev_supports_op(self._device, product))

    def _load(
        self, originals: Sequence[Weights], buffer_type: int | None
    ) -> tuple[_Arena, list[list[int]]]:
        """Each copy's gate, up and down: in that type of buffer if it takes them, else in place."""
        ggml, arena = self.ggml, _Arena(self.ggml, 3 * len(originals))
        copies: list[list[int]] = []
        for weights in originals:
            tensors = []
            for index, (kind, sizes, values) in enumerate(_matrices(weights)):
                tensors.append(tensor := arena.tensor(kind, *sizes))
                if not (buffer_type and self._takes(buffer_type, kind, sizes)):
                    arena.place(tensor, values)
                    continue
                size = ggml.backend_buft_get_alloc_size(buffer_type, tensor)
                buffer = ggml.backend_buft_alloc_buffer(buffer_type, size)
                data = ggml.backend_buffer_get_base(arena.own(buffer, ggml.backend_buffer_free))
                ggml.backend_tensor_alloc(buffer, tensor, data)
                if copies:  # copying is faster than repacking again
                    ctypes.memmove(data, ggml.get_data(copies[0][index]), size)
                else:
                    ggml.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)
            copies.append(tensors)
        return arena, copies

    def _graph(self, arena: _Arena, matrices: list[int], weights: Weights, batch: Batch) -> Any:
        ggml, context, shape = self.ggml, arena.context, weights.shape
        routes, (gate, up, down) = route(weights, batch.logits), matrices
        x, ids = arena.wrap(batch.x.float()[:, None]), arena.wrap(routes.ids.int())
        gate, up = (ggml.mul_mat_id(context, matrix, x, ids) for matrix in (gate, up))
        rows = ggml.mul_mat_id(context, down, ggml.swiglu_split(context, gate, up), ids)
        rows = ggml.mul(context, rows, arena.wrap(routes.weights[..., None]))
        graph, row = ggml.new_graph_custom(context, _tensors(shape.top_k), False), 4 * shape.hidden
        views = [
            ggml.view_2d(context, rows, shape.hidden, len(batch.x), shape.top_k * row, slot * row)
            for slot in range(shape.top_k)
        ]
        for view in views:
            ggml.build_forward_expand(graph, view)
        total = views[0]
        for view in views[1:]:
            total = ggml.add(context, total, view)
        if batch.out.dtype == torch.float32 and shape.top_k > 1:
            arena.place(total, batch.out)
        else:
            total = ggml.cpy(context, total, arena.wrap(batch.out))
        ggml.build_forward_expand(graph, total)
        return graph

    def _set_up(self, library: Library, batches: Sequence[Batch], buffer_type: int | None) -> Call:
        ggml, threads = self.ggml, torch.get_num_threads()
        _, copies = library.converted_copies(self._load, buffer_type)
        arena = _Arena(ggml, _tensors(library.weights.shape.top_k), len(batches))
        params = ggml.threadpool_params_default(threads)
        params.poll = _POLL
        backend = arena.own(ggml.backend_cpu_init(), ggml.backend_free)
        ggml.backend_cpu_set_n_threads(backend, threads)
        pool = arena.own(ggml.threadpool_new(params), ggml.threadpool_free)
        ggml.backend_cpu_set_threadpool(backend, pool)
        # The graphs are alike, so they all get the same scratch memory.
        scratch = arena.own(ggml.gallocr_new(ggml.backend_cpu_buffer_type()), ggml.gallocr_free)
        graphs = {}
        for batch in batches:
            graphs[id(batch)] = self._graph(arena, copies[batch.copy], library.weights, batch)
            if not ggml.gallocr_alloc_graph(scratch, graphs[id(batch)]):
                raise MemoryError("ggml could not allocate")
        return lambda batch: arena.ggml.backend_graph_compute(backend, graphs[id(batch)])

    def prepare(self, library: Library, batches: Sequence[Batch]) -> Variants:
        variants: dict[str, int | None] = {"plain": None}
        for name, buffer_type in self.buffer_types.items():
            if any(self._takes(buffer_type, *each[:2]) for each in _matrices(library.weights)):
                variants[name.lower().removeprefix("cpu_")] = buffer_type
        return {name: partial(self._set_up, library, batches, v) for name, v in variants.items()}


def _tensors(top_k: int) -> int:
    """The most that a graph has."""
    return 16 + 2 * top_k


def load(name: str) -> Peer:
    if VARIABLE not in os.environ:
        raise LookupError(f"{VARIABLE} must name libggml-cpu.so, which `./dev bench cpu` builds")
    peer = _Ggml(os.environ[VARIABLE])
    extra = ", ".join(peer.buffer_types) or "none"
    description = f"mul_mat_id of ggml {peer.ggml.version().decode()} (extra buffer types: {extra})"
    return Peer(description, peer.prepare, list(GGUF_FORMATS), precision="int8")
