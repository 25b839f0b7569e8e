"""Tells quickly whether modules are still as they were, and holds none of their tensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ._layers import placing
from ._refusals import DENSE


class Snapshot:
    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        configs = {id(each.config): each.config for each in modules if "config" in vars(each)}
        self._live: list[dict[Any, Any]] = [vars(config) for config in configs.values()]
        self._tables: list[dict[str, Any]] = []
        for each in modules:
            self._live += vars(each), each._modules, each._forward_hooks, each._forward_pre_hooks
            self._tables += each._parameters, each._buffers
        self._copies = [dict(table) for table in self._live]
        self._state = self._present_state()

    def holds(self) -> bool:
        return self._live == self._copies and self._present_state() == self._state is not None

    def tensors(self) -> Iterator[Tensor]:
        return (t for table in self._tables if table for t in table.values() if t is not None)

    def _present_state(self) -> list[object] | None:
        tensors = list(self.tensors())
        if not DENSE.issuperset(map(type, tensors)):
            return None
        forwards = [type(module).forward for module in self._modules]
        return [forwards, *map(id, tensors), *placing(tensors)]
