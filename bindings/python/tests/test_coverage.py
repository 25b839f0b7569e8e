"""The binding reaches all that test_header.py shows to be declared."""

import ctypes
import gc
import re
from pathlib import Path

import cases
import moekern
import numpy as np
from cases import EXPERTS, HIDDEN, TOP_K
from moekern import _abi, _library
from moekern._check import four_bit

SOURCES = Path(moekern.__file__).parent.glob("*.py")
CODE = "".join(path.read_text() for path in SOURCES if path.name != "_abi.py")


def use_everything():
    moekern.version(), moekern.library_info()
    context = moekern.Context(threads=1)
    assert context.info.workers == 1
    context.upload(np.zeros(1, "f")), context.synchronize()
    parts, (x, logits) = cases.experts("fp8"), cases.batch(2)
    weights, ids = moekern.route(logits, TOP_K)
    rows = cases.run_stages(x, parts, ids, weights).rows
    moekern.Layer(*parts, context=context)(x, ids=ids, weights=weights)
    moekern.linear(x, moekern.repack(x.T.copy()))
    moekern.pack(**four_bit.make("mxfp4", (1, 16, 32), 0)[0])
    moekern.rebalance(np.ones((1, 2)), 2, 1, 1, 1)
    (transport,) = moekern.thread_transports(1)
    sizes = EXPERTS, TOP_K, HIDDEN, len(x)
    with moekern.Exchange(0, 1, *sizes, context=context, transport=transport) as exchange:
        moekern.connect([exchange])
        exchange.dispatch(x, ids, weights), exchange.combine(rows, weights, ids)
        exchange.sum(np.ones(EXPERTS, "i")), exchange.check()


def test_public_calls_reach_every_function(monkeypatch):
    functions, called = _library._functions(), set()
    for name, function in functions.items():
        monkeypatch.setitem(functions, name, lambda *a, n=name, f=function: called.add(n) or f(*a))
    use_everything()
    gc.collect()
    assert set(_abi.FUNCTIONS) - called == {"status_name"}  # Status has the names itself


def test_statuses_have_the_librarys_names():
    for status in moekern.Status:
        name = _library._functions()["status_name"](status).decode()
        assert name.upper().replace(" ", "_").removesuffix("_ERROR") == status.name.removesuffix(
            "_ERROR"
        )


def test_every_field_is_named():
    structs = [kind for kind in vars(_abi).values() if hasattr(kind, "_fields_")]
    assert all(issubclass(kind, ctypes.Structure) for kind in structs) and len(structs) > 20
    fields = {name for kind in structs for name, _ in kind._fields_}
    unnamed = {name for name in fields if not re.search(rf"\b{name}\b", CODE)}
    assert unnamed == {"reserved"}


def test_every_choice_is_offered():
    """Those that are zero are the defaults, and limits are the library's to enforce."""
    choices = {n for n, v in vars(_abi).items() if n.isupper() and isinstance(v, int) and v}
    missing = {name for name in choices if not re.search(rf"_abi\.{name}\b", CODE)}
    assert {name for name in missing if not name.startswith("MAX_")} == {"STACK_BYTES"}
