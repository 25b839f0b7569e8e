"""bench.exchange on the CPU, with its sizes cut down."""

from dataclasses import replace

import moekern
import pytest
import torch
from moekern.bench import timing

from bench import exchange


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setitem(timing.BURST_SECONDS, "cpu", 0)
    monkeypatch.setattr(
        exchange, "SHAPE", replace(exchange.SHAPE, hidden=256, width=32, experts=32)
    )
    monkeypatch.setattr(exchange, "_PACKING_TOKENS", 16)
    monkeypatch.setattr(exchange, "_TRIP_CALLS", 4)

    def run(options):
        """The status, the words of each row, and the places that failed."""
        status = exchange.main(["--device", "cpu", *options.split()])
        lines = capsys.readouterr().out.splitlines()
        rows = [line.split() for line in lines if line.startswith(("fp8", "bf16"))]
        return status, rows, [line for line in lines if line.startswith("FAILED")]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, more make small tensors ten times slower
    yield run
    torch.set_num_threads(threads)


def test_every_part_passes_its_checks_and_is_judged(run):
    status, rows, failures = run("--tokens 1,9")
    assert (status, len(rows), failures) == (0, 12, [])
    assert all(float(row[2]) >= 0 and {"yes", "NO"} & set(row) for row in rows)


def test_times_are_judged_up_to_64_tokens(run, monkeypatch):
    alone, layers = [14.9, 15.0, 99.0], [50.0, 30.0, 40.0, 60.0, 46.0, 99.0, 1.0]
    times = iter(alone + layers)
    monkeypatch.setattr(timing.Replay, "checked_us", lambda *_: next(times))
    _, rows, _ = run("--only alone layer --formats bf16 --tokens 1,64,65")
    assert [" ".join(row[2:]) for row in rows] == [
        "14.90 yes",
        "15.00 NO",
        "99.00 -",
        "50.00 30.00 20.00 NO 40.00 10.00",
        "60.00 46.00 14.00 yes - -",
        "99.00 1.00 98.00 - - -",
    ]


def test_packing_is_judged_against_the_faster_copy(run, monkeypatch):
    real, us = exchange.seconds_of_each, [10, 10, 9, 8.1, 7.9, 20]

    def seconds(calls, device):
        return [us[index % 6] / 1e6 for index, _ in enumerate(real(calls, device))]

    monkeypatch.setattr(exchange, "seconds_of_each", seconds)
    _, rows, _ = run("--only packing --formats bf16")
    assert [row[-2:] for row in rows] == [["81.00", "yes"], ["79.00", "NO"]]
    row_bytes = 16 * 256 * 2
    assert [row[2] for row in rows] == [f"{n * row_bytes / 1e6:.2f}" for n in (4, 3 * 8 + 1)]


@pytest.mark.parametrize("part", ["alone", "packing"])
def test_tokens_that_arrive_changed_fail_the_run(run, monkeypatch, part):
    right = moekern.Exchange.dispatch
    monkeypatch.setattr(
        moekern.Exchange, "dispatch", lambda self, x, *a, **kw: right(self, x.flip(0), *a, **kw)
    )
    status, _, (failure,) = run(f"--only {part} --formats bf16 --tokens 2")
    assert status == 1 and "not one rank's" in failure


def test_a_layer_with_other_bits_fails_the_run_but_does_not_end_it(run, monkeypatch):
    right = moekern.Exchange
    monkeypatch.setattr(moekern, "Exchange", lambda *a, **kw: right(*a, **kw, mode="lean"))
    status, (row,), (failure,) = run("--only layer --formats bf16 --tokens 2")
    assert (status, row[2], row[5]) == (1, "-", "-") and float(row[3]) > 0
    assert "not one rank's" in failure
