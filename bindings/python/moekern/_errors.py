"""The one exception, and checks of scalars that ctypes would silently wrap or coerce."""

import enum
import operator
from collections.abc import Mapping
from typing import Any

from . import _abi

INT_MAX = 2**31 - 1


class Status(enum.IntEnum):
    """Why a call failed; moekern.h describes each."""

    INVALID_ARGUMENT = _abi.STATUS_INVALID_ARGUMENT
    INVALID_HANDLE = _abi.STATUS_INVALID_HANDLE
    UNSUPPORTED = _abi.STATUS_UNSUPPORTED
    UNAVAILABLE = _abi.STATUS_UNAVAILABLE
    OUT_OF_MEMORY = _abi.STATUS_OUT_OF_MEMORY
    DEVICE_ERROR = _abi.STATUS_DEVICE_ERROR
    INTERNAL = _abi.STATUS_INTERNAL


class Error(Exception):
    """A refused or failed call. `status` compares equal to a member of `Status`."""

    def __init__(self, message: str, status: int = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} is {value!r}; it must be an integer") from None
    if not lowest <= number <= highest:
        raise Error(f"{name} is {number}; it must be from {lowest} to {highest}")
    return number


def choice(name: str, value: object, options: Mapping[str, int]) -> int:
    if not isinstance(value, str) or value not in options:
        raise Error(f"{name} is {value!r}; it must be {' or '.join(map(repr, options))}")
    return options[value]
