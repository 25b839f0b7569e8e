import itertools
import json

import numpy as np
import pytest

from bench import balance


def best_possible(load, layout):
    """Over every placement that keeps an equal number of whole groups on each node."""
    members = layout.experts // layout.groups
    best = np.inf
    contents = itertools.combinations_with_replacement(range(4), layout.slots // layout.gpus)
    for gpus in itertools.product(list(contents), repeat=layout.gpus):
        slots = np.concatenate(gpus)
        nodes = [set(node // members) for node in slots.reshape(layout.nodes, -1)]
        if len(set(slots)) == 4 and {len(node) for node in nodes} == {layout.groups / layout.nodes}:
            best = min(best, layout.hottest(load, slots))
    return best


@pytest.mark.parametrize("sizes", [(4, 2), (6, 3), (6, 2), (5, 5), (6, 2, 2, 4), (6, 2, 2, 2)])
def test_no_placement_beats_the_bound(sizes):
    layout = balance.Layout(4, *sizes)
    for load in np.random.default_rng(0).lognormal(0, 1.5, (5, 4)):
        bound = balance.lower_bound(load, layout)
        assert load.sum() / layout.gpus * (1 - 1e-12) <= bound
        assert bound <= best_possible(load, layout) * (1 + 1e-12)


def test_shares_of_the_excess():
    cases = np.array([[1.1, 1.0, 1.0], [1.3, 1.3, 1.0], [1.0, 1.0, 1.0]])
    assert balance.balance_cells(cases) == ["2 of 3", "1.1333", "1.1000", "1.0000", "50%", "25%"]


def test_repeats_leave_out_those_that_must_be():
    assert balance.Layout(4, 6, 2).repeats(np.array([0, 0, 0, 1, 2, 3])) == 2
    assert balance.Layout(4, 12, 4, 2, 2).repeats(np.array([0, 0, 0, 0, 1, 1, *[2, 3] * 3])) == 1


def test_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(balance, "TIMED", [(2, balance.Layout(8, 12, 4))])
    path = tmp_path / "loads.json"
    path.write_text(json.dumps({"m/c4/0": [*range(1, 9)], "m/github/0": [9, *[1] * 7]}))
    balance.main(["--loads", str(path)])
    printed = capsys.readouterr().out
    assert "hotter than EPLB in 0 cases" in printed
    assert "| refined | 0 of 14 | 0 |" in printed
    assert "| refined | not rebalanced | 0% |" in printed

    path.write_text(json.dumps({"odd": [1, 2, 3]}))
    with pytest.raises(SystemExit):
        balance.main(["--loads", str(path)])
    assert "odd has 3 experts" in capsys.readouterr().err
