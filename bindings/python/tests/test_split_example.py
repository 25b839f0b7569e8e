"""examples/python/split.py, with both parts on the CPU."""

import dataclasses
import runpy
from pathlib import Path

import moekern
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/python/split.py"


@pytest.fixture
def run(monkeypatch):
    info = dataclasses.replace(moekern.library_info(), gpus=0)
    monkeypatch.setattr(moekern, "library_info", lambda: info)

    def run():
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(EXAMPLE))
        return end.value.code

    return run


def test_the_parts_sum_to_the_whole_layer(run, capsys):
    assert run() == 0
    first, second = (int(word) for word in capsys.readouterr().out.split() if word.isdecimal())
    assert min(first, second) > 0 and first + second == 64 * 4


def test_it_fails_if_both_parts_run_an_expert(run, monkeypatch):
    layer = moekern.Layer

    def without_hosts_map(gate_up, down, expert_map=None, **options):
        kept = expert_map if len(down) < 16 else None
        return layer(gate_up, down, expert_map=kept, **options)

    monkeypatch.setattr(moekern, "Layer", without_hosts_map)
    assert run() == 1
