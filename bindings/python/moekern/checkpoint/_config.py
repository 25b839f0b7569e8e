"""A checkpoint's config.json, as it applies to one layer of the text model."""

from collections.abc import Mapping
from typing import Any

from .._errors import Error, integer
from ._files import CONFIG
from ._rules import Stated

QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # the second is the older name


class Config:
    def __init__(self, values: dict[str, Any], layer: int) -> None:
        nested = _section(values, "text_config")
        text = nested or values
        by_layer = _section(text, "per_layer_config")
        for key in by_layer:
            if key.isdecimal() and int(key) == layer:
                text = text | _section(by_layer, key)
        self._values = text
        self.parts = [Stated(CONFIG, "text_config" if nested else "", text)]
        if nested:
            self.parts.append(Stated(CONFIG, "", values))
        model_type = text.get("model_type") or values.get("model_type")
        self.model_type = str(model_type).removesuffix("_text") if model_type else None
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

    def optional_size(self, key: str, highest: int) -> int:
        return count(key, self.get(key) or 0, 0, highest)

    def size(self, keys: tuple[str, ...], default: int | None, highest: int) -> int:
        """A figure that configs spell in several ways. Only one that is left out has a default."""
        present = [key for key in keys if key in self._values]
        found = {key: self._values[key] for key in present if self._values[key] is not None}
        if not found:
            if present or default is None:
                raise Error(
                    f"config.json has no value for {(present or keys)[0]}; it must have one"
                )
            return default
        if len({count(key, value, 1, highest) for key, value in found.items()}) > 1:
            both = " and ".join(f"{key} {value!r}" for key, value in found.items())
            raise Error(f"config.json has {both}; they must agree")
        return int(next(iter(found.values())))


def count(key: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool):
        raise Error(f"config.json's {key} is {value!r}; it must be an integer")
    return integer(f"config.json's {key}", value, lowest, highest)


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    return Stated(CONFIG, key, values.get(key) or {}).items()


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "a string" if isinstance(value, str) else "a list or object"
