"""A checkpoint's tensors as its files' headers give them: names, dtypes and shapes."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._errors import Error, Status
from ._files import Files, MissingFileError

DTYPES = {  # by safetensors' names
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
Entry = tuple[str, tuple[int, ...]]


class Headers(Files):
    """Its tensors have no values. From the hub it downloads no weights."""

    has_values = False

    def tensor(self, name: str, file: str) -> Tensor:
        if (entry := self._open(file).get(name)) is None:
            raise Error(f"{name} cannot be read from {file}: the file has no such tensor")
        if entry[0] not in DTYPES:
            raise Error(f"{name} has dtype {entry[0]}, which no format has", Status.UNSUPPORTED)
        return _empty(*entry)

    def _has(self, file: str) -> bool:
        if not (self._on_hub and file.endswith(".safetensors")):
            return super()._has(file)
        try:
            self._open(file)
        except MissingFileError:
            return False
        return True

    def _read(self, file: str) -> dict[str, Entry]:
        if self._on_hub:
            from huggingface_hub import try_to_load_from_cache

            # The cache also remembers which files do not exist.
            if try_to_load_from_cache(self._source, file, revision=self._revision) is None:
                return self._fetch(file)
        opened = super()._read(file)
        views: dict[str, Any] = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return {name: (view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}

    def _fetch(self, file: str) -> dict[str, Entry]:
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            header = parse_safetensors_file_metadata(self._source, file, revision=self._revision)
        except Exception as reason:  # its HTTP client, whose errors pass through, varies by release
            is_missing = isinstance(reason, errors.EntryNotFoundError | errors.OfflineModeIsEnabled)
            message = f"the hub gave no header of {file} for {self._source}: {reason}"
            raise (MissingFileError if is_missing else Error)(message) from reason
        return {name: (each.dtype, tuple(each.shape)) for name, each in header.tensors.items()}


@functools.lru_cache(maxsize=256)
def _empty(dtype: str, shape: tuple[int, ...]) -> Tensor:
    if dtype == "F4":  # torch counts pairs
        shape = (*shape[:-1], shape[-1] // 2)
    return torch.empty(shape, dtype=DTYPES[dtype], device="meta")
