"""Takes out of a text what could identify this machine or its user."""

import contextlib
import os
import platform
import pwd
import re
import sys

# Shorter values of variables, and version numbers, occur by chance and are no secrets.
_SHORTEST_VALUE = 8
_VERSION = r"\d+(\.\d+){1,2}"
_REST_OF_PATH = r"[^\s\"':,()]*"
_PACKAGE_FILE = re.compile(r"File \"[^\"\n]*/(moekern/[\w/]+\.py)\"")


def redacted(text: str) -> str:
    """Without paths, host and user names, and the environment's values.

    A traceback keeps the names of this package's files.
    """
    text = _PACKAGE_FILE.sub(r"File \1", text)
    for value in sorted(_values(), key=len, reverse=True):
        if "/" in value:  # a known path may have spaces
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w){_REST_OF_PATH}", "<path>", text)
        elif len(value) >= _SHORTEST_VALUE and not re.fullmatch(_VERSION, value):
            text = text.replace(value, "<value>")
    text = re.sub(r"File \"[^\"\n]*\"", "File <path>", text)
    text = re.sub(rf"(?<![\w>])(?:~|\.\.?)?/\w{_REST_OF_PATH}", "<path>", text)
    for name in sorted(_names(), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return text


def _values() -> set[str]:
    values = {*os.environ.values(), *sys.path, sys.prefix, os.path.expanduser("~")}
    with contextlib.suppress(OSError):  # it may have been removed
        values.add(os.getcwd())
    values |= {part for value in values if "/" in value for part in value.split(os.pathsep)}
    return values - {"/"}


def _names() -> set[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    names |= {os.environ.get(key, "") for key in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME")}
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}
