"""A checkpoint's config.json: the text model's part of it, and what it says of quantisation."""

from collections.abc import Mapping
from typing import Any

from .._errors import INT_MAX, Error, integer


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = section(values, "text_config") or values
        model_type = self._values.get("model_type") or values.get("model_type")
        self.model_type = model_type and str(model_type).removesuffix("_text")
        keys = ("quantization_config", "compression_config")  # the second is the older name
        found = [section(part, key) for key in keys for part in (values, self._values)]
        self.quantization = next(filter(None, found), {})
        self.defaults: Mapping[str, Any] = {}

    def get(self, key: str) -> Any:
        """A value of the kind of its default, or None."""
        default = self.defaults.get(key)
        value = self._values.get(key, default)
        if value is not None and default is not None and _kind(value) != _kind(default):
            raise Error(f"config.json has {key} {value!r}; it must be {_kind(default)}")
        return value

    def figure(self, key: str) -> Any:
        if (value := self.get(key)) is None and not isinstance(self.defaults.get(key), bool):
            raise Error(f"config.json has no value for {key}; it must have one")
        return value

    def optional_size(self, key: str) -> int:
        return integer(f"config.json's {key}", self.get(key) or 0, 0, INT_MAX)

    def stated(self, *keys: str) -> tuple[str, Any] | None:
        """The key and value of a figure that configs spell in several ways."""
        found = [(key, self._values[key]) for key in keys if self._values.get(key) is not None]
        if any(value != found[0][1] for _, value in found):
            both = " and ".join(f"{key} {value!r}" for key, value in found)
            raise Error(f"config.json has {both}; they must agree")
        return found[0] if found else None

    def size(self, keys: tuple[str, ...], default: int | None, highest: int) -> int:
        key, value = self.stated(*keys) or (" or ".join(keys), default)
        return integer(f"config.json's {key}", value, 1, highest)


def section(values: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(found := values.get(key) or {}, dict):
        raise Error(f"config.json has {key} {found!r}; it must be an object")
    return found


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "a string" if isinstance(value, str) else "a list or object"
