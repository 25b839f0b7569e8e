"""Whole runs on the CPU, with tiny shapes."""

from dataclasses import replace

import moekern
import pytest
import torch
from moekern.bench import ACTIVATIONS, FORMATS, timing
from moekern.bench.grid import SHAPES, Cell, Shape
from moekern.bench.library import Library
from moekern.bench.reference import Reference, route
from moekern.bench.results import Results
from moekern.bench.runner import Peer
from moekern.bench.workload import make_batches, make_weights

from bench.__main__ import main

CPU = torch.device("cpu")
GROUPED = Shape("grouped", 256, 144, 16, 4, "fp8", groups=4, top_groups=2, scale=2.5)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setitem(timing.BURST_SECONDS, "cpu", 0)
    monkeypatch.setitem(SHAPES, GROUPED.name, GROUPED)

    def run(options):
        saved = tmp_path / "run.json"
        status = main(["--device", "cpu", "--threads", "1", "--json", str(saved), *options.split()])
        return status, Results.load(saved).cells

    return run


@pytest.mark.parametrize("shape", ["64,32,8,2,f32", "64,32,8,2,bf16", "grouped"])
def test_layer_and_stages_pass_their_checks(bench, shape):
    status, cells = bench(f"--shape {shape} --tokens 1,9 --stages --peers none")
    assert [cell.failures for cell in cells] == [[], []]
    assert status == 0
    stages = {"route", "align", "gate_up", "down", "combine"}
    assert set(cells[1].stages_us) == (stages | {"quantize"} if shape == "grouped" else stages)


@pytest.mark.parametrize("name", FORMATS)
def test_a_shape_takes_every_format(bench, name):
    status, (cell,) = bench(f"--shape 256,144,8,2,{name} --tokens 8 --stages --peers none")
    assert (status, cell.failures) == (0, [])
    assert ("quantize" in cell.stages_us) == (name in ("fp8", "fp8-channel", "fp8-ue8m0"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out.mul_(1.01), "the error"),
        (lambda out: out[-1].mul_(1.009), "a row's error"),
        (lambda out: out[1].fill_(torch.nan), "not finite"),
    ],
)
def test_a_wrong_output_fails_the_run_but_does_not_end_it(bench, monkeypatch, spoil, message):
    right_layer = Library.layer

    def layer(self, tokens):
        call, size = right_layer(self, tokens)
        return (call if tokens == 1 else lambda batch: (call(batch), spoil(batch.out))), size

    monkeypatch.setattr(Library, "layer", layer)
    status, (spoiled, right) = bench("--shape 64,512,2,1,bf16 --tokens 20,1 --peers none")
    assert status == 1
    assert message in spoiled.failures[0]
    assert right.passed_us


def test_a_refused_shape_fails_the_run_but_does_not_end_it(bench, monkeypatch):
    monkeypatch.setitem(SHAPES, "odd", Shape("odd", 60, 32, 4, 2, "f32"))
    status, cells = bench("--shape odd --shape 64,32,4,2,f32 --tokens 1 --peers none")
    assert (status, [bool(cell.failures) for cell in cells]) == (1, [True, False])


def test_failing_peers_are_skipped(bench, monkeypatch):
    peers = {
        "raises": Peer("", lambda library, batches: lambda batch: 1 / 0),
        "idle": Peer("", lambda library, batches: lambda batch: None),
        "right": Peer("", lambda library, batches: library.layer(1)[0]),
    }
    monkeypatch.setattr("bench.peers.load_peers", lambda device, choice: (peers, []))
    status, (cell,) = bench("--shape 64,32,4,2,f32 --tokens 1")
    assert (status, list(cell.peers_us)) == (0, ["right"])
    assert [failure.split(":")[0] for failure in cell.peer_failures] == ["raises", "idle"]


def test_transformers_is_timed(bench):
    pytest.importorskip("transformers")
    _, (cell,) = bench("--shape 64,32,4,2,f32 --tokens 3")
    assert list(cell.peers_us) == ["hf-eager", "hf-grouped_mm", "hf-batched_mm"]


def test_skewed_routing_follows_the_loads_repeated_over_the_experts():
    shape = Shape("", 16, 16, 6, 1, "f32")
    logits = make_batches(Cell(shape, "skewed", 20000), [3, 1, 0], CPU)[0].logits
    shares = route(make_weights(shape, CPU), logits).ids.flatten().bincount(minlength=6) / 20000
    assert shares.tolist() == pytest.approx([3 / 8, 1 / 8, 0] * 2, abs=0.01)


@pytest.mark.parametrize(("load", "active"), [("same", 4), ("uniform", 16)])
def test_active_experts_are_counted(load, active):
    batches = make_batches(Cell(GROUPED, load, 200), [], CPU)
    assert Reference(make_weights(GROUPED, CPU), batches).active_experts == active


def test_the_call_without_the_binding_does_the_same_work():
    library = Library(make_weights(GROUPED, CPU), moekern.Context("cpu", threads=1))
    batch = make_batches(Cell(GROUPED, "uniform", 3), [], CPU)[0]
    call, _ = library.layer(3)
    call(batch)
    want = batch.out.clone()
    bare = library.without_binding(call, batch)
    batch.out.zero_()
    assert bare() == 0
    assert torch.equal(batch.out, want)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_passes_its_check_and_fails_the_others(name):
    shape = Shape("", 64, 32, 4, 2, "f32", activation=name)
    weights, batches = make_weights(shape, CPU), make_batches(Cell(shape, "uniform", 3), [], CPU)
    call, _ = Library(weights, moekern.Context("cpu", threads=1)).layer(3)
    for batch in batches:
        batch.x.mul_(4)  # some products then pass the limits
        call(batch)
    for other in (replace(shape, activation=each) for each in ACTIVATIONS):
        if other.gated == shape.gated:
            for_other = replace(weights, shape=other)
            assert (Reference(for_other, batches).check()[1] is None) == (other == shape)


def test_the_reference_widens_only_the_sampled_rows_experts_one_at_a_time(monkeypatch):
    shape, widened = Shape("", 16, 16, 1024, 1, "fp8"), []
    weights = make_weights(shape, CPU)
    matrix, real = type(weights.down), type(weights.down).dequantize
    monkeypatch.setattr(matrix, "dequantize", lambda *a: widened.append(real(*a)) or widened[-1])
    reference = Reference(weights, make_batches(Cell(shape, "uniform", 16384), [], CPU))
    assert reference.active_experts == 1024
    assert 0 < len(widened) <= 2 * 128 and {each.ndim for each in widened} == {2}
