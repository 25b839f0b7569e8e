"""The public names against the header's. tests/header checks the declarations themselves."""

import moekern
from moekern import _abi


def test_statuses() -> None:
    statuses = {status.name.lower(): status.value for status in moekern.Status}
    assert statuses | {"ok": 0} == _abi.STATUS_BY_NAME


def test_version() -> None:
    major, minor, patch = moekern.version()
    assert major * 1_000_000 + minor * 1000 + patch == _abi.VERSION
