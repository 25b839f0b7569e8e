"""The tensors of one decoder layer, by their names within it."""

import re
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._errors import Error, Status
from ._files import INDEX, Files
from ._headers import DTYPES

HALF_DTYPES = (torch.bfloat16, torch.float16)
PLAIN_DTYPES = (*HALF_DTYPES, torch.float32)
INDEX_DTYPES = (torch.int64, torch.int32)
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Places = dict[str, dict[str, str]]  # a layer's prefixes, and the file of each name after them

# Not vision towers or speech decoders, which have layers too.
_TEXT_MODEL = r"(?:(?:model|language_model|backbone|decoder|llm|thinker)\.)*"
# DBRX has blocks, and so has Kimi K2.5 as transformers saves it.
_DECODER = r"layers|(?:transformer|language_model\.model)\.blocks"
_PREDICTOR = r"mtp(?:\.layers|_layers|_block)?"
_LAYER = re.compile(rf"{_TEXT_MODEL}(?:{_DECODER}|({_PREDICTOR}))\.(\d+)\.")


def by_layer(files: Files, decoder_layers: int) -> tuple[dict[int, Places], int]:
    """Each layer's tensors, and how many layers there are that only a multi-token predictor's
    names can have. Those are counted on from the decoder's."""
    layers: dict[int, Places] = {}
    predictors = 0
    for name, file in files.locations().items():
        if match := _LAYER.match(name):
            number = int(match[2])
            if match[1]:
                predictors = max(predictors, number + 1)
                number += decoder_layers
            layers.setdefault(number, {}).setdefault(match[0], {})[name[match.end() :]] = file
    return layers, predictors


class Source(Protocol):
    """What Tensors needs of a checkpoint's files."""

    has_values: bool
    described_by: str  # what gives the sizes, in messages

    def tensor(self, name: str, file: str) -> Tensor: ...

    def opened_tensors(self, prefix: str) -> Iterator[tuple[str, str]]: ...


class Tensors:
    """Keeps track of which tensors are accounted for, so that none is silently left out."""

    def __init__(self, files: Source, layer: int, places: Places) -> None:
        if not places:
            raise Error(f"the checkpoint has no tensor named like model.layers.{layer}.*")
        if len(places) > 1:
            raise Error(
                f"the checkpoint has both {'* and '.join(sorted(places))}*; it must have one"
            )
        [(self.prefix, self._locations)] = places.items()
        self.has_values = files.has_values  # else only names, dtypes and shapes can be checked
        self._files = files
        self._unread = set(self._locations)

    def matching(self, pattern: str) -> list[str]:
        """The names that start with a match of `pattern`."""
        return sorted(filter(re.compile(pattern).match, self._locations))

    def find(self, *names: str) -> str | None:
        """The one of these spellings that the checkpoint has, if any."""
        found = [name for name in names if name in self._locations]
        if len(found) > 1:
            both = " and ".join(self.prefix + name for name in found)
            raise Error(f"the checkpoint has both {both}; it must have one")
        return found[0] if found else None

    def require(self, *names: str) -> str:
        if (name := self.find(*names)) is None:
            wanted = " or ".join(self.prefix + name for name in names)
            raise Error(f"the checkpoint has no tensor {wanted}")
        return name

    def dtype(self, name: str) -> torch.dtype:
        return self._view(name).dtype

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._view(name).shape)

    def stored_as(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Its dtype and shape, as the file's header has them."""
        dtype, shape = DTYPE_NAMES[self.dtype(name)], self.shape(name)
        return dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape

    def read(
        self,
        name: str,
        dtypes: Sequence[torch.dtype] = PLAIN_DTYPES,
        shapes: Sequence[tuple[int, ...]] = (),
    ) -> Tensor:
        """A view of the file, with one of `dtypes` and, if any are given, one of `shapes`."""
        tensor = self._view(name)
        self._unread.discard(name)
        if tensor.dtype not in dtypes:
            found, *allowed = (str(each).removeprefix("torch.") for each in (tensor.dtype, *dtypes))
            raise Error(
                f"{self.prefix}{name} has dtype {found}; it must be {' or '.join(allowed)}",
                Status.UNSUPPORTED,
            )
        if shapes and tensor.shape not in shapes:
            raise self.wrong_shape(name, shapes[0])
        return tensor

    def wrong_shape(self, name: str, shape: Sequence[int]) -> Error:
        found = f"{self.prefix}{name} has shape {list(self.shape(name))}"
        return Error(f"{found}; by {self._files.described_by} it must be {list(shape)}")

    def skip(self, pattern: str) -> None:
        self.skip_names(self.matching(pattern))

    def skip_names(self, names: Sequence[str]) -> None:
        self._unread.difference_update(names)

    def skip_zeros(self, names: Sequence[str]) -> None:
        unread = self._unread.intersection(names)
        self._unread -= {n for n in unread if not (self.has_values and self._view(n).float().any())}

    def skip_empty(self, pattern: str) -> None:
        self._unread -= {name for name in self.matching(pattern) if not self._view(name).numel()}

    def refuse_unread(self, pattern: str) -> None:
        """Other readers take every tensor of a file, so the index must not hide one either."""
        in_scope = re.compile(rf"{re.escape(self.prefix)}(?:{pattern})")
        for name, file in self._files.opened_tensors(self.prefix):
            if in_scope.match(name) and name.removeprefix(self.prefix) not in self._locations:
                raise Error(f"{file} has a tensor {name}, which {INDEX} does not list")
        if unread := self._unread.intersection(self.matching(pattern)):
            raise Error(
                f"the checkpoint has a tensor {self.prefix}{min(unread)}; "
                f"the layer that {self._files.described_by} describes has no place for it"
            )

    def _view(self, name: str) -> Tensor:
        return self._files.tensor(self.prefix + name, self._locations[self.require(name)])
