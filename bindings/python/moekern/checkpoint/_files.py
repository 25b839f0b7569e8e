"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import bisect
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import Error

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_SOURCES = "a folder, a hub name or a file whose name ends in .gguf"
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".npz")
_LFS_POINTER = b"version https://git-lfs"


class MissingFileError(Error):
    pass


class Files:
    """A file is fetched and opened only when a tensor in it is asked for."""

    has_values = True
    described_by = CONFIG

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise Error(f"source is {source!r}; it must be {_SOURCES}")
        self._source = os.fspath(source)
        self._folder = Path(os.path.expanduser(self._source))
        self._on_hub = isinstance(source, str) and not os.path.lexists(self._folder)
        self._revision = revision
        self._opened: dict[str, Any] = {}
        self._names: dict[str, list[str]] = {}  # in each opened file, sorted
        if not (self._on_hub or self._folder.is_dir()):
            refuse_dangling(self._folder)
            raise Error(f"source is {self._source!r}; it must be {_SOURCES}")
        if revision is not None and not self._on_hub:
            raise Error(f"revision is {revision!r}; a folder, as {self._source} is, has none")
        self.config_path = path = self._path(CONFIG)
        self._revision = path.parent.name  # the hub's commit, so that all files are of one
        self.config = _read_object(path)

    def locations(self) -> dict[str, str]:
        """Each tensor's file. Other files, such as a consolidated copy, do not count."""
        try:
            path = self._path(INDEX)
        except MissingFileError:
            return self._single_file()
        index = _read_object(path).get("weight_map")
        if not (isinstance(index, dict) and all(isinstance(v, str) for v in index.values())):
            raise Error(f"{path} has no weight_map from tensors to files; it must have one")
        files = set(index.values())
        if SINGLE in files or not self._has(SINGLE):
            return index
        # Saving a model over another leaves the old index, or the old single file, behind.
        if any(map(self._has, sorted(files))):
            raise Error(
                f"{self._source} has both {SINGLE} and the files of {INDEX}; "
                "remove whichever is out of date"
            )
        return self._single_file()

    def optional_object(self, file: str) -> dict[str, Any] | None:
        try:
            return _read_object(self._path(file))
        except MissingFileError:
            return None

    def adapter_tensors(self) -> list[str]:
        """Those of a PEFT adapter beside the weights."""
        if not self._has(_ADAPTER_CONFIG):
            return []
        if not self._has(ADAPTER_WEIGHTS):
            raise Error(
                f"{self._source} has {_ADAPTER_CONFIG} without {ADAPTER_WEIGHTS}, so what the "
                "adapter changes is unknown; merge it into the weights, or move it away"
            )
        return list(self._open(ADAPTER_WEIGHTS).keys())

    def opened_tensors(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Each name with this prefix in the files that have been opened, with its file."""
        for file, names in self._names.items():
            start, stop = (bisect.bisect_left(names, prefix + end) for end in ("", "\U0010ffff"))
            yield from ((name, file) for name in names[start:stop])

    def tensor(self, name: str, file: str) -> Tensor:
        """A view of the mapped file: only the pages that are then used get read."""
        try:
            tensor: Tensor = self._open(file).get_tensor(name)
        except SafetensorError as reason:
            raise Error(f"{name} cannot be read from {file}: {reason}") from reason
        return tensor

    def _single_file(self) -> dict[str, str]:
        try:
            return dict.fromkeys(self._open(SINGLE).keys(), SINGLE)
        except MissingFileError as reason:
            raise Error(f"there is no {INDEX}, and {reason}") from reason

    def _has(self, file: str) -> bool:
        try:
            self._path(file)
        except MissingFileError:
            return False
        return True

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            self._opened[file] = self._read(file)
            self._names[file] = sorted(self._opened[file].keys())
        return self._opened[file]

    def _read(self, file: str) -> Any:
        path = self._path(file)
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as reason:
            raise unreadable(path, "safetensors", reason) from reason

    def _path(self, file: str) -> Path:
        if self._on_hub:
            return self._download(file)
        if (path := self._folder / file).is_file():
            return path
        refuse_dangling(path)
        raise MissingFileError(f"{self._source} has no file {file}{self._others(file)}")

    def _others(self, missing: str) -> str:
        """Names weights in another form, which is the usual reason that these two are missing."""
        files = self._folder.iterdir() if missing in (CONFIG, SINGLE) else ()
        found = sorted(path.name for path in files if path.suffix in _WEIGHTS)
        return f", only weights such as {found[0]}" if found else ""

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._source, file, revision=self._revision))
        except (errors.EntryNotFoundError, OSError, ValueError) as reason:
            kind = MissingFileError if isinstance(reason, errors.EntryNotFoundError) else Error
            message = f"{self._source} is no folder, and the hub gave no {file} for it: {reason}"
            raise kind(message) from reason


def refuse_dangling(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise Error(
            f"{path} is a dangling link to {path.readlink()}; copy a cached model with its links "
            "followed, or download it again"
        )


def unreadable(path: Path, form: str, reason: Exception) -> Error:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as denied:
        return Error(f"{path} cannot be read: {denied.strerror}")
    if start == _LFS_POINTER:
        return Error(f"{path} is a Git LFS pointer, not the file itself; run git lfs pull")
    found = f"it has {path.stat().st_size} bytes and starts with {start!r}"
    return Error(f"{path} cannot be read as {form}: {reason}; {found}")


def _number(text: str) -> float:
    """Some tools write every number with a point."""
    return int(number) if (number := float(text)).is_integer() else number


def _read_object(path: Path) -> dict[str, Any]:
    try:
        # From bytes, so that it takes a BOM and UTF-16.
        value = json.loads(path.read_bytes(), parse_float=_number)
    except (OSError, ValueError) as reason:
        raise unreadable(path, "JSON", reason) from reason
    if not isinstance(value, dict):
        raise Error(
            f"{path} holds a value of type {type(value).__name__}; it must hold a JSON object"
        )
    return value
