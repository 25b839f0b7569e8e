"""examples/python/split.py."""

import dataclasses
import runpy
from pathlib import Path

import moekern
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/python/split.py"


@pytest.fixture
def run(monkeypatch):
    def run(gpus=0):
        info = dataclasses.replace(moekern.library_info(), gpus=gpus)
        monkeypatch.setattr(moekern, "library_info", lambda: info)
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(EXAMPLE))
        return end.value.code

    return run


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.cuda)])
def test_the_parts_sum_to_the_whole_layer(run, capsys, gpus):
    assert run(gpus) == 0
    out = capsys.readouterr().out
    assert ("cuda" in out) == bool(gpus)
    first, second = (int(word) for word in out.split() if word.isdecimal())
    assert min(first, second) > 0 and first + second == 64 * 4


def test_it_fails_if_both_parts_run_an_expert(run, monkeypatch):
    layer = moekern.Layer

    def without_hosts_map(gate_up, down, expert_map=None, **options):
        kept = expert_map if down.shape[0] < 16 else None
        return layer(gate_up, down, expert_map=kept, **options)

    monkeypatch.setattr(moekern, "Layer", without_hosts_map)
    assert run() == 1
