"""Tests are written in NumPy; `put` and `get` move arrays to and from the kind under test."""

import ml_dtypes
import numpy as np
import pytest


class NumpyArrays:
    device = "cpu"

    def put(self, array):
        return array

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array


class TorchArrays:
    def __init__(self, device):
        self.torch = pytest.importorskip("torch")
        self.device = device

    def put(self, array):
        if array is None:
            return None
        tensor = self.torch.empty(array.shape, dtype=getattr(self.torch, array.dtype.name))
        if array.size:
            tensor.view(-1).view(self.torch.uint8).numpy()[:] = array.ravel().view(np.uint8)
        return tensor.to(self.device)

    def get(self, tensor):
        assert tensor.device.type == self.device
        name = str(tensor.dtype).removeprefix("torch.")
        raw = tensor.cpu().contiguous().flatten().view(self.torch.uint8).numpy()
        return raw.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def put_all(arrays, options):
    """`options`, with each NumPy array among its values, or in a tuple there, moved."""

    def put(value):
        if isinstance(value, tuple):
            return tuple(map(put, value))
        return arrays.put(value) if isinstance(value, np.ndarray) else value

    return {name: put(value) for name, value in options.items()}
