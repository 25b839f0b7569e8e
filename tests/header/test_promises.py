"""Edits the first kept header as a later release might, and checks what `./dev abi` would say."""

import pytest

from scripts.abi import breaches
from scripts.header import read
from scripts.shell import ROOT

KEPT = (ROOT / "abi/0.1/moekern.h").read_text()
NEXT = KEPT.replace("MOEKERN_VERSION 1000", "MOEKERN_VERSION 2000")

# The text, what takes its place, and the name that the one finding must begin with.
EDITS = [
    ("} moekern_sum_args;", "size_t more; } moekern_sum_args;", None),
    ("int reserved;     /* zero */\n} moekern_bank;", "int use; } moekern_bank;", None),
    ("MOEKERN_MAX_TOP_K 32", "MOEKERN_MAX_TOP_K 64", None),
    ("MOEKERN_PDL_OFF = 1", "MOEKERN_PDL_OFF = 1, MOEKERN_PDL_MORE = 2", None),
    ("int moekern_version(void);", "int moekern_version(void); int moekern_more(void);", None),
    ("MOEKERN_MAX_TOP_K 32", "MOEKERN_MAX_TOP_K 16", "MOEKERN_MAX_TOP_K"),
    ("MOEKERN_MAX_RANK 4", "MOEKERN_MAX_RANK 5", "MOEKERN_MAX_RANK"),
    ("MOEKERN_PDL_OFF = 1", "MOEKERN_PDL_OFF = 2", "MOEKERN_PDL_OFF"),
    (", MOEKERN_PDL_OFF = 1", "", "MOEKERN_PDL_OFF"),
    ("} moekern_tensor;", "size_t more; } moekern_tensor;", "moekern_tensor"),
    ("size_t top_groups;", "int top_groups;", "moekern_routing"),
    ("float slack;", "size_t more; float slack;", "moekern_rebalance_args"),
    ("size_t replica_offset;", "", "moekern_token_routing"),
    (
        "int reserved;     /* zero */\n} moekern_bank;",
        "size_t use; } moekern_bank;",
        "moekern_bank",
    ),
    ("size_t exchange_count", "int exchange_count", "moekern_exchange_connect"),
    ("int moekern_version(void);", "", "moekern_version"),
    ("typedef int moekern_status;", "typedef long moekern_status;", "moekern_status"),
    ("all_to_all)(void *user, ", "all_to_all)(", "moekern_all_to_all"),
]


def blamed(header: str) -> list[str]:
    found = breaches(read(KEPT), read(header))
    return [finding.split()[0] for finding in found]


def test_the_same_header_passes() -> None:
    assert blamed(KEPT) == []


@pytest.mark.parametrize(("old", "new", "name"), EDITS)
def test_edit(old: str, new: str, name: str | None) -> None:
    assert KEPT.count(old) == 1
    assert blamed(NEXT.replace(old, new)) == ([name] if name else [])
    assert blamed(KEPT.replace(old, new)), "it passes without a new minor number"
