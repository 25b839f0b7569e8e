"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import Error

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class _MissingFileError(Error):
    pass


class Files:
    """A file is fetched and opened only when a tensor in it is asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise Error(f"source is {source!r}; it must be a folder or a hub name")
        self._source = os.fspath(source)
        self._folder = Path(os.path.expanduser(self._source))
        self._on_hub = isinstance(source, str) and not self._folder.exists()
        self._revision = revision
        self._opened: dict[str, Any] = {}
        if not (self._on_hub or self._folder.is_dir()):
            raise Error(f"source is {self._source!r}; it must be a folder or a hub name")
        if revision is not None and not self._on_hub:
            raise Error(f"revision is {revision!r}; a folder, as {self._source} is, has none")
        path = self._path(_CONFIG)
        self._revision = path.parent.name  # the hub's commit, so that all files are of one
        self.config = _read_object(path)

    def locations(self) -> dict[str, str]:
        """Each tensor's file. Other files, such as a consolidated copy, do not count."""
        try:
            path = self._path(_INDEX)
        except _MissingFileError:
            return self._single_file()
        index = _read_object(path).get("weight_map")
        if not (isinstance(index, dict) and all(isinstance(v, str) for v in index.values())):
            raise Error(f"{path} has no weight_map from tensors to files; it must have one")
        files = set(index.values())
        if self._on_hub or _SINGLE in files or not (self._folder / _SINGLE).exists():
            return index
        # Saving a model over another leaves the old index, or the old single file, behind.
        if any((self._folder / file).exists() for file in files):
            raise Error(
                f"{self._source} has both {_SINGLE} and the files of {_INDEX}; "
                "remove whichever is out of date"
            )
        return self._single_file()

    def optional_object(self, file: str) -> dict[str, Any] | None:
        try:
            return _read_object(self._path(file))
        except _MissingFileError:
            return None

    def tensor(self, name: str, file: str) -> Tensor:
        """A view of the mapped file: only the pages that are then used get read."""
        try:
            tensor: Tensor = self._open(file).get_tensor(name)
        except SafetensorError as reason:
            raise Error(f"{name} cannot be read from {file}: {reason}") from reason
        return tensor

    def _single_file(self) -> dict[str, str]:
        try:
            return dict.fromkeys(self._open(_SINGLE).keys(), _SINGLE)
        except _MissingFileError as reason:
            raise Error(f"there is no {_INDEX}, and {reason}") from reason

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = self._path(file)
            try:
                self._opened[file] = safe_open(path, "pt")
            except (SafetensorError, OSError) as reason:
                raise Error(f"{path} cannot be read as safetensors: {reason}") from reason
        return self._opened[file]

    def _path(self, file: str) -> Path:
        if self._on_hub:
            return self._download(file)
        if not (self._folder / file).is_file():
            raise _MissingFileError(f"{self._source} has no file {file}")
        return self._folder / file

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._source, file, revision=self._revision))
        except (errors.EntryNotFoundError, OSError, ValueError) as reason:
            kind = _MissingFileError if isinstance(reason, errors.EntryNotFoundError) else Error
            message = f"{self._source} is no folder, and the hub gave no {file} for it: {reason}"
            raise kind(message) from reason


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, so that it takes a BOM and UTF-16
    except (OSError, ValueError) as reason:
        raise Error(f"{path} cannot be read as JSON: {reason}") from reason
    if not isinstance(value, dict):
        raise Error(
            f"{path} holds a value of type {type(value).__name__}; it must hold a JSON object"
        )
    return value
