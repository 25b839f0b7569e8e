"""Runs experts on whatever tensors a call brings, and holds none of them."""

import threading
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._context import Context, context_for
from .._layer import BorrowingLayer, Layer
from ._banks import Form, bank_of, check_weights, copied, lie_ready, routed

_MOST_LAYERS = 1024

# By all that a layer knows of its tensors, so it serves any that come to lie in the same way.
_layers: dict[object, Layer] = {}
_cpu_contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()
_in_use = threading.local()


def context_of(tensor: Tensor) -> Context:
    return cpu_context() if tensor.is_cpu else context_for("the experts' weight", tensor, None)


def cpu_context() -> Context:
    """One with as many threads as torch has now. That count can differ from thread to thread."""
    threads = torch.get_num_threads()
    if (context := _cpu_contexts.get(threads)) is None:
        _layers.clear()  # they would keep earlier contexts, and so their threads, alive
        context = _cpu_contexts[threads] = Context(threads=threads)
    _in_use.context = context
    return context


def placing(tensors: Iterable[Tensor]) -> list[object]:
    """Changes unless a layer that was made on `tensors` can still run."""
    return [(t.data_ptr(), t.get_device(), t.dtype, t.shape, t.stride()) for t in tensors]


def run_experts(
    form: Form,
    tensors: Sequence[Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    dtype: torch.dtype | None,
) -> Tensor:
    """`dtype` is one that the weights must be cast to."""
    key = (form, dtype, x.is_cpu and torch.get_num_threads(), *placing(tensors))
    if (layer := _layers.get(key)) is None:
        check_weights(form, tensors)
        context = context_of(tensors[0])
        if not lie_ready(form, tensors, dtype):
            chosen, ids = routed(ids, len(tensors[0]))
            tensors = copied(form, tensors, context, dtype, chosen)
            key = (*key[:3], *placing(tensors))
            layer = _layers.get(key)
        if layer is None:
            if len(_layers) >= _MOST_LAYERS:
                _layers.clear()
            layer = _layers[key] = BorrowingLayer(bank_of(form, tensors), context=context)
    return layer(x, ids=ids, weights=weights)
