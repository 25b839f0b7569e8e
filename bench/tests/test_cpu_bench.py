"""bench.cpu with small shapes. The tests of ggml need MOEKERN_BENCH_GGML, and never build it."""

import os
import time
from dataclasses import replace

import moekern
import pytest
import torch
from moekern.bench import rotation, torch_cpu
from moekern.bench.grid import GGUF_FORMATS, Shape
from moekern.bench.library import Library
from moekern.bench.reference import Reference
from moekern.bench.workload import make_weights

from bench import cpu
from bench.peers import ggml

SMALL = Shape("", 256, 256, 8, 2, "bf16")
needs_ggml = pytest.mark.skipif(ggml.VARIABLE not in os.environ, reason="ggml is not built")


def gguf_weights(name, **changes):
    return make_weights(replace(SMALL, format=name, **changes), torch.device("cpu"))


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setitem(cpu.MODELS, "granite-1b", SMALL)
    monkeypatch.setattr(rotation, "read_gb_per_s", lambda _: 10.0)
    monkeypatch.setattr(rotation, "wait_until_idle", lambda: None)
    threads = torch.get_num_threads()

    def run(options):
        """The status, and the words of each line after the table's titles."""
        fixed = "--only granite-1b --threads 1 --seconds 0 --working-set 2"
        status = cpu.main(f"{fixed} {options}".split())
        _, *lines = capsys.readouterr().out.split("\n\n", 1)[1].splitlines()
        return status, [line.split() for line in lines]

    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_random_blocks_keep_the_variance_and_have_the_counted_size(name):
    weights = gguf_weights(name)
    for matrix in (weights.gate_up, weights.down):
        first, second = (matrix.dequantize(expert, "float32") * 16 for expert in (0, 1))
        assert 0.9 < first.std() < 1.2 and abs(first.mean()) < 0.15
        assert not torch.equal(first, second)
        from_bytes = replace(matrix, cycle=None).dequantize(slice(5, 8), "float32")
        assert torch.equal(matrix.dequantize(slice(5, 8), "float32"), from_bytes)
    held = weights.gate_up.values.nbytes + weights.down.values.nbytes
    assert held == SMALL.experts * weights.shape.expert_bytes


@pytest.mark.parametrize(("tokens", "count"), [(1, 16), (4, 4), (16, 1), (256, 1)])
def test_no_two_batches_share_an_expert(tokens, count):
    batches = rotation.disjoint_batches(Shape("", 16, 16, 128, 8, "bf16"), tokens)
    used = torch.cat([batch.logits.topk(8).indices.unique() for batch in batches])
    assert (len(batches), len(used.unique())) == (count, len(used))


def test_copies_fill_the_working_set_with_memory_of_their_own():
    weights = gguf_weights("q8_0")
    copies = rotation.make_copies(weights, 20 * weights.shape.expert_bytes)
    assert len({each.down.values.data_ptr() for each in [weights, *copies]}) == 3
    assert torch.equal(copies[1].gate_up.values, weights.gate_up.values)


def test_contenders_go_on_round_one_cycle():
    seen = []
    cycles = {name: [lambda i=i, n=name: seen.append(f"{n}{i}") for i in range(4)] for name in "ab"}
    assert set(rotation.time_in_turns(cycles, 0)) == {"a", "b"}
    assert seen == ["a0", "b1", "a2", "b3", "a0", "b1"]


def test_timing_waits_for_threads_that_spin(monkeypatch):
    spent = iter([0, 1, 1, 2, 2, 2, 3])
    monkeypatch.setattr(time, "process_time", lambda: next(spent))
    rotation.wait_until_idle()
    assert list(spent) == [3]


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_both_kinds_of_activations_pass_their_checks(run, name):
    status, rows = run(f"--formats {name} --tokens 1,9 --peers none")
    assert (status, [row[2] for row in rows]) == (0, ["1", "9"])
    assert all(float(row[10]) < float(row[11]) for row in rows)


def test_speed_ups_and_reads_follow_from_the_times(run, monkeypatch):
    times = iter([{"0": 100.0, "1": 300.0}, {"0": 50.0, "1": 25.0}])  # by place in the contest
    monkeypatch.setattr(rotation, "time_in_turns", lambda c, _: dict.fromkeys(c, 999) | next(times))
    rates = iter([5.0, 10.0, 7.0])
    monkeypatch.setattr(rotation, "read_gb_per_s", lambda _: next(rates))
    status, (bf16, q8, *means) = run("--formats q8_0 bf16 --tokens 1 --peers torch")
    assert (status, bf16[5:9], q8[9]) == (0, ["300", "torch", "linear", "3.00"], "2.00")
    assert q8[-4:] == ["84", "167", "-", "10.0"]  # 417,792 bytes at the best rate
    assert [" ".join(row[:5]) for row in means[-2:]] == [
        "default over our bf16 2.00",
        "bf16 over torch 3.00 3.00",
    ]


def test_a_wrong_output_fails_the_run_and_has_no_time(run, monkeypatch):
    right = cpu.make_bank
    monkeypatch.setattr(
        cpu, "make_bank", lambda *a, **k: replace(right(*a, **k), layout="up_first")
    )
    status, (failure, row) = run("--formats bf16 --tokens 1 --peers none")
    assert (status, failure[0], row[3]) == (1, "FAILED:", "-")


def test_a_wrong_peer_is_skipped(run, monkeypatch):
    monkeypatch.setattr(torch_cpu.functional, "silu", torch.relu)
    status, rows = run("--formats bf16 --tokens 1 --peers torch")
    assert (status, rows[0][:2], rows[-1][5]) == (0, ["Peer", "skipped:"], "-")


def test_the_table_runs_without_ggml(run, monkeypatch):
    monkeypatch.delenv(ggml.VARIABLE, raising=False)
    status, (row,) = run("--formats q4_0 --tokens 1")
    assert (status, row[5]) == (0, "-")


def check_variants(peer, weights, slack):
    """Each must read the copy that a batch names: only the second has the right weights."""
    (copy,) = rotation.make_copies(
        weights, (weights.shape.experts + 1) * weights.shape.expert_bytes
    )
    batches = [replace(batch, copy=1) for batch in rotation.disjoint_batches(weights.shape, 9)]
    reference, library = Reference(copy, batches), Library(weights, moekern.Context(), [copy])
    variants = peer.prepare(library, batches)
    calls = [set_up() for set_up in variants.values()]
    weights.down.values.zero_()
    for call in calls:
        reference.poison()
        for batch in batches:
            call(batch)
        assert reference.check(slack)[1] is None
    return list(variants)


def test_torch_is_right_in_each_configuration():
    weights = cpu.make_layer_weights(SMALL, "bf16")
    assert "linear" in check_variants(torch_cpu.load("torch"), weights, 2)


@needs_ggml
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_ggml_is_right_in_each_configuration(name):
    variants = check_variants(ggml.load("ggml"), gguf_weights(name), 7)
    assert "plain" in variants and ("repack" in variants or name != "q4_0")


@needs_ggml
def test_ggml_ends_its_threads_with_its_call():
    weights = gguf_weights("q8_0", top_k=1)
    batches = rotation.disjoint_batches(weights.shape, 1)
    library = Library(weights, moekern.Context(threads=1))
    call = ggml.load("ggml").prepare(library, batches)["plain"]()
    call(batches[0])
    during = len(os.listdir("/proc/self/task"))
    del call
    assert during - len(os.listdir("/proc/self/task")) == torch.get_num_threads() - 1
