"""The environment variable that turns on a server's plugin."""

import os

from ._errors import Error


def is_on(name: str) -> bool:
    value = os.environ.get(name) or "0"
    if value not in ("0", "1"):
        raise Error(f"{name} is {value!r}; it must be 0 or 1")
    return value == "1"
