"""A GGUF file, or the splits of one. The gguf package reads their headers."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .._blocks import GGUF_BLOCKS
from .._errors import Error, Status
from ._files import refuse_dangling, unreadable

PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ENCODINGS = {name.removeprefix("gguf_").upper(): name for name in GGUF_BLOCKS}
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_CACHED_HEADERS = 256


class Entry(NamedTuple):
    file: Path
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # of the weights, with the inputs last
    start: int
    size: int


class _Header(NamedTuple):
    keys: dict[str, Any]
    entries: dict[str, Entry]


def is_gguf(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(os.path.expanduser(source))
    return path.suffix == ".gguf" and not path.is_dir()


class GgufFiles:
    """`source` is any one of the splits. A file is mapped only when a tensor in it is asked for."""

    has_values = True
    described_by = "the file's header"

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        path = Path(os.path.expanduser(source))
        if revision is not None:
            raise Error(f"revision is {revision!r}; a file, as {path} is, has none")
        paths = _splits(path)
        headers = [_header(each) for each in paths]
        self.path, self.keys = paths[0], headers[0].keys
        self.entries: dict[str, Entry] = {}
        self._maps: dict[Path, NDArray[np.uint8]] = {}
        for index, (file, header) in enumerate(zip(paths, headers, strict=True)):
            stated = header.keys.get("split.no", 0), header.keys.get("split.count") or 1
            if stated != (index, len(paths)):
                found = f"{file} has split.no {stated[0]} and split.count {stated[1]}"
                raise Error(f"{found}; by its name they must be {index} and {len(paths)}")
            for name, entry in header.entries.items():
                if (first := self.entries.setdefault(name, entry)) is not entry:
                    raise Error(f"both {first.file} and {file} have a tensor {name}; only one may")

    def tensor(self, name: str, file: str) -> Tensor:
        """A view of the read-only map. A quantised one has the bytes of each block last."""
        entry = self.entries[name]
        if entry.type not in PLAIN_TYPES and entry.type not in ENCODINGS:
            rule = f"it must be one of {', '.join([*PLAIN_TYPES, *ENCODINGS])}"
            raise Error(f"{name} in {file} has type {entry.type}; {rule}", Status.UNSUPPORTED)
        if entry.file not in self._maps:
            self._maps[entry.file] = np.memmap(entry.file, mode="r")
        # Unlike from_numpy, this takes read-only memory without a warning.
        data = from_dlpack(self._maps[entry.file][entry.start : entry.start + entry.size])
        if dtype := PLAIN_TYPES.get(entry.type):
            return data.view(dtype).view(entry.shape)
        weights, size = GGUF_BLOCKS[ENCODINGS[entry.type]]
        return data.view(*entry.shape[:-1], entry.shape[-1] // weights, size)

    def opened_tensors(self, prefix: str) -> Iterator[tuple[str, str]]:
        """There is no index that could hide one."""
        return iter(())


def _splits(path: Path) -> list[Path]:
    match = _SPLIT.fullmatch(path.name)
    if not (match and 0 < int(match[2]) <= int(match[3])):
        return [path]
    numbers = range(1, int(match[3]) + 1)
    return [path.with_name(f"{match[1]}-{n:05}-of-{match[3]}.gguf") for n in numbers]


def _header(path: Path) -> _Header:
    if not path.is_file():
        refuse_dangling(path)
        is_split = _SPLIT.fullmatch(path.name)
        rule = "all splits must be in one folder" if is_split else "a GGUF file must be on disk"
        raise Error(f"there is no file {path}; {rule}")
    status = path.stat()
    return _read_header(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(_CACHED_HEADERS)
def _read_header(path: Path, _version: object) -> _Header:
    """Cached, since the reader takes seconds over a vocabulary, and models have many layers."""
    try:
        import gguf
    except ImportError as reason:
        raise Error(f"{reason}; install moekern[checkpoint]", Status.UNAVAILABLE) from reason
    try:
        reader = gguf.GGUFReader(path)
        fields = (f for f in reader.fields.values() if not f.name.startswith("tokenizer."))
        keys = {field.name: field.contents() for field in fields}
    except (IndexError, KeyError, OSError, OverflowError, ValueError) as reason:
        raise _refusal(path, reason) from reason
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise Error(f"{path} is big-endian; it must be little-endian", Status.UNSUPPORTED)
    entries = {
        t.name: Entry(
            path, t.tensor_type.name, tuple(t.shape.tolist()[::-1]), t.data_offset, t.n_bytes
        )
        for t in reader.tensors
    }
    return _Header(keys, entries)


def _refusal(path: Path, reason: Exception) -> Error:
    """The reader's own errors are NumPy's for short arrays, and an enum's for unknown types."""
    if match := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(reason)):
        found = f"{path} has a tensor of type {match[1]}"
        return Error(f"{found}, which the gguf package does not know", Status.UNSUPPORTED)
    if isinstance(reason, IndexError) or re.search("reshape|larger dtype|empty", str(reason)):
        return Error(
            f"{path} is truncated: its {path.stat().st_size} bytes end before all that its "
            "header lists; download it again"
        )
    return unreadable(path, "GGUF", reason)
